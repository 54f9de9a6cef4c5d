"""The keywords of `eg.plot`, which each figure reads as it needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from ergode.errors import choices

_USES = {
    "variables": "results that have a panel for each variable",
    "exact": "draws, and paths at one time",
    "data": "the result of filter, smooth or forecast",
}


@dataclass
class Request:
    given: Mapping[str, Any]
    _read: set[str] = field(default_factory=set)

    def option(self, name: str) -> Any:
        self._read.add(name)
        return self.given[name]

    def choose(self, names: Sequence[Any]) -> list[Any]:
        """The wanted names, in the user's order. An array's name stands for all its entries."""
        wanted = self.option("variables")
        if wanted is None:
            return list(names)
        chosen = []
        for each in [wanted] if isinstance(wanted, str) else wanted:
            found = [name for name in names if name == each or str(name).startswith(f"{each}[")]
            if not found:
                raise ValueError(f"The result has no variable {each!r}. {choices(each, names)}")
            chosen += found
        return chosen

    def exact(self, names: Sequence[str]) -> dict[str, Any]:
        """The exact law of those variables that have one."""
        laws = self.option("exact")
        if laws is None:
            return {}
        if isinstance(laws, xr.DataArray) and (shared := [name for name in names if name in laws.coords]):
            return dict.fromkeys(shared, laws)
        if not isinstance(laws, Mapping):
            if len(names) > 1:
                raise ValueError(f"Say whose law exact is, as in exact={{{names[0]!r}: law}}.")
            return {names[0]: laws}
        for name in laws.keys() - set(names):
            raise ValueError(f"exact names {name!r}, which is not drawn. {choices(name, names)}")
        return dict(laws)

    def require_all_read(self) -> None:
        for name, value in self.given.items():
            if value is not None and name not in self._read:
                raise ValueError(f"{name}= has no meaning for this result. It is for {_USES[name]}.")
