"""What all figures share: their layout, their colours, and labels that stay text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

Panel = Callable[[Any], None]

INK, BAND, GREY = "#16324f", "#3b75af", "#8a8f98"
ACCENTS = ("#d1603d", "#3a9970", "#8e5ea2", "#c9a227")
_MOST_CUT = 0.01
_MOST_POINTS_ON_A_LINE, _STRETCHES = 20_000, 2000


@dataclass(frozen=True)
class Chart:
    """A figure not yet drawn. Each panel draws on one Axes, and the one that says most comes first."""

    panels: Sequence[Panel]
    columns: int = 1
    panel_size: tuple[float, float] = (6.4, 3.8)
    # The most panels of a new figure. Axes of the user's own may hold more.
    most: int = 6
    share_x: bool = False
    # Whether the first panel has three dimensions.
    in_space: bool = False

    def draw(self, axes: Sequence[Axes] | None) -> list[Axes]:
        used = list(self._new_axes() if axes is None else axes)[: len(self.panels)]
        for panel, ax in zip(self.panels, used, strict=False):
            panel(ax)
        if axes is None and self.share_x:
            for ax in used[:-1]:
                ax.set_xlabel("")
        return used

    def _new_axes(self) -> list[Axes]:
        from matplotlib import pyplot  # It chooses a backend, which Axes of the user's own do not need.

        count = min(len(self.panels), self.most)
        columns = min(count, self.columns)
        rows, (width, height) = -(-count // columns), self.panel_size
        figure = pyplot.figure(figsize=(0.6 + width * columns, 0.6 + height * rows), layout="constrained")
        grid = figure.subplots(rows, columns, sharex=self.share_x, squeeze=False).ravel()
        if self.in_space:
            grid[0].remove()
            grid[0] = figure.add_subplot(rows, columns, 1, projection="3d")
        for spare in grid[count:]:
            spare.remove()
        for ax in grid[:count]:
            ax.spines[["top", "right"]].set_visible(False)
        if count < len(self.panels):
            figure.suptitle(f"The first {count} of {len(self.panels):,} panels; choose with variables=")
        return list(grid[:count])


def stacked(panels: Sequence[Panel]) -> Chart:
    """Panels over one axis of time."""
    return Chart(panels, panel_size=(7.2, 3.6 if len(panels) == 1 else 2.1), share_x=True)


def abreast(panels: Sequence[Panel]) -> Chart:
    if len(panels) == 1:
        return Chart(panels)
    return Chart(panels, columns=2 if len(panels) == 4 else 3, panel_size=(4.6, 3.6))


def words(label: Any, longest: int = 36) -> str:
    """A label of the user's on one line of modest length."""
    if isinstance(label, tuple):
        label = " ".join(map(str, label))
    text = "".join(letter if letter.isprintable() else " " for letter in str(label))
    return text if len(text) <= longest else text[: longest - 1] + "…"


def describe(ax: Axes, x: Any = None, y: Any = None, title: str | None = None) -> None:
    for write, label in ((ax.set_xlabel, x), (ax.set_ylabel, y), (ax.set_title, title)):
        if label is not None:
            # Only where needed, so that mathematics still works in a label that the user sets afterwards.
            write(str(label), parse_math="$" not in str(label))


def entry(label: Any) -> str:
    """For a legend, which would leave out a label that starts with an underscore."""
    text = words(label)
    return f" {text}" if text.startswith("_") else text


