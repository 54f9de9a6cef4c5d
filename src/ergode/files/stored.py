"""Every kind of result as groups of plain arrays, which is what each file format holds."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import ergode
from ergode.api import law_summary  # noqa: F401 (It gives a loaded law its accessor.)
from ergode.api.fit import Fit
from ergode.errors import ModelError
from ergode.files.json_text import plain
from ergode.files.model_file import as_label, model_from_text
from ergode.results import Estimate, component_dimensions, shaped

FORMAT = 1

# Attributes of the root that say how to put a result together again.
_LAYOUT = "ergode_layout"
# Marks an array of labels, such as tuples, each of which is kept as its JSON text.
_ENCODED = "ergode_labels"
_DRAWS = "/draws"
_FIT_FIELDS = ("log_likelihood", "free_parameters", "observations")

Groups = dict[str, xr.Dataset]


def take_apart(result: Any, model: Any = None) -> Groups:
    """The groups by path. The attributes of "/" say what the result was, and how it was made."""
    if isinstance(result, xr.DataTree):
        groups = {node.path: node.to_dataset(inherit=False) for node in result.copy().subtree}
        layout: dict[str, Any] = {"kind": "DataTree"}
    else:
        root, layout = _as_dataset(result)
        groups = {"/": root}
    if isinstance(result, Estimate) and result.points is not None:
        groups["/points"] = result.points
    if isinstance(result, Fit) and hasattr(result, "posterior"):
        groups |= {
            _DRAWS + node.path.rstrip("/"): node.to_dataset(inherit=False)
            for node in result.posterior.subtree
        }
    if not any(group.data_vars for group in groups.values()):
        raise ValueError("The result has no variables to save.")
    groups = {path: _with_plain_arrays(group) for path, group in groups.items()}
    model = result.model if model is None and isinstance(result, Fit) else model
    attrs = groups["/"].attrs
    attrs.setdefault("version", ergode.__version__)
    attrs |= {"ergode_format": FORMAT, _LAYOUT: layout}
    if model is not None:
        attrs["model"] = model if isinstance(model, str) else ergode.model_text(model)
    return groups


def is_table(groups: Groups) -> bool:
    """Whether the result came from pandas, so that its index labels the rows."""
    return "index" in groups["/"].attrs[_LAYOUT]


def _as_dataset(result: Any) -> tuple[xr.Dataset, dict[str, Any]]:
    if isinstance(result, xr.Dataset):
        return result, {"kind": "Dataset"}
    if isinstance(result, xr.DataArray):
        name = "value" if result.name is None else str(result.name)
        dataset = result.drop_attrs(deep=False).to_dataset(
            name=name + "_value" * (name in {*result.coords, *result.dims})
        )
        return dataset.assign_attrs(result.attrs), {"kind": "DataArray", "name": plain(result.name)}
    if isinstance(result, pd.Series):
        dataset, layout = _from_frame(result.to_frame("value" if result.name is None else result.name))
        return dataset.assign_attrs(result.attrs), {**layout, "kind": "Series", "name": plain(result.name)}
    if isinstance(result, pd.DataFrame):
        return _from_frame(result)
    if isinstance(result, Fit):
        dataset, layout = _from_frame(result.params)
        measures = {name: getattr(result, name) for name in (*_FIT_FIELDS, "aic")}
        return dataset.assign_attrs(result.attrs | measures), {**layout, "kind": "Fit"}
    if isinstance(result, Estimate):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        del fields["points"]
        dims, shape = component_dimensions(np.ndim(result.value)), np.shape(result.value)
        arrays = {
            name: (dims, np.broadcast_to(fields.pop(name), shape)) for name in ("value", "stderr", "bias")
        }
        return xr.Dataset(arrays, attrs=fields), {"kind": "Estimate"}
    raise ValueError(
        f"Cannot save a {type(result).__name__}. Give an xarray or pandas object, an Estimate or a Fit; "
        "a model goes with its result, as model=."
    )


def _from_frame(frame: pd.DataFrame) -> tuple[xr.Dataset, dict[str, Any]]:
    index, columns = frame.index, frame.columns
    levels = [f"index{n or ''}" if name is None else str(name) for n, name in enumerate(index.names)]
    names = pd.Index([*levels, *map(str, columns), "row"])
    names = names.where(~names.duplicated(), names + "_" + np.arange(len(names)).astype(str))
    arrays = [*map(index.get_level_values, range(len(levels))), *(each for _, each in frame.items())]
    variables = {name: (names[-1], np.asarray(each)) for name, each in zip(names, arrays, strict=False)}
    layout = {"index": index.names, "columns": columns, "columns_name": columns.name, "order": names[:-1]}
    return xr.Dataset(variables, attrs=frame.attrs), {"kind": "DataFrame", **plain(layout)}


def _with_plain_arrays(group: xr.Dataset) -> xr.Dataset:
    variables = {}
    for name, variable in group.variables.items():
        values, attrs = variable.values, plain(variable.attrs)
        if values.dtype.kind in "cSV":
            raise ValueError(f"Cannot save {name!r}, of type {values.dtype}. Convert it to real numbers.")
        if values.dtype == object and pd.api.types.infer_dtype(values.ravel(), skipna=False) != "string":
            texts = [json.dumps(plain(label), ensure_ascii=False) for label in values.flat]
            values, attrs = np.array(texts, object).reshape(values.shape), {**attrs, _ENCODED: "JSON"}
        variables[str(name)] = xr.Variable(variable.dims, values, attrs)
    return assembled(variables, list(map(str, group.coords)), plain(group.attrs))


def assembled(variables: Mapping[Any, Any], coordinates: Any, attrs: Mapping[str, Any]) -> xr.Dataset:
    data = {name: each for name, each in variables.items() if name not in coordinates}
    return xr.Dataset(data, {name: variables[name] for name in coordinates}, attrs)


def _with_labels(group: xr.Dataset) -> xr.Dataset:
    variables = dict(group.variables)
    for name, variable in variables.items():
        if variable.attrs.pop(_ENCODED, None):
            labels = (as_label(json.loads(text)) for text in variable.values.flat)
            values = np.fromiter(labels, object, variable.size).reshape(variable.shape)
            variables[name] = xr.Variable(variable.dims, values, variable.attrs)
    return assembled(variables, list(group.coords), group.attrs)


def check_format(version: Any, name: str) -> None:
    if version is None:
        raise ValueError(f"{name} is not a result that Ergode saved. For a table of data, use read_table.")
    if version != FORMAT:
        raise ValueError(f"{name} has format {version}, and this Ergode reads {FORMAT}. Upgrade Ergode.")


def put_together(groups: Groups) -> Any:
    groups = {path: _with_labels(group) for path, group in groups.items()}
    root = groups["/"]
    del root.attrs["ergode_format"]
    layout = root.attrs.pop(_LAYOUT)
    match layout["kind"]:
        case "DataTree":
            return xr.DataTree.from_dict(groups)
        case "DataArray":
            (array,) = root.data_vars.values()
            array.name = layout["name"]
            return array.assign_attrs(root.attrs)
        case "DataFrame":
            return _to_frame(root, layout)
        case "Series":
            return _to_frame(root, layout).iloc[:, 0].rename(as_label(layout["name"]))
        case "Fit":
            return _to_fit(_to_frame(root, layout), groups)
        case "Estimate":
            return _to_estimate(root, groups.get("/points"))
    return root


def _to_frame(root: xr.Dataset, layout: Mapping[str, Any]) -> pd.DataFrame:
    frame = pd.DataFrame({name: root[name].values for name in layout["order"]})
    frame = frame.set_index(layout["order"][: len(layout["index"])]).rename_axis(layout["index"])
    frame.columns = pd.Index(as_label(layout["columns"]), name=layout["columns_name"], tupleize_cols=False)
    frame.attrs = root.attrs
    return frame


def _to_fit(params: pd.DataFrame, groups: Groups) -> Fit:
    attrs, params.attrs = dict(params.attrs), {}
    del attrs["aic"]
    try:
        model = model_from_text(attrs.get("model", ""))
    except ModelError:  # It has Python functions, which attrs["model"] describes.
        model = None
    fit = Fit(model, params, **{name: attrs.pop(name) for name in _FIT_FIELDS}, attrs=attrs)
    if _DRAWS in groups:
        draws = {path.removeprefix(_DRAWS) or "/": group for path, group in groups.items() if path != "/"}
        vars(fit)["posterior"] = xr.DataTree.from_dict(draws)
    return fit


def _to_estimate(root: xr.Dataset, points: xr.Dataset | None) -> Estimate:
    attrs = dict(root.attrs)
    fields = {
        field.name: attrs.pop(field.name) for field in dataclasses.fields(Estimate) if field.name in attrs
    }
    fields |= {str(name): shaped(each.values, each.shape) for name, each in root.items()}
    fields["rounds"] = [
        (count, *(shaped(np.array(each, float), root["value"].shape) for each in rest))
        for count, *rest in fields["rounds"]
    ]
    fields |= {"notes": tuple(fields["notes"]), "details": fields["details"] | attrs}
    return Estimate(**fields, points=points)
