"""Statistics of paths, Gaussian processes and self-avoiding walks.

The series is an autoregression with a coefficient of 0.9. Ergode's statistics come with error bars, which the
rivals for the autocovariance, spectrum, displacement and coefficients do not compute.
"""

import functools

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree


def autoregression(*shape):
    values = np.random.default_rng(0).standard_normal(shape)
    for doublings in range(9):
        values[..., 2**doublings :] += 0.9**2**doublings * values[..., : -(2**doublings)]
    return values


def field_agrees(name, tolerance, part=slice(None)):
    def check(ours, theirs):
        theirs = np.atleast_1d(theirs)[part]
        difference = np.atleast_1d(ours[name])[part] - theirs
        agree(name, np.abs(difference).max() / np.abs(theirs).max(), 0, tolerance)

    return check


def error_of_mean(values):
    from arviz_stats.base import array_stats

    return array_stats.mcse(np.atleast_2d(values), method="mean")


@case("`statistics.mean`", tiny=2000, usual=200_000, unit="points", rival="ArviZ")
def mean(points):
    values = autoregression(points)
    return Job(lambda: eg.statistics.mean(values), lambda: error_of_mean(values), field_agrees("stderr", 0.2))


@case("`running_mean`, four paths", tiny=2000, usual=200_000, unit="points", rival="NumPy and ArviZ")
def running_mean(points):
    def rival():
        counts = np.arange(1, values.shape[1] + 1)
        return values.cumsum(axis=1) / counts, error_of_mean(values) * np.sqrt(points / counts)

    values, check = autoregression(4, points // 4), field_agrees("mean", 1e-12)
    return Job(lambda: eg.statistics.running_mean(values), rival, lambda ours, theirs: check(ours, theirs[0]))


@case("`autocorrelation_time`", tiny=2000, usual=200_000, unit="points", rival="emcee")
def correlation_time(points):
    def rival():
        from emcee.autocorr import integrated_time

        return integrated_time(values, tol=0)

    values = autoregression(points)
    check = field_agrees("autocorrelation_time", 30 / points**0.5)
    return Job(lambda: eg.statistics.autocorrelation_time(values), rival, check)


def lagged_sums(values, lags):
    from scipy import fft

    size = fft.next_fast_len(values.shape[-1] + lags, real=True)
    spectrum = fft.rfft(values, size, workers=-1)
    return fft.irfft(spectrum.real**2 + spectrum.imag**2, size, workers=-1)[..., : lags + 1]


@case("`autocovariance`", tiny=200, usual=200_000, unit="points", rival="SciPy's FFT")
def autocovariance(points):
    def rival():
        return lagged_sums(values - values.mean(), points // 10) / (points - np.arange(points // 10 + 1))

    values = autoregression(points)
    return Job(lambda: eg.statistics.autocovariance(values), rival, field_agrees("autocovariance", 1e-10))


@case("`power_spectrum`", tiny=512, usual=200_000, unit="points", rival="SciPy `welch`")
def spectrum(points):
    def rival():
        from scipy.signal import welch

        return welch(values - values.mean(), nperseg=256, detrend=False)[1]

    values, check = autoregression(points), field_agrees("power", 1e-10, slice(1, -1))
    return Job(lambda: eg.statistics.power_spectrum(values, 256), rival, check)


@case(
    "`mean_squared_displacement`, 1,000 steps in a plane",
    tiny=1,
    usual=200,
    unit="paths",
    rival="SciPy's FFT",
)
def displacement(paths):
    def rival():
        axes, lags = np.moveaxis(tracks, 2, 1), np.arange(101)
        squares = np.append(0, np.einsum("pta,pta->t", tracks, tracks).cumsum())
        ends = squares[1000 - lags] + squares[-1] - squares[lags]
        return (ends - 2 * lagged_sums(axes, 100).sum(axis=(0, 1))) / (paths * (1000 - lags))

    tracks = np.ascontiguousarray(autoregression(paths, 2, 1000).cumsum(axis=2).swapaxes(1, 2))
    return Job(lambda: eg.statistics.mean_squared_displacement(tracks, 100), rival, field_agrees("msd", 1e-9))


@case("`coefficients`, 20 bins", tiny=2000, usual=200_000, unit="points", rival="SciPy `binned_statistic`")
def coefficients(points):
    def rival():
        from scipy.stats import binned_statistic

        change = np.diff(values)
        return binned_statistic(values[:-1], [change, change**2], bins=edges).statistic

    def check(ours, theirs):
        agree("diffusion", ours["diffusion"].mean().item(), theirs[1].mean(), 0.2)

    values, edges = autoregression(points), np.linspace(-3, 3, 21)
    return Job(lambda: eg.statistics.coefficients(values, edges), rival, check)


def variances_agree(ours, theirs):
    agree("variance", np.mean(ours["x"].values ** 2), np.mean(theirs**2), 8 / len(theirs) ** 0.5)


@case("`gaussian_process`, Matérn, 500 times", tiny=2, usual=2000, unit="paths", rival="NumPy and SciPy")
def matern(paths):
    def covariance(lag):
        return (1 + lag) * np.exp(-lag)

    def rival():
        from scipy import fft

        row = covariance(0.1 * np.arange(501))
        amplitude = np.sqrt(fft.fft(np.r_[row, row[-2:0:-1]]).real)
        draws = np.random.Generator(np.random.SFC64(1)).standard_normal((paths // 2, 2000)).view(complex)
        both = fft.fft(draws * amplitude, norm="ortho", workers=-1)[:, :500]
        return np.concatenate([both.real, both.imag])

    return Job(
        lambda: eg.gaussian_process(covariance, 0.1 * np.arange(500), paths, 1), rival, variances_agree
    )


@case("`gaussian_process`, periodic, 100 paths", tiny=20, usual=300, unit="times", rival="SciPy's Cholesky")
def periodic(points):
    def covariance(lag):
        return np.exp(-(np.sin(lag) ** 2))

    def rival():
        from scipy import linalg

        factor = linalg.cholesky(linalg.toeplitz(covariance(times)) + 1e-10 * np.eye(points))
        return np.random.Generator(np.random.SFC64(1)).standard_normal((100, points)) @ factor

    times = 0.37 * np.arange(points)
    return Job(lambda: eg.gaussian_process(covariance, times, 100, 1), rival, variances_agree)


@functools.cache
def compiled_rejection():
    import numba

    @numba.njit(parallel=True)
    def sample(paths, steps):
        """Walks that never turn straight back, begun again whenever they meet themselves."""
        moves, sites = (
            np.array([1, 1 << 10, 1 << 20, -1, -1 << 10, -1 << 20]),
            np.zeros((paths, steps + 1), np.int32),
        )
        for path in numba.prange(paths):
            walk, length, way = sites[path], 0, 0
            while length < steps:
                uniform = np.random.random()  # noqa: NPY002 (Numba's own, one for each thread)
                way = (way + 4 + int(5 * uniform)) % 6 if length else int(6 * uniform)
                walk[length + 1], met = walk[length] + moves[way], False
                for earlier in range(length):
                    met |= walk[earlier] == walk[length + 1]
                length = 0 if met else length + 1
        return sites

    return sample


@case("`self_avoiding_walk`, 40 cubic steps", tiny=10, usual=10_000, unit="paths", rival="rejection in Numba")
def short_walks(paths):
    def check(ours, theirs):
        squares = sum((((theirs[:, -1] + 0x20080200) >> shift & 1023) - 512) ** 2 for shift in (0, 10, 20))
        ends = ours["position"].values[:, -1]
        agree("squared distance", (ends**2).sum() / paths, squares.mean(), 400 / paths**0.5)

    return Job(lambda: eg.self_avoiding_walk(40, 3, paths, 1), lambda: compiled_rejection()(paths, 40), check)


@case("`count_self_avoiding_walks`, cubic", tiny=1_000, usual=50_000_000, unit="walks or more")
def counting(walks):
    steps = int(np.log(walks) / np.log(4.9)) + 1
    return Job(lambda: eg.count_self_avoiding_walks(steps, 3))
