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
eg.plot(few, ax=picture).set_title(f"Area {few}")
eg.plot(many, ax=progress).axhline(np.pi * RADIUS**2, color="C3", linestyle="--", label="pi r^2")
progress.legend()
figure.savefig("circle_area.png", dpi=120)
