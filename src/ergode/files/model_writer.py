"""A model as the text of a model file: the inverse of `model_file`."""

import dataclasses
import inspect
import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.distributions import Distribution
from ergode.files.model_file import FORMAT
from ergode.formulas.parameters import Parameters, Table
from ergode.formulas.parts import Domain, Event, Jump, NonNegative
from ergode.formulas.scipy_laws import converted

_LINE = 100


def model_text(model: Any, title: str | None = None) -> str:
    """The TOML that `read_model` turns into this model again.

    A Python function can only be described, as "<Python ...>", and a file that holds one is refused.
    """
    document = {"format": FORMAT, "title": title, **_document(model)}
    lines, sections = [], []
    for key, value in document.items():
        if isinstance(value, Mapping):
            sections += [f"\n[{key}]", *_assignments(value)] if value or key == "step" else []
        elif key in ("jumps", "events"):
            sections += [line for each in value for line in (f"\n[[{key}]]", *_assignments(_fields(each)))]
        elif value:
            lines.append(f"{key} = {_value(value)}")
    return "\n".join([*lines, *sections, ""])


def _document(model: Any) -> dict[str, Any]:
    if hasattr(model, "_matrix"):
        return {"chain": _chain(model)}
    if hasattr(model, "hidden"):
        seen = {"observe": model._observe, "reset": model.reset, "covariates": list(model.covariates)}
        return _document(model.hidden) | {"params": _params(model._parameters), **seen}
    if not hasattr(model, "_description"):
        raise ValueError(f"A {type(model).__name__} has no model file. Give a process, chain or StateSpace.")
    parts = {"state": None, "params": _params(model._system.parameters), **vars(model._description)}
    parts["calculus"] = None if parts["calculus"] == "ito" else parts["calculus"]
    parts["correlation"] = _correlation(parts["correlation"])
    return parts


def _params(parameters: Parameters) -> dict[str, Any]:
    whole = parameters.integers & parameters.whole
    return {
        name: np.asarray(value).astype(np.int64) if name in whole and np.all(abs(value) < 2**63) else value
        for name, value in parameters.values.items()
    }


def _correlation(given: Any) -> dict[str, Any]:
    if hasattr(given, "columns"):
        names = list(given.columns)
        given = {(a, b): given.loc[a, b] for place, a in enumerate(names) for b in names[place + 1 :]}
    rows: dict[str, Any] = {}
    for (first, second), value in (given or {}).items():
        rows.setdefault(first, {})[second] = value
    return rows


def _chain(chain: Any) -> dict[str, Any]:
    matrix, law = chain.entries, chain.start.values
    if hasattr(matrix, "tocoo"):
        entries = matrix.tocoo()
        matrix = {"rows": entries.row, "columns": entries.col, "values": entries.data}
    states = [label if isinstance(label, numbers.Real | tuple) else str(label) for label in chain.states]
    start = {"start": states[law.argmax()]} if law.max() == 1 else {"start_law": law}
    return {"states": states, "matrix" if chain.is_discrete else "rates": matrix, **start}


def _fields(part: Jump | Event | Table) -> dict[str, Any]:
    """Those that differ from their defaults."""
    values = {field.name: (getattr(part, field.name), field.default) for field in dataclasses.fields(part)}
    return {
        name: value
        for name, (value, default) in values.items()
        if value is not default and not (name == "let" and not value)
    }


def _assignments(table: Mapping[str, Any]) -> list[str]:
    return [
        f"{name if re.fullmatch(r'[A-Za-z0-9_]+', name) else _quoted(name)} = {_value(value)}"
        for name, value in table.items()
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _value(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, Mapping | Table):
        pairs = _assignments(_fields(value) if isinstance(value, Table) else value)
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple | range):
        items = [_value(each) for each in value]
        if items and items[0].startswith("[") and sum(map(len, items)) > _LINE / 2:
            return "[\n" + "".join(f"    {each},\n" for each in items) + "]"
        return f"[{', '.join(items)}]"
    return _quoted(_formula(value))


def _formula(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_formula, value))}]"
    if isinstance(value, NonNegative):
        return repr(value)
    if isinstance(value, Domain):
        return f"{type(value).__name__}({_formula(value.low)}, {_formula(value.high)})"
    if isinstance(law := converted(value), Distribution):
        value = law
        given = (f"{name}={_formula(each)}" for name, each in value.parameters.items() if each is not None)
        return f"{type(value).__name__}({', '.join(given)})"
    try:
        return f"<Python function: {inspect.getsource(value).strip()}>"
    except (OSError, TypeError):  # Typed at a prompt, or no function.
        return f"<Python object: {value!r}>"
