"""Results as strict JSON, laid out like xarray's `to_dict`. NaN is null, and infinity is "Infinity"."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ergode.files.atomic import replacing
from ergode.files.json_text import pieces
from ergode.files.stored import Groups, assembled, check_format

_PARTS = ("coords", "data_vars")
_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}


def document(groups: Groups, contents: Callable[[str, str], Mapping[str, Any]]) -> dict[str, Any]:
    """The groups described, with `contents(group, variable)` saying where each variable's values are."""
    described = {}
    for place, group in groups.items():
        described[place] = {"attrs": group.attrs, "dims": dict(group.sizes)} | {
            part: {
                name: {
                    "dims": each.dims,
                    "dtype": str(each.dtype),
                    "attrs": each.attrs,
                    **contents(place, name),
                }
                for name, each in getattr(group, part).items()
            }
            for part in _PARTS
        }
    root = described.pop("/")
    return {**root, "groups": described} if described else root


def dump(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(pieces(value))
        file.write(b"\n")


def write(groups: Groups, path: Path) -> None:
    with replacing(path) as temporary:
        dump(document(groups, lambda place, name: {"data": groups[place][name].values}), temporary)


def read_document(path: Path) -> dict[str, Any]:
    try:
        given = json.loads(path.read_bytes())  # orjson would round a long seed.
    except ValueError as error:
        raise ValueError(f"{path.name} is damaged, or is not JSON: {error}.") from None
    attrs = given.get("attrs") if isinstance(given, dict) else None
    check_format(attrs.get("ergode_format") if isinstance(attrs, dict) else None, path.name)
    return given


def groups_of(
    given: Mapping[str, Any], values: Callable[[Mapping[str, Any], Mapping[str, int]], Any]
) -> Groups:
    """The inverse of `document`. `values(entry, sizes)` fetches a variable's values."""
    groups = {}
    for place, group in {"/": given, **given.get("groups", {})}.items():
        variables = {}
        for name, entry in (group["coords"] | group["data_vars"]).items():
            array = np.asarray(values(entry, group["dims"]), entry["dtype"])
            shape = [group["dims"][dim] for dim in entry["dims"]]
            variables[name] = xr.Variable(entry["dims"], array.reshape(shape), entry["attrs"])
        attrs = {
            name: _INFINITIES.get(each, each) if isinstance(each, str) else each
            for name, each in group["attrs"].items()
        }
        groups[place] = assembled(variables, list(group["coords"]), attrs)
    return groups


def read(path: Path) -> Groups:
    return groups_of(read_document(path), lambda entry, _: entry["data"])
