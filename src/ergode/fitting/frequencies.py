"""Parameters that set a frequency, as w does in `sin(w*t)`, or p in `cos(2*pi*x/p)`.

The likelihood has a small peak for every cycle that the data span, so a climb stays near its start. The
periodogram of the data says where else to start.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Function
from ergode.fitting.restarts import best_climb

# Cells to a typical gap between rows, and frequencies to the width of a peak.
_FINENESS, _MOST_CELLS = 8, 2**23
_LINES, _FEWEST_ROWS = 2, 8


class Wave(NamedTuple):
    """Along the `carrier`, the angular frequency is `factor` times the parameter on `axis` to a `power`."""

    axis: int
    carrier: str
    factor: float
    power: float

    def frequency(self, vector: np.ndarray) -> float:
        return abs(self.factor * abs(vector[self.axis]) ** self.power)

    def tuned(self, vector: np.ndarray, frequency: float) -> np.ndarray:
        vector = vector.copy()
        vector[self.axis] = math.copysign(abs(frequency / self.factor) ** (1 / self.power), vector[self.axis])
        return vector


def angles_in(formulas: Sequence[Expression], free: Free) -> list[Expression]:
    """Those of sines and cosines that a free parameter moves."""
    angles = (each.arguments[0] for each in graph.walk(formulas) if each.operation in ("sin", "cos"))
    return [each for each in dict.fromkeys(angles) if graph.symbols_in(each) & {*free.labels}]


def _waves(angle: Expression, carriers: set[str], values: Mapping[str, Any], free: Free) -> Iterator[Wave]:
    for carrier in sorted(graph.symbols_in(angle) & carriers):
        used = graph.symbols_in(rate := derivative(angle, carrier))
        if used <= values.keys() - carriers and (own := used & {*free.labels}):
            name = min(own)
            one, two, four = graph.evaluate([rate], {**values, name: np.array([1.0, 2.0, 4.0])})[0]
            if one != two and one * two > 0 and math.isclose(two * two, one * four):
                yield Wave(free.labels.index(name), carrier, one, math.log2(two / one))


def _lines(places: np.ndarray, signal: np.ndarray) -> list[float]:
    """The strongest frequencies, up to Nyquist's, if they stand out from white noise."""
    span, gap = np.ptp(places), np.median(np.diff(np.unique(places)))
    cells = min(2 ** math.ceil(math.log2(_FINENESS**2 * span / gap)), _MOST_CELLS)
    width, signal = _FINENESS * span / cells, signal - signal.mean()
    binned = np.bincount(np.rint((places - places.min()) / width).astype(int), signal)
    step = 2 * np.pi / (cells * width)
    powers = abs(np.fft.rfft(binned, cells)[: int(np.pi / gap / step) + 1]) ** 2 / (signal @ signal)
    inner = powers[1:-1]
    peaks = 1 + np.flatnonzero(
        (inner > powers[:-2]) & (inner >= powers[2:]) & (inner > math.log(len(signal)))
    )
    return (step * peaks[np.argsort(-powers[peaks])[:_LINES]]).tolist()


def _spectra(carrier: np.ndarray, series: np.ndarray) -> Iterator[list[float]]:
    """The lines in a series, in what its last value leaves unexplained, and in the size of that."""
    kept = np.flatnonzero(np.isfinite(carrier + series))
    places, before, after = carrier[kept[:-1]], series[kept[:-1]], series[kept[1:]]
    if len(np.unique(places)) >= _FEWEST_ROWS and np.ptp(before):
        before = before - before.mean()
        news = after - after.mean() - before * (before @ after / (before @ before))
        yield from (_lines(places, each) for each in (after, news, abs(news)))


def _is_on_the_strongest(frequency: float, spectra: list[list[float]], width: float) -> bool:
    """Both of a series and of its news. A climb from there needs no rivals."""
    return bool(spectra) and all(lines and abs(lines[0] - frequency) < width for lines in spectra[:2])


def tuned(
    function: Function,
    free: Free,
    angles: Sequence[Expression],
    values: Mapping[str, Any],
    carriers: Mapping[str, np.ndarray],
    series: Sequence[np.ndarray],
) -> Free:
    """With a better start, if there is one. `values` are the parameters, and `carriers` columns of data."""
    waves = [*dict.fromkeys(wave for angle in angles for wave in _waves(angle, {*carriers}, values, free))]
    is_alone = len({each.axis for each in waves}) < 2
    # Two waves could both go to the strongest line, so each has a second turn.
    for wave in waves if is_alone else waves * 2:
        carrier, lines = carriers[wave.carrier], [wave.frequency(free.start)]
        width = np.pi / 2 / (np.nanmax(carrier) - np.nanmin(carrier))
        spectra = [found for each in series for found in _spectra(carrier, each)]
        if is_alone and len(series) == 1 and _is_on_the_strongest(lines[0], spectra, width):
            continue
        for line in chain(*spectra):
            lines += [line] * bool(abs(np.subtract(lines, line)).min() > width)
        starts = [free.start, *(wave.tuned(free.start, line) for line in lines[1:])]
        starts = [each for each in starts if free.low[wave.axis] < each[wave.axis] < free.high[wave.axis]]
        if len(starts) > 1:
            free = copy.copy(free)
            # The best of so many frequencies gains that much from noise alone.
            free.start = best_climb(function, free, starts, math.log(len(carrier)), wave.axis)
    return free
