"""A stationary process: Ornstein-Uhlenbeck's exponential autocovariance and Lorentzian spectrum."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

model = eg.models.ornstein_uhlenbeck(kappa=1, sigma=np.sqrt(2), start=eg.Normal(0, 1))
x = model.simulate(np.arange(10_000) * 0.02, paths=20, rng=1)["x"]
covariance = eg.statistics.autocovariance(x, max_lag=5)
spectrum = eg.statistics.power_spectrum(x).sel(frequency=slice(0.005, 5))
print(
    "autocorrelation time:",
    eg.statistics.autocorrelation_time(x)["autocorrelation_time"].item(),
    "(exact: 2)",
)


def compare(axes, estimate, stderr, exact):
    along = estimate[estimate.dims[0]]
    axes.fill_between(
        along, estimate - 2 * stderr, estimate + 2 * stderr, alpha=0.5, label="estimate ± 2 errors"
    )
    axes.plot(along, exact(along), "k", linewidth=1, label="exact")
    axes.set(xlabel=along.name, ylabel=estimate.name)
    axes.legend()


figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
compare(left, covariance["autocovariance"], covariance["stderr"], lambda lag: np.exp(-lag))
compare(right, spectrum["power"], spectrum["stderr"], lambda f: 4 / (1 + (2 * np.pi * f) ** 2))
right.set(xscale="log", yscale="log")
figure.savefig("stationary_process.png", dpi=120)
