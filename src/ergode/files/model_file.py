"""Model files: TOML whose tables are the arguments of the model classes. Reading one runs no code."""

import operator
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ergode
from ergode.errors import ModelError, choices, warn
from ergode.formulas.parameters import Table, brief
from ergode.formulas.parts import Discrete, Domain, Event, Jump, NonNegative, Periodic, Reflecting

FORMAT = 1
LARGEST_FILE = 50_000_000

_SHARED = ("state", "params", "let", "domain")
_CONTINUOUS = ("drift", "noise", "jumps", "events", "correlation", "calculus")
_OBSERVATIONS = ("observe", "reset", "covariates")
_KEYS = ("format", "title", *_SHARED, *_CONTINUOUS, "reactions", "step", "chain", *_OBSERVATIONS)
_CHAIN_KEYS = ("states", "matrix", "rates", "start", "start_law", "absorbing", "normalize")
_SWITCHES = ("at_start", "normalize")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_DOMAINS = {kind.__name__.lower(): kind for kind in (Reflecting, Periodic, NonNegative, Discrete)}
# TOML's parser takes quadratic time over the parts of one dotted key.
_ENDLESS_KEY = re.compile(
    r"""(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}""", re.M
)


def read_model(path: str | os.PathLike[str]) -> Any:
    """The model in a TOML file, or in an SBML file (.xml or .sbml)."""
    path = Path(path)
    if path.stat().st_size > LARGEST_FILE:
        raise ModelError(f"{path.name} is larger than {LARGEST_FILE // 10**6} MB, which no model file is.")
    if path.suffix.lower() in (".xml", ".sbml"):
        from ergode.files.sbml import read_sbml  # Its library is optional.

        return read_sbml(path)
    try:
        return model_from_text(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ModelError(f"{path.name} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except ModelError as error:
        raise ModelError(f"{path.name}: {error}") from None


def model_from_text(text: str) -> Any:
    if "<Python " in text and re.search(r'^[^"\n]*+"[^\n]*<Python (function|object): ', text, re.M):
        raise ModelError("It only describes a Python function. Write that formula as a string.")
    try:
        return _build(_parsed(text))
    except RecursionError:
        raise ModelError("It is nested too deeply to be a model.") from None


def _parsed(text: str) -> dict[str, Any]:
    if _ENDLESS_KEY.search(text):
        raise RecursionError
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ModelError(f"It is not valid TOML: {error}. Formulas go in quotes.") from None


def as_label(value: Any) -> Any:
    """A label from JSON or TOML, where a tuple is a list."""
    if isinstance(value, dict):
        raise ModelError(f"A state is a name, a number or a list of them, not {brief(value)}.")
    return tuple(map(as_label, value)) if isinstance(value, list) else value


def _fields(
    given: Any, label: str, allowed: Collection[str], required: Collection[str] = ()
) -> dict[str, Any]:
    """A table with fixed keys, in any letter case. A misspelt key would silently drop part of the model."""
    if not isinstance(given, dict):
        raise ModelError(f"{label} must be a table with the keys {', '.join(allowed)}.")
    fields = {key.lower(): value for key, value in given.items()}
    if len(fields) < len(given):
        raise ModelError(f"{label} has the same key twice, in different letter case.")
    for key in fields:
        if key not in allowed:
            raise ModelError(f"{label} has the unknown key {key!r}. {choices(key, allowed)}")
    for key in fields.keys() & _SWITCHES:
        if (word := str(fields[key]).lower()) not in _TRUTH:
            raise ModelError(f"In {label}, {key} must be true or false.")
        fields[key] = _TRUTH[word]
    for key in required:
        if key not in fields:
            raise ModelError(f"{label} lacks {key!r}.")
    return fields


def _table(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := document.get(key, {}), dict):
        raise ModelError(f"{key} must be a table: a line [{key}], then one name = value on each line.")
    return table


def _entries(document: Mapping[str, Any], key: str) -> list[Any]:
    given = document.get(key, [])
    return given if isinstance(given, list) else [given]


def _parameter(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return Table(
        **_fields(value, f"The parameter {name!r}", ("times", "values", "kind"), ("times", "values"))
    )


def _domain(name: str, text: Any) -> Domain:
    match = (
        re.fullmatch(r"(\w++)\s*+(?:\((.*)\))?", text.strip(), re.DOTALL) if isinstance(text, str) else None
    )
    kind = _DOMAINS.get(match[1].lower()) if match else None
    ends = _split_at_commas(match[2] or "") if match else []
    if kind is None or len(ends) > (0 if kind is NonNegative else 2):
        raise ModelError(
            f'The domain of {name!r} must be like "Reflecting(0, None)", "Periodic(0, 2*pi)", '
            f'"NonNegative()" or "Discrete()", not {brief(text)}.'
        )
    return kind(*(None if end.lower() == "none" else end for end in ends))


def _split_at_commas(text: str) -> list[str]:
    parts: list[str] = []
    depth = start = 0
    for position, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            parts.append(text[start:position].strip())
            start = position + 1
    return [*parts, text[start:].strip()] if text.strip() else []


def _correlation(table: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    if not all(isinstance(row, dict) for row in table.values()):
        raise ModelError("Under [correlation], join the two names with a dot, as in s.v = -0.7.")
    return {(first, second): value for first, row in table.items() for second, value in row.items()}


def _reaction_rate(reaction: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_reaction_rate(reaction, each) for each in value)
    if isinstance(value, dict):
        return ergode.Rate(_fields(value, f"The reaction {reaction!r}", ("rate",), ("rate",))["rate"])
    return value


def _continuous_parts(document: Mapping[str, Any]) -> dict[str, Any]:
    jump_keys, event_keys = ("rate", "change", "let", "name"), ("set", "at", "when", "let", "at_start")
    jumps, events = enumerate(_entries(document, "jumps")), enumerate(_entries(document, "events"))
    parts = {
        "drift": _table(document, "drift"),
        "noise": _table(document, "noise"),
        "jumps": [Jump(**_fields(each, f"Jump {n}", jump_keys, jump_keys[:2])) for n, each in jumps],
        "events": [Event(**_fields(each, f"Event {n}", event_keys, event_keys[:1])) for n, each in events],
        "correlation": _correlation(_table(document, "correlation")),
        "calculus": document.get("calculus"),
    }
    return {key: value for key, value in parts.items() if value}


def _params(document: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _parameter(name, value) for name, value in _table(document, "params").items()}


def _chain(document: Mapping[str, Any]) -> Any:
    allowed = {"format", "title", "chain", *((*_OBSERVATIONS, "params") if "observe" in document else ())}
    for key in document.keys() - allowed:
        raise ModelError(f"[chain] is a whole model, which cannot have {key!r} too.")
    fields = _fields(document["chain"], "[chain]", _CHAIN_KEYS)
    for key in {"states", "absorbing"} & fields.keys():
        fields[key] = [as_label(each) for each in _entries(fields, key)]
    if {"start", "start_law"} <= fields.keys():
        warn("[chain] has both start and start_law. It starts from start_law; remove one.", UserWarning)
    start = fields.pop("start_law", fields.get("start"))
    fields["start"] = start if isinstance(start, dict) or "start" not in fields else as_label(start)
    if ("matrix" in fields) == ("rates" in fields):
        raise ModelError("[chain] needs either matrix, for discrete time, or rates, for continuous time.")
    if "rates" in fields:
        _fields(fields, "[chain] with rates", ("rates", "states", "start"))
    key, kind = ("matrix", ergode.MarkovChain) if "matrix" in fields else ("rates", ergode.ContinuousChain)
    try:
        return kind(_matrix(fields.pop(key), fields), **fields)
    except ValueError as error:  # NumPy's too, for lists of uneven depth.
        raise ModelError(f"In [chain]: {error}") from None


def _matrix(given: Any, chain: Mapping[str, Any]) -> Any:
    """Rows of numbers, a table of rows by state, or the nonzero entries by position."""
    if not isinstance(given, dict) or not isinstance(given.get("values"), list):
        return given
    from scipy import sparse

    keys, size = ("rows", "columns", "values"), len(chain.get("states", ()))
    rows, columns, values = map(_fields(given, "A sparse matrix", keys, keys).__getitem__, keys)
    try:
        rows, columns = ([operator.index(each) for each in part] for part in (rows, columns))
        return sparse.csr_array((values, (rows, columns)), shape=(size, size), dtype=float)
    except (TypeError, ValueError, OverflowError):
        raise ModelError(
            "A sparse matrix needs states, and equal lists of rows, columns and values, counted from 0."
        ) from None


def _process(document: Mapping[str, Any]) -> Any:
    shared: dict[str, Any] = {
        "state": _table(document, "state"),
        "params": _params(document),
        "let": _table(document, "let"),
        "domain": {name: _domain(name, text) for name, text in _table(document, "domain").items()},
    }
    if "step" in document:
        for key in document.keys() & {*_CONTINUOUS, "reactions"}:
            raise ModelError(f"[step] makes a model in discrete time, which cannot have {key!r} too.")
        return ergode.DiscreteProcess(step=_table(document, "step"), **shared)
    if "reactions" in document:
        reactions = {
            text: _reaction_rate(text, value) for text, value in _table(document, "reactions").items()
        }
        return ergode.reactions(reactions, **shared, **_continuous_parts(document))
    return ergode.Process(**shared, **_continuous_parts(document))


def _build(given: dict[str, Any]) -> Any:
    version = next((value for key, value in given.items() if key.lower() == "format"), FORMAT)
    if version not in (FORMAT, str(FORMAT)):
        raise ModelError(
            f"It has format = {brief(version)}, and this Ergode reads format {FORMAT}. Upgrade Ergode."
        )
    document = _fields(given, "The file", _KEYS, () if "chain" in map(str.lower, given) else ("state",))
    hidden = _chain(document) if "chain" in document else _process(document)
    if document.keys().isdisjoint(_OBSERVATIONS):
        return hidden
    own = _params(document) if "chain" in document else None
    reset, covariates = _entries(document, "reset"), _entries(document, "covariates")
    return ergode.StateSpace(hidden, _table(document, "observe"), own, reset, covariates)
