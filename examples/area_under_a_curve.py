"""The integral of sqrt(1 - x^2) over (0.2, 0.8), from points that are spread over all of (0, 1)."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

EXACT = 0.50498905889


def integrate(**options):
    return eg.integrate("sqrt(1 - x^2)", {"x": (0, 1)}, where="0.2 < x < 0.8", rng=1, **options)


figure, (curve, errors) = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
few = integrate(method="plain", evaluations=200, keep="points")
x = few.points["x"]
curve.vlines(x, 0, np.sqrt(1 - x**2), np.where(few.points["accepted"], "C1", "lightgrey"), linewidth=0.8)
grid = np.linspace(0, 1, 300)
curve.plot(grid, np.sqrt(1 - grid**2), color="black")
curve.set(title=f"200 points give {few}", xlabel="x", ylabel="integrand")

for method in ("plain", "sobol"):
    estimate = integrate(method=method, evaluations=2**22)
    errors.loglog(estimate.history["evaluations"], estimate.history["stderr"], marker=".", label=method)
    print(f"{method}: {estimate}, against {EXACT}")
errors.set(title="Evenly spread points converge faster", xlabel="points", ylabel="standard error")
errors.legend()
figure.savefig("area_under_a_curve.png", dpi=120)
