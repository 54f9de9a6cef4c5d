"""Match the columns of a data file to a model's series and to its clock."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import click

from ergode.cli import common

_CLOCKS = ("time", "t", "date", "datetime", "timestamp", "day", "days", "week", "month", "year", "years")


@dataclasses.dataclass(frozen=True)
class Columns:
    column: common.Many
    time: str | None
    origin: str | None
    time_unit: str | None

    def series(self, model: Any, path: Path, style: common.TableOptions) -> tuple[Any, dict[str, Any]]:
        """The data under the model's names, and the keywords for its clock."""
        import pandas as pd

        names = list(model.observed if hasattr(model, "observed") else model.variables)
        names += model.covariates if hasattr(model, "observed") else ()
        sources = self._sources(names)
        sheet = style.open(path, [*sources.values(), self.time])
        sheet = sheet if self.time else _with_dates(sheet, sources.values())
        time = self._clock_column(sheet, sources, required=not common.is_discrete(model))
        if time and not self.time and common.is_discrete(model):
            index = _row_labels(sheet, time)
        else:
            index = pd.Index(sheet.times(time), name=time) if time else None
        sources = self._found(sheet, sources, time)
        table = pd.DataFrame({name: sheet.numbers(source) for name, source in sources.items()}, index)
        for name in table.columns[table.isna().all()]:
            raise ValueError(f"The column {sources[name]!r} of {sheet.source} holds no numbers.")
        return table, self._clock(table.index)

    def panel(
        self, chain: Any, path: Path, style: common.TableOptions, subject: str | None
    ) -> tuple[Any, dict[str, Any]]:
        """Visits at which a chain's state was seen, and the keywords that name their columns."""
        import pandas as pd

        sources = self._sources(["state"])
        sheet = style.open(path, [sources["state"], self.time, subject])
        time = self._clock_column(sheet, sources, required=True)
        (states,), known = sheet.labels(sources["state"]), {str(state): state for state in chain.states}
        table = pd.DataFrame(
            {"state": states.rename_categories(lambda each: known.get(str(each), each))}, sheet.rows
        )
        table["time"] = self._elapsed(pd.Index(sheet.times(time)))
        if subject:
            (table["subject"],) = sheet.labels(subject)
        if self.origin is not None:
            raise ValueError("Each sequence of a chain starts at its first row. Leave out --origin.")
        names = {"state": "state", "time": "time", "subject": "subject" if subject else None}
        return table, names

    def _elapsed(self, times: Any) -> Any:
        """Dates in model time."""
        import pandas as pd

        from ergode.api.data import read_data

        if times.dtype.kind != "M" and self.time_unit is None:
            return times
        clock: Any = read_data(pd.DataFrame(index=[times.min()]), [], False, time_unit=self.time_unit).clock
        return clock.times(times)

    def _sources(self, names: Sequence[str]) -> dict[str, str]:
        from ergode.errors import choices

        given = [each if "=" in each or len(names) > 1 else f"{names[0]}={each}" for each in self.column]
        renamed = common.assignments(given, "--column", f"SERIES=NAME, such as {names[0]}=cases")
        for name in renamed.keys() - set(names):
            raise ValueError(
                f"--column names {name!r}, which the model does not observe. {choices(name, names)}"
            )
        return {name: renamed.get(name, name) for name in names}

    def _found(self, sheet: Any, sources: dict[str, str], time: str | None) -> dict[str, str]:
        """A model with one series takes the only column there is."""
        from ergode.errors import warn

        others = [name for place, name in enumerate(sheet.names) if not time or place != sheet.place(time)]
        for name in (name for name, source in sources.items() if source == name and name not in sheet):
            if len(sources) == len(others) == 1:
                warn(f"{sheet.source} has no column {name!r}, so that series is read from {others[0]!r}.")
                return {name: others[0]}
            raise ValueError(
                f"{sheet.source} has no column {name!r}, only {', '.join(sheet.names[:12])}. Say which holds "
                f"that series, as in --column {name}={(others or ['NAME'])[-1]}."
            )
        return sources

    def _clock_column(self, sheet: Any, sources: dict[str, str], required: bool) -> str | None:
        if self.time:
            return self.time
        taken = {source.lower() for source in sources.values()}
        found = [name for name in _CLOCKS if name in sheet and name not in taken]
        if required and len(found) != 1:
            raise ValueError(
                f"The model runs in continuous time. Say with --time which column of {sheet.source} holds "
                f"the times: {', '.join(sheet.names[:12])}."
            )
        return found[0] if found else None

    def _clock(self, times: Any) -> dict[str, Any]:
        clock: dict[str, Any] = {"origin": self.origin, "time_unit": self.time_unit}
        if self.origin is not None and times.dtype.kind != "M":
            clock |= common.numbers([f"origin={self.origin}"], "--origin")
        return {name: value for name, value in clock.items() if value is not None}


columns = common.group(
    "columns",
    Columns,
    common.many("--column", metavar="SERIES=NAME", help="The column for a series, if it has another name."),
    common.column("--time", help="The column of times or dates."),
    click.option("--origin", help="The time or date at which the model starts."),
    click.option("--time-unit", help="For dates: day, year, 6h, ..."),
)


def _with_dates(sheet: Any, taken: Collection[str]) -> Any:
    """A column of years and one of quarters or months, by number, become one of dates."""
    import pyarrow as pa

    for part, form in {"quarter": "{}Q{}", "month": "{}-{:02}"}.items():
        if all(name in sheet and name not in taken for name in ("year", part)) and "date" not in sheet:
            (years,), (parts,) = sheet.labels("year"), sheet.labels(part)
            if years.categories.dtype.kind == parts.categories.dtype.kind == "i":
                dates = pa.chunked_array([list(map(form.format, years, parts))])
                kept = [at for at in range(len(sheet.names)) if at not in map(sheet.place, ("year", part))]
                names, columns = [sheet.names[at] for at in kept], [sheet.columns[at] for at in kept]
                return dataclasses.replace(sheet, names=["date", *names], columns=[dates, *columns])
    return sheet


def _row_labels(sheet: Any, name: str) -> Any:
    """In discrete time, a column that only looks like the clock is used if it can be, or else None."""
    import pandas as pd

    from ergode.errors import warn
    from ergode.files.tables_values import AmbiguousCellError, CellError

    try:
        index = pd.Index(sheet.times(name), name=name)
    except CellError as error:
        if error.position or isinstance(error, AmbiguousCellError):  # Otherwise it holds names, such as Mon.
            warn(f"{error} The rows are numbered instead, and taken in the order given.")
        return None
    return index if index.is_unique else None  # The days of hourly rows repeat.


def later_rows(model: Any, index: Any, rows: int, clock: dict[str, Any]) -> tuple[Any, Any]:
    """So many rows after the data, at its usual spacing: their times for `forecast`, and their labels."""
    import numpy as np
    import pandas as pd

    ahead, dated = np.arange(1, rows + 1), index.dtype.kind == "M"
    if len(index) < 2:
        raise ValueError("--forecast continues the spacing of the rows, and so needs two of them.")
    if dated and index.inferred_freq:
        labels = pd.date_range(index[-1], periods=rows + 1, freq=index.inferred_freq)[1:]
    else:
        labels = pd.Index(index[-1] + ahead * (index[1:] - index[:-1]).sort_values()[(len(index) - 1) // 2])
    if common.is_discrete(model):
        return len(index) - 1 + ahead, labels
    return labels if dated else labels - clock.get("origin", 0), labels
