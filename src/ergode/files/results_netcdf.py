"""Results as netCDF-4, which xarray and ArviZ open as they are."""

import io
import json
from pathlib import Path
from typing import Any

import xarray as xr

from ergode.files.atomic import replacing
from ergode.files.stored import Groups, check_format

# Lists the attributes that netCDF has no type for, and that are therefore JSON text.
_AS_JSON = "ergode_json_attributes"
# Ctrl-C is heard between writes.
_BYTES_A_WRITE = 1 << 24


class _Uncomplaining(io.FileIO):
    """A file that hides a failure, such as a full disk, from HDF5, which would crash the process.

    HDF5 reads its own records back, so those that the disk refuses are kept in memory. Long arrays are not.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.failure: OSError | None = None
        self._refused: dict[int, bytes] = {}

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        start = self.tell()
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest[:_BYTES_A_WRITE]) :]
        except OSError as error:
            self.failure = error
        if self.failure and len(whole) <= _BYTES_A_WRITE:
            self._refused.pop(start, None)  # The newest comes last.
            self._refused[start] = bytes(whole)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        for place, data in self._refused.items():
            low, high = max(start, place), min(start + len(view), place + len(data))
            if low < high:
                view[low - start : high - start] = data[low - place : high - place]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.failure = error
        return size or 0


def write(groups: Groups, path: Path) -> None:
    with replacing(path) as temporary, _Uncomplaining(temporary) as file:
        for place, group in groups.items():
            # A slash would begin a group.
            group = group.rename({name: name.replace("/", "%2F") for name in map(str, group.variables)})
            for holder in _holders(group):
                holder.attrs = _encoded(holder.attrs)
            try:
                group.to_netcdf(file, "w" if place == "/" else "a", group=place, engine="h5netcdf")
            finally:
                if file.failure:
                    raise file.failure


def _holders(group: xr.Dataset) -> list[Any]:
    """All that has attributes."""
    return [group, *group.variables.values()]


def _encoded(attrs: dict[str, Any]) -> dict[str, Any]:
    texts = {
        name: json.dumps(value)
        for name, value in attrs.items()
        if not (isinstance(value, str | float) or (type(value) is int and abs(value) < 2**63))
    }
    return {**attrs, **texts, _AS_JSON: json.dumps(list(texts))} if texts else attrs


def read(path: Path) -> Groups:
    with path.open("rb") as file:
        try:
            opened = xr.open_groups(file, engine="h5netcdf")
        except (OSError, ValueError):
            raise ValueError(f"{path.name} is damaged, or is not a netCDF-4 file.") from None
        check_format(opened["/"].attrs.get("ergode_format"), path.name)
        groups = {place: group.load().drop_encoding() for place, group in opened.items()}
        for group in opened.values():
            group.close()
    for place, group in groups.items():
        for holder in _holders(group):
            texts = json.loads(holder.attrs.pop(_AS_JSON, "[]"))
            holder.attrs = {
                name: json.loads(value)
                if name in texts
                else value.item()
                if hasattr(value, "item")
                else value
                for name, value in holder.attrs.items()
            }
        groups[place] = group.rename({name: name.replace("%2F", "/") for name in map(str, group.variables)})
    return groups
