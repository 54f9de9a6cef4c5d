"""Metropolis-Hastings on a mixture of three normals, with a proposal that is not symmetric."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

mixture = eg.Mixture([0.1, 0.6, 0.3], [eg.Normal(-1, 0.4), eg.Normal(2, 8), eg.Normal(-4, 3)])
result = eg.sample(
    lambda x: mixture.logpdf(x), {"x": 0}, bounds={"x": (-10, 10)}, proposal={"x": "Normal(x/2, 4)"}, rng=1
)
print(eg.diagnostics.summary(result).round(3))

x, grid = result["posterior"]["x"], np.linspace(-10, 10, 400)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
left.plot(x.sel(chain=0)[:300], linewidth=1)
left.set(xlabel="draw", ylabel="x", title="The first draws of one chain")
right.hist(x.values.ravel(), bins=100, density=True, label="draws")
right.plot(grid, np.exp(eg.Truncated(mixture, -10, 10).logpdf(grid)), "k", linewidth=1, label="exact")
right.set(xlabel="x", ylabel="density")
right.legend()
figure.savefig("metropolis_hastings.png", dpi=120)
