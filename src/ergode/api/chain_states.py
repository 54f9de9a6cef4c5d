"""The labels of a chain's states, and the arguments that refer to them."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ergode.errors import ModelError, choices
from ergode.results import is_xarray

# Wide enough for float32 and for figures printed to seven places, and too narrow to hide a misprint.
SUM_TOLERANCE = 1e-6


def as_index(labels: Any) -> pd.Index:
    """A flat index, in which a tuple is one label."""
    if isinstance(labels, pd.Index) and not isinstance(labels, pd.CategoricalIndex | pd.MultiIndex):
        return labels.rename(None)
    if isinstance(labels, range):
        return pd.RangeIndex(labels)
    return pd.Index(np.asarray(labels) if is_xarray(labels) else list(labels), tupleize_cols=False)


def distinct_labels(labels: Any, name: str) -> pd.Index:
    if not isinstance(labels, Iterable) or isinstance(labels, set | frozenset):
        raise ModelError(f"{name} must be a list of labels, in order, not {labels!r}.")
    index = as_index(labels)
    if index.dtype == object and not all(isinstance(label, Hashable) for label in index):
        raise ModelError(f"{name} must hold labels such as strings, numbers or tuples, not lists.")
    if not index.is_unique:
        repeated = label_at(index, int(index.duplicated().argmax()))
        raise ModelError(f"The label {repeated!r} appears twice in {name}. Give each state its own.")
    if index.hasnans:
        raise ModelError(f"A label is missing at position {index.isna().argmax()} of {name}.")
    return index


def label_at(states: pd.Index, position: Any) -> Any:
    return states[position : position + 1].tolist()[0]


def is_label(states: pd.Index, value: Any) -> bool:
    try:
        return value in states
    except TypeError:
        return False


def positions_of(states: pd.Index, labels: Any, name: str) -> np.ndarray:
    """The positions of one state or of a list of them."""
    if (isinstance(labels, np.ndarray) or is_xarray(labels)) and labels.ndim == 0:
        labels = labels.item()
    if is_label(states, labels) and isinstance(place := states.get_loc(labels), int | np.integer):
        return np.array([place])
    if isinstance(labels, list) and 0 < len(labels) < 20 and all(is_label(states, each) for each in labels):
        return np.concatenate([positions_of(states, each, name) for each in labels])  # Spares an index.
    wanted = as_index([labels] if isinstance(labels, str) or not np.iterable(labels) else labels)
    places = states.get_indexer(wanted)
    if (places < 0).any():
        unknown = label_at(wanted, places.argmin())
        raise ModelError(f"{name} names the unknown state {unknown!r}. {choices(unknown, states[:10_000])}")
    return places


def mask_of(states: pd.Index, labels: Any, name: str) -> np.ndarray:
    mask = np.zeros(len(states), bool)
    mask[positions_of(states, labels, name)] = True
    if not mask.any():
        raise ValueError(f"{name} must name at least one state.")
    return mask


def values_by_state(states: pd.Index, given: Any, name: str) -> np.ndarray:
    """From a sequence in the order of the states, or by label, with 0 for the states left out."""
    if is_xarray(given):
        given = given.squeeze([dim for dim in given.dims if dim != "state" and given.sizes[dim] == 1])
        given = given.to_series() if given.ndim == 1 and given.dims[0] in given.coords else given.values
    places: Any = slice(None)
    if isinstance(given, Mapping | pd.Series):
        places = positions_of(states, distinct_labels(given.keys(), name), name)
        given = list(given.values()) if isinstance(given, Mapping) else given.to_numpy()
    elif np.shape(given) != (len(states),):
        raise ModelError(
            f"{name} needs one number for each of {len(states)} states, not shape {np.shape(given)}."
        )
    values = np.zeros(len(states))
    try:
        values[places] = given
    except (TypeError, ValueError):
        raise ModelError(f"{name} must give a number for each state.") from None
    if not np.isfinite(values).all():
        place = np.isfinite(values).argmin()
        raise ModelError(f"{name} is {values[place]} for {label_at(states, place)!r}. It must be finite.")
    return values


def weights_by_state(states: pd.Index, given: Any, name: str) -> np.ndarray:
    weights = values_by_state(states, given, name)
    if weights.min() < 0:
        raise ModelError(
            f"{name} is negative, {weights.min():g}, for {label_at(states, weights.argmin())!r}."
        )
    return weights


def start_law(states: pd.Index, start: Any) -> np.ndarray:
    """The law at time 0, from a state or a law. None is the first state."""
    if start is None or is_label(states, start) or isinstance(start, str) or not np.iterable(start):
        law = np.zeros(len(states))
        law[0 if start is None else positions_of(states, start, "start")] = 1
        return law
    if isinstance(start, tuple) and isinstance(states[0], tuple):
        positions_of(states, [start], "start")
    law = weights_by_state(states, start, "start")
    if abs(law.sum() - 1) > SUM_TOLERANCE:
        raise ModelError(f"start sums to {law.sum():.8g}. Give one state, or probabilities that sum to 1.")
    return law / law.sum()
