"""Gibbs sampling on (-10, 10), over the true densities: independent variables, then correlated ones."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

mixture = eg.Mixture([0.1, 0.6, 0.3], [eg.Normal(-1, 0.4), eg.Normal(2, 8), eg.Normal(-4, 3)])
x_law, y_law = eg.Truncated(mixture, -10, 10), eg.Truncated(eg.Normal(0, 5), -10, 10)
start = {"x": 0, "y": 0}

# x's conditional is tabulated from its density, as it would be if no distribution were known for it.
apart = eg.gibbs(
    {"x": eg.Tabulated(lambda x: mixture.logpdf(x), (-10, 10)), "y": y_law}, start, draws=5000, rng=1
)
linked = eg.gibbs({"x": "Normal(0.9*y, sqrt(0.19))", "y": "Normal(0.9*x, sqrt(0.19))"}, start, rng=1)
print(eg.diagnostics.summary(apart).round(3))

figure, panels = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
grid = np.linspace(-10, 10, 400)
for axes, name, law in zip(panels, "xy", (x_law, y_law), strict=False):
    axes.hist(apart["posterior"][name].values.ravel(), bins=100, density=True, label="draws")
    axes.plot(grid, np.exp(law.logpdf(grid)), "k", linewidth=1, label="exact")
    axes.set(xlabel=name, ylabel="density")
    axes.legend()
x, y = (linked["posterior"][name].values.ravel() for name in "xy")
panels[2].plot(x[::20], y[::20], ".", markersize=2)
panels[2].set(xlabel="x", ylabel="y", title=f"correlation {np.corrcoef(x, y)[0, 1]:.3f} (exact: 0.9)")
figure.savefig("gibbs_sampling.png", dpi=120)