def legend(ax: Axes, **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        style = {"loc": "best", "fontsize": "small", "framealpha": 0.85, "edgecolor": "none"}
        for text in ax.legend(**style | options).get_texts():
            text.set_parse_math("$" not in text.get_text())


def legend_on_top(ax: Axes, **options: Any) -> None:
    """In rows across the top, with room made for it, for panels that their data would otherwise fill."""
    labels = ax.get_legend_handles_labels()[1]
    columns = int(np.clip(60 // (4 + max(map(len, labels), default=1)), 2, 5))
    columns = len(labels) if sum(map(len, labels)) <= 36 and len(labels) <= 5 else columns
    if labels and np.isfinite(ax.dataLim.height):
        room = 0.12 * -(-len(labels) // columns) * ax.dataLim.height
        ax.update_datalim([(0, ax.dataLim.y1 + room)], updatex=False)
        ax.autoscale_view()
    legend(
        ax, loc="upper left", ncols=columns, borderaxespad=0.2, columnspacing=1, handlelength=1.4, **options
    )


def central(quantile: Callable[[float], Any], tail: float) -> tuple[float, float]:
    """The range to show of one law or of several.

    A heavy tail must not squeeze the bulk into a line, but a distant mode with some weight must be seen.
    """
    shares = (tail, _MOST_CUT, 0.25, 0.75, 1 - _MOST_CUT, 1 - tail)
    first, low, lower, upper, high, last = (np.asarray(quantile(share)) for share in shares)
    reach = 8 * np.max(upper - lower) or np.inf
    return (
        float(np.clip(lower.min() - reach, first.min(), low.min())),
        float(np.clip(upper.max() + reach, high.max(), last.max())),
    )


def name_ticks(axis: Any, labels: Iterable[Any], most: int = 30) -> None:
    """Label the positions 0, 1, 2, ..., or some of them."""
    listed = pd.Index(labels, tupleize_cols=False)
    places = np.arange(0, len(listed), -(-len(listed) // most))
    texts = [words(each) for each in listed[places]]
    is_crowded = axis.axis_name == "x" and len(texts) * max(map(len, texts)) > 45
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axis.set_ticks(places, texts, parse_math=False, **slant)


def clock(ax: Axes, result: Any) -> np.ndarray:
    """Set up the axis of time, and return a place on it for each row, whatever the rows are called."""
    index = result.get_index("time")
    ax.margins(x=0 if len(index) > 1 else 0.05)
    describe(ax, x="time")
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator := dates.AutoDateLocator()))
        ax.xaxis.set_major_locator(locator)
        return index.tz_localize(None).to_numpy()
    if isinstance(index, pd.TimedeltaIndex):
        describe(ax, x="days")
        return (index / pd.Timedelta(days=1)).to_numpy()
    if pd.api.types.is_numeric_dtype(index):
        ax.locator_params(axis="x", integer=pd.api.types.is_integer_dtype(index))
        return index.to_numpy()
    name_ticks(ax.xaxis, index, most=8)
    return np.arange(len(index))


def outline(*lines: np.ndarray) -> slice | np.ndarray:
    """The places to draw on lines too long for any screen: the lowest and highest of each short stretch."""
    if (count := len(lines[0])) <= _MOST_POINTS_ON_A_LINE:
        return slice(None)
    width = count // _STRETCHES
    starts = np.append(np.arange(0, count - width, width), count - width)
    stretches = (np.lib.stride_tricks.sliding_window_view(line, width)[starts] for line in lines)
    signed = (
        np.fmax(np.multiply(sign, each), -np.inf) for each in stretches for sign in (1.0, -1.0)
    )  # No NaN.
    ends = [starts + each.argmax(axis=1) for each in signed]
    return np.unique(np.concatenate([[0, count - 1], *ends]))


def curve(ax: Axes, x: np.ndarray, y: np.ndarray, *form: str, **style: Any) -> None:
    kept = outline(y)
    ax.plot(x[kept], y[kept], *form, **style)


def quantiles(ordered: np.ndarray, shares: Any) -> np.ndarray:
    """Of sorted values, without the NaN at their end. One sort is much faster than NumPy's partitions."""
    places = np.multiply(shares, max(int(np.searchsorted(ordered, np.nan)) - 1, 0))
    below, above = (ordered[end(places).astype(int)] for end in (np.floor, np.ceil))
    return below + places % 1 * (above - below)


def bands(ax: Axes, x: Any, centre: Any, label: str, ranges: dict[str, tuple[Any, Any]]) -> None:
    """A line within ranges, the widest first."""
    for name, (low, high) in ranges.items():
        if len(x) == 1:
            ax.vlines(x, low, high, color=BAND, alpha=0.25, linewidth=12, label=name)
        else:
            opacity = 0.36 if len(ax.collections) % 2 and len(ranges) > 1 else 0.2
            kept = outline(low, high)
            ax.fill_between(
                x[kept], low[kept], high[kept], color=BAND, alpha=opacity, linewidth=0, label=name
            )
    curve(ax, x, centre, color=INK, linewidth=1.6, label=label, marker="o" if len(x) == 1 else "")


def spaced(count: int, most: int) -> np.ndarray:
    """Up to `most` positions, evenly spread from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(np.int64))
