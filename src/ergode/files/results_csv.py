"""Results as one plain table, with a JSON file beside it for the settings, the model and the layout."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xarray as xr
from pyarrow import compute, csv

from ergode.files import results_json
from ergode.files.atomic import flush, replacing
from ergode.files.stored import Groups, is_table
from ergode.files.tables_values import guarded, unguarded

_CELLS_A_BATCH = 1 << 20
_DRAWS = ("chain", "draw")


@dataclass
class _Block:
    """Rows that run along the same dimensions. A column that lacks some of them repeats its values."""

    sizes: dict[str, int]
    first_row: int
    columns: dict[str, xr.Variable] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return math.prod(self.sizes.values())

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return sizes.items() <= self.sizes.items() and (self.rows > 0 or 0 in sizes.values())


def companion(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _row_sizes(variable: xr.Variable) -> dict[str, int]:
    """A posterior has a row for each draw, and a column for each entry of an array."""
    dims = _DRAWS if variable.dims[:2] == _DRAWS else variable.dims
    return {str(dim): variable.sizes[dim] for dim in dims}


def _columns(name: str, variable: xr.Variable) -> dict[str, xr.Variable]:
    rows = len(_row_sizes(variable))
    if rows == variable.ndim:
        return {name: variable}
    return {f"{name}{list(entry)}": variable[(..., *entry)] for entry in np.ndindex(variable.shape[rows:])}


def _arrange(groups: Groups) -> tuple[list[_Block], dict[tuple[str, str], Any]]:
    """Variables along unrelated dimensions go in blocks one below the other, and are never crossed."""
    blocks: list[_Block] = []
    shapes = [_row_sizes(each.variable) for group in groups.values() for each in group.data_vars.values()]
    for sizes in sorted(shapes, key=lambda sizes: ("time" in sizes, len(sizes)), reverse=True):
        if not any(block.holds(sizes) for block in blocks):
            blocks.append(_Block(sizes, sum(block.rows for block in blocks)))
    places: dict[tuple[str, str], Any] = {}
    for block in blocks:
        if not (is_table(groups) and block.sizes == groups["/"].sizes):
            block.columns = _labels(block.sizes, groups)
    for place, group in groups.items():
        for name in map(str, (*group.coords, *group.data_vars)):
            variable = group.variables[name]
            holders = [each for each in blocks if each.holds(_row_sizes(variable))]
            if not holders:
                places[place, name] = {"data": variable.values}
                continue
            block = holders[0]
            taken = name in block.columns and not block.columns[name].equals(variable)
            columns = _columns(f"{place}/{name}".lstrip("/") if taken else name, variable)
            block.columns |= columns
            places[place, name] = {
                "columns": list(columns),
                "first_row": block.first_row,
                "along": block.sizes,
            }
    return blocks, places


def _labels(sizes: Mapping[str, int], groups: Groups) -> dict[str, xr.Variable]:
    owners = {dim: next(g for g in groups.values() if g.sizes.get(dim) == sizes[dim]) for dim in sizes}
    return {dim: group[dim].variable for dim, group in owners.items()}


def _cells(values: np.ndarray) -> pa.Array:
    if values.dtype.kind == "M":
        return pa.array(np.datetime_as_string(values, unit="auto"))
    if values.dtype.kind in "OU":
        return guarded(pa.array(values, pa.string()))
    return pa.array(values.view(np.int64) if values.dtype.kind == "m" else values, from_pandas=True)


def _batches(block: _Block, names: list[str]) -> Iterator[pa.Table]:
    step, shape = max(_CELLS_A_BATCH // len(names), 64), list(block.sizes.values()) or [1]
    arrays = {name: (each.dims, np.atleast_1d(each.values)) for name, each in block.columns.items()}
    for start in range(0, block.rows, step):
        rows = np.arange(start, min(start + step, block.rows))
        positions = dict(zip(block.sizes, np.unravel_index(rows, shape), strict=False))
        cells = {
            name: _cells(values[tuple(positions[str(dim)] for dim in dims) or 0 * rows])
            for name, (dims, values) in arrays.items()
        }
        yield pa.table([cells.get(name, pa.nulls(len(rows))) for name in names], names)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(groups: Groups, path: Path) -> None:
    blocks, places = _arrange(groups)
    names = list(dict.fromkeys(name for block in blocks for name in block.columns))
    header = [name.as_py() for name in guarded(pa.array(names, pa.string()))]
    with replacing(companion(path)) as description, replacing(path) as table:
        with table.open("wb") as file:
            quoted = ('"' + n.replace('"', '""') + '"' if re.search(r'[",;\s]', n) else n for n in header)
            file.write(",".join(quoted).encode() + b"\n")
            for batch in (batch for block in blocks for batch in _batches(block, names)):
                csv.write_csv(batch, file, csv.WriteOptions(include_header=False))
        document = results_json.document(groups, lambda *key: places[key])
        results_json.dump({**document, "columns": names, "sha256": _digest(table)}, description)
        flush(description)  # Both are whole before either replaces an old one.


def read(path: Path) -> Groups:
    digest, description = _digest(path), companion(path)
    if not description.exists():
        raise ValueError(f"There is no {description.name} beside {path.name}. For the table, use read_table.")
    document = results_json.read_document(description)
    if document.get("sha256") != digest:
        raise ValueError(f"{path.name} has changed since it was saved. For the table, use read_table.")
    names = document["columns"]
    table = csv.read_csv(
        path,
        csv.ReadOptions(column_names=names, skip_rows_after_names=1, block_size=1 << 24),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return results_json.groups_of(document, lambda entry, _: _values(table, entry))


def _values(table: pa.Table, entry: Mapping[str, Any]) -> Any:
    if "data" in entry:
        return entry["data"]
    along, dims, dtype = entry["along"], entry["dims"], np.dtype(entry["dtype"])
    rows = np.arange(math.prod(along.values())).reshape(list(along.values())) + entry["first_row"]
    first = xr.Variable(list(along), rows).isel({dim: 0 for dim in along if dim not in dims})
    wanted = first.transpose(*dims, missing_dims="ignore").values.ravel()
    columns = []
    for name in entry["columns"]:
        texts = table[name].take(wanted)
        if dtype.kind in "OUM":
            texts = unguarded(texts)
        else:
            kind = pa.int64() if dtype.kind == "m" else pa.from_numpy_dtype(dtype)
            texts = compute.if_else(compute.equal(texts, ""), "nan", texts).cast(kind)
        columns.append(texts.to_numpy())
    return np.stack(columns, axis=-1)
