"""The passes over every point that sums over pairs of points need, besides their FFTs."""

import numpy as np

from ergode.engine.native import native

_FEWEST_BATCHES = 4


@native
def cut(series: np.ndarray, centre: float, first: int, padded: np.ndarray) -> None:
    """Copy the blocks from `first` on, less `centre`, to the first half of each row of `padded`."""
    length = padded.shape[3] // 2
    for axis, path, block in np.ndindex(padded.shape[:3]):
        own, out = series[axis, path, (first + block) * length :][:length], padded[axis, path, block]
        for at in range(len(own)):
            out[at] = own[at] - centre
        out[len(own) : length] = 0


@native
def add_products(
    earlier: np.ndarray, later: np.ndarray, band: int, first: int, merged: int, spectra: np.ndarray
) -> None:
    """To each batch, add the cross spectra of its blocks with those `band` and `band` + 1 blocks later.

    The batches have `merged` blocks each, from block `first` on. The transforms are (axes, paths, blocks,
    frequencies), of blocks padded to twice their length. So moving one into the padding changes the sign of
    every other frequency.
    """
    axes, paths, blocks, frequencies = later.shape
    for axis in range(axes):
        for path in range(paths):
            for block in range(first, min(first + merged * spectra.shape[1], blocks - band)):
                total, own = spectra[path, (block - first) // merged], earlier[axis, path, block]
                near, far = (
                    later[axis, path, block + band],
                    later[axis, path, min(block + band + 1, blocks - 1)],
                )
                weight = 1.0 * (block + band + 1 < blocks)
                for at in range(frequencies):
                    sign = -weight if at & 1 else weight
                    other = complex(near[at].real + sign * far[at].real, near[at].imag + sign * far[at].imag)
                    total[at] += own[at].conjugate() * other


@native
def without_trends(values: np.ndarray) -> tuple:
    """Take from each path of shape (axes, points) the line between its ends, leaving 0 at gaps.

    Returns what is left, as (axes, paths, points); its square and its product with the slope at each point;
    which points were seen; and each squared slope.
    """
    paths, axes, points = values.shape
    wobble, seen = np.empty((axes, paths, points)), np.ones((paths, points), np.bool_)
    squares, along, speeds = np.zeros((paths, points)), np.zeros((paths, points)), np.zeros(paths)
    for path in range(paths):
        for axis in range(axes):
            for at in range(points):
                seen[path, at] &= values[path, axis, at] == values[path, axis, at]
        first, last = 0, points - 1
        while first < last and not (seen[path, first] and seen[path, last]):
            first, last = (first, last - 1) if seen[path, first] else (first + 1, last)
        for axis in range(axes):
            origin = values[path, axis, first]
            slope = (values[path, axis, last] - origin) / (last - first) if first < last else 0.0
            speeds[path] += slope * slope
            for at in range(points):
                rest = values[path, axis, at] - origin - slope * (at - first)
                wobble[axis, path, at] = rest = rest if seen[path, at] else 0.0
                squares[path, at] += rest * rest
                along[path, at] += slope * rest
    return wobble, squares, along, seen, speeds


@native
def end_terms(
    squares: np.ndarray, along: np.ndarray, lags: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Over the pairs in each cell, the sum of both ends' `squares` and 2 x lag x the change in `along`."""
    terms, running = np.zeros((len(squares), len(lags))), np.zeros((squares.shape[1] + 1, 3))
    for path in range(len(squares)):
        total = lost = carried = 0.0
        for at in range(squares.shape[1]):
            # The sum of squares dwarfs the answer, so what rounding drops from it is kept.
            before, total, carried = total, total + squares[path, at], carried + along[path, at]
            lost += squares[path, at] - (total - before)
            running[at + 1, 0], running[at + 1, 1], running[at + 1, 2] = total, lost, carried
        for cell in range(len(lags)):
            if counts[cell]:
                low, high, lag = int(starts[cell]), int(starts[cell] + counts[cell]), int(lags[cell])
                for part, early, late in ((0, 1, 1), (1, 1, 1), (2, -2 * lag, 2 * lag)):
                    terms[path, cell] += early * (running[high, part] - running[low, part]) + late * (
                        running[high + lag, part] - running[low + lag, part]
                    )
    return terms


@native
def totals(cells: np.ndarray, start: int, width: int, batches: int) -> np.ndarray:
    """At each lag of the band that begins at cell `start`, the sum over paths and batches."""
    sums = np.zeros(width)
    for row in cells:
        for batch in range(batches):
            part = row[start + batch * width :]
            for lag in range(width):
                sums[lag] += part[lag]
    return sums


@native
def scatter(
    sums: np.ndarray,
    counts: np.ndarray,
    start: int,
    width: int,
    batches: int,
    merged: int,
    averages: np.ndarray,
) -> np.ndarray:
    """The standard errors of these averages, the first of which is that of cell `start`.

    They come from the scatter of the batches, taken `merged` at a time. One row of counts may serve all.
    """
    lags = len(averages)
    squares, pairs, used = np.zeros(lags), np.zeros(lags), np.zeros(lags)
    cubes = np.zeros(lags)
    residuals, found = np.zeros(lags), np.zeros(lags)
    for path in range(len(sums)):
        for batch in range(batches):
            place = start + batch * width
            some_sums, some_counts = sums[path, place:], counts[path % len(counts), place:]
            for lag in range(lags):
                residuals[lag] += some_sums[lag] - averages[lag] * some_counts[lag]
                found[lag] += some_counts[lag]
            if batch % merged == merged - 1:
                for lag in range(lags):
                    squares[lag] += residuals[lag] ** 2
                    cubes[lag] += residuals[lag] ** 3
                    pairs[lag] += found[lag]
                    used[lag] += found[lag] > 0
                    residuals[lag] = found[lag] = 0
    for lag in range(lags):
        inverse = 1 / (used[lag] - 1)
        # Student's quantile over the normal one, and what skew adds to that by Edgeworth's expansion.
        skew = (cubes[lag] / squares[lag]) ** 2 / squares[lag] - 3 * inverse**2
        skew = skew if 0 < skew < 1 else 0.0  # The cubes may have overflowed, or all be 0.
        widening = 1 + inverse * (1.2 + 2 * inverse) + 1.3 * skew
        error = widening * np.sqrt(squares[lag] * (1 + inverse)) / pairs[lag]
        squares[lag] = error if used[lag] >= _FEWEST_BATCHES else np.nan
    return squares
