"""A chain as a state diagram or, with many states, as its matrix."""

import textwrap
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch
from matplotlib.path import Path

from ergode.plot.canvas import BAND, INK, Chart, Panel, describe, name_ticks, words
from ergode.plot.request import Request

_MOST_NODES, _SPARE_ARROWS, _MOST_PIXELS = 9, 4, 300
_MOST_NUMBERED_CELLS = 12
# The room that a label needs, where the circle of states has the radius 1.
_CLEAR = 0.17
_CURVE = [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4]


def is_chain(model: Any) -> bool:
    """Without the classes, which are slow to import."""
    return hasattr(model, "closed_classes")


def chain(model: Any, _request: Request) -> Chart:
    return Chart([panel(model)], panel_size=(5.6, 5.0 if len(model.states) > 2 else 2.4))


def panel(model: Any) -> Panel:
    count = len(model.states)
    if count <= _MOST_NODES and np.count_nonzero(_moves(model)) <= 2 * count + _SPARE_ARROWS:
        return partial(_diagram, model=model)
    return partial(_matrix, model=model)


def _weights(model: Any) -> np.ndarray:
    """A generator's diagonal is no transition."""
    return model.to_frame().to_numpy().clip(0)


def _moves(model: Any) -> np.ndarray:
    return _weights(model) * (1 - np.eye(len(model.states)))


def _diagram(ax: Axes, model: Any) -> None:
    """The states lie on a circle. Points of the plane are complex numbers, which turn by multiplying."""
    weights, count = _weights(model), len(model.states)
    centres = np.exp(1j * (np.pi if count <= 2 else np.pi / 2) - 2j * np.pi * np.arange(count) / count)
    radius = 0.32 if count <= 2 else min(0.25, 0.5 * np.sin(np.pi / count))
    absorbing = _moves(model).sum(axis=1) == 0
    for label, centre, is_absorbing in zip(model.states, centres, absorbing, strict=True):
        fill = "#f6d9cf" if is_absorbing else "#dbe8f5"
        ax.add_patch(Circle((centre.real, centre.imag), radius, facecolor=fill, edgecolor=INK, zorder=3))
        text = textwrap.fill(words(label), 10, break_long_words=False)
        size = np.clip(260 * radius / max(1, *map(len, text.split("\n"))), 7, 11)
        ax.text(
            centre.real, centre.imag, text, ha="center", va="center", size=size, parse_math=False, zorder=4
        )
    curves = [
        _loop(centres[row], radius) if row == column else _arc(centres[row], centres[column], radius)
        for row, column in zip(*weights.nonzero(), strict=True)
    ]
    for points, spot, weight in zip(curves, _label_spots(curves), weights[weights > 0], strict=True):
        _arrow(ax, points, spot, weight, weights.max())
    reach = 1 + 2.9 * radius
    lowest = -0.7 if count <= 2 else centres.imag.min() - 2.9 * radius
    ax.set(xlim=(-reach, reach), ylim=(lowest, 0.7 if count <= 2 else reach), aspect="equal")
    ax.set_axis_off()


def _loop(centre: complex, radius: float) -> np.ndarray:
    return centre + centre * radius * np.array([1, 3.4, 3.4, 1]) * np.exp([0.5j, 0.55j, -0.55j, -0.5j])


def _arc(start: complex, end: complex, radius: float) -> np.ndarray:
    """It bends to the left, so that the way back is apart from it."""
    length = abs(end - start)
    way, turn = (end - start) / length, np.exp(0.36j if length < 1.2 else 0.25j)
    reach = radius + (length - 2 * radius) / 3
    leaving, arriving = way * turn, -way / turn
    return np.array(
        [start + radius * leaving, start + reach * leaving, end + reach * arriving, end + radius * arriving]
    )


def _along(points: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Places on a cubic Bezier curve."""
    return points @ [(1 - share) ** 3, 3 * share * (1 - share) ** 2, 3 * share**2 * (1 - share), share**3]


def _label_spots(curves: list[np.ndarray]) -> list[complex]:
    """On each curve, the place nearest its middle that is clear of the other curves and labels."""
    traced = np.array([_along(each, np.linspace(0, 1, 40)) for each in curves])
    shares = 0.5 + np.array([0, -1, 1, -2, 2, -3, 3, -4, 4]) * 0.07
    spots: list[complex] = []
    for number, points in enumerate(curves):
        places = _along(points, shares)[:, None]
        from_curves = abs(places - np.delete(traced, number, axis=0).ravel()).min(axis=1, initial=_CLEAR)
        from_labels = abs(places - np.array(spots)).min(axis=1, initial=2 * _CLEAR)
        spots.append(places[np.minimum(from_curves, from_labels / 2).argmax(), 0])
    return spots


def _arrow(ax: Axes, points: np.ndarray, spot: complex, weight: float, heaviest: float) -> None:
    path = Path(np.column_stack([points.real, points.imag]), _CURVE)
    width = 0.7 + 1.8 * weight / heaviest
    ax.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=13, color=BAND, linewidth=width))
    backing = {"boxstyle": "round,pad=0.12", "facecolor": "white", "edgecolor": "none"}
    ax.text(spot.real, spot.imag, f"{weight:.3g}", ha="center", va="center", size=9, bbox=backing, zorder=5)


def _matrix(ax: Axes, model: Any) -> None:
    """Beyond a few hundred states, each pixel has the largest entry of a block."""
    from scipy import sparse

    count, is_discrete = len(model.states), hasattr(model, "matrix")
    pixels, entries = min(count, _MOST_PIXELS), sparse.coo_array(model.matrix if is_discrete else model.rates)
    shades = np.zeros((pixels, pixels))
    places = tuple(each.astype(np.int64) * pixels // count for each in (entries.row, entries.col))
    np.maximum.at(shades, places, entries.data)
    extent = (-0.5, count - 0.5, count - 0.5, -0.5)
    image = ax.imshow(shades, cmap="Blues", vmin=0, extent=extent, interpolation="nearest")
    name = ("probability" if is_discrete else "rate") + ", the largest in each block" * (pixels < count)
    ax.figure.colorbar(image, ax=ax, label=name, shrink=0.8)
    for row, column in zip(*shades.nonzero(), strict=True) if count <= _MOST_NUMBERED_CELLS else ():
        colour = "white" if shades[row, column] > 0.6 * shades.max() else INK
        text, size = f"{shades[row, column]:.2g}", 7 if count > 7 else 9
        ax.text(column, row, text, ha="center", va="center", size=size, color=colour)
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, model.states, most=27 if count <= 27 else 10)
    describe(ax, "to", "from")
