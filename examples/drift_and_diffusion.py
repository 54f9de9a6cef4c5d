"""With drift and diffusion only, a short dt gives a normal law with mean y + A dt and covariance B dt."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import ergode as eg

model = eg.Process(
    state={"x": 1.0, "y": 2.0},
    drift={"x": "20*y", "y": "-10*x^3"},
    noise={"x": "sqrt(1 + y)", "y": "x"},
    correlation={("x", "y"): 0.6},
)
dt = 1e-3
drift, diffusion = np.array([40, -10]), np.array([[3, 0.6 * 3**0.5], [0.6 * 3**0.5, 1]])
law = model.evolve(dt)[0]
means = np.array([law.ergode.mean(name) for name in "xy"])
print("(mean - start) / dt:", ((means - [1, 2]) / dt).round(1), "and A:", drift)
covariance = np.array([[law.ergode.cov(first, second) for first in "xy"] for second in "xy"])
print("covariance / dt:", (covariance / dt).round(2).tolist(), "and B:", diffusion.round(2).tolist())

normal = stats.multivariate_normal([1, 2] + drift * dt, diffusion * dt)
figure, axes = plt.subplots(figsize=(6.5, 4.5), layout="constrained")
filled = axes.contourf(law["x"], law["y"], law.T, cmap="Blues")
points = np.stack(np.meshgrid(law["x"], law["y"]), axis=-1)
axes.contour(law["x"], law["y"], normal.pdf(points), filled.levels[1:], colors="k", linewidths=0.8)
axes.plot(1, 2, "r+", markersize=12)
axes.set(xlabel="x", ylabel="y", xlim=(0.85, 1.23), ylim=(1.88, 2.1))
axes.set_title("The equation (shades), the normal law (lines) and the start (cross)", fontsize=10)
figure.colorbar(filled, label="density")
figure.savefig("drift_and_diffusion.png", dpi=120)
