"""The area of a circle by hit or miss: the share of points inside, times the area of the square."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

RADIUS = 2

square = {"x": ("-r", "r"), "y": ("-r", "r")}
circle = {"where": "x^2 + y^2 < r^2", "params": {"r": RADIUS}, "method": "plain", "rng": 1}
few = eg.integrate(1, square, evaluations=3000, keep="points", **circle)
many = eg.integrate(1, square, evaluations=10_000_000, **circle)
print(f"3,000 points: {few}\nten million: {many}\npi r^2: {np.pi * RADIUS**2:.4f}")

figure, (picture, progress) = plt.subplots(1, 2, figsize=(10, 4.8), layout="constrained")
for accepted, points in few.points.groupby("accepted"):
    picture.scatter(points["x"], points["y"], s=4, label="accepted" if accepted else "rejected")
picture.set(title=f"Area {few}", aspect="equal", xlabel="x", ylabel="y")
picture.legend(loc="upper right", framealpha=1, markerscale=3)

history = many.history
progress.errorbar(history["evaluations"], history["value"], 2 * history["stderr"], fmt="o", markersize=3)
progress.axhline(np.pi * RADIUS**2, color="black", linewidth=0.8)
progress.set(title="Estimate, with two standard errors", xscale="log", xlabel="points", ylabel="area")
figure.savefig("circle_area.png", dpi=120)
