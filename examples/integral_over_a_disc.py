"""y + 1 and y + 2 over the unit disc. The y cancels, which leaves pi and 2 pi."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

square, disc = {"x": (-1, 1), "y": (-1, 1)}, "x^2 + y^2 < 1"
both = eg.integrate("[y + 1, y + 2]", square, where=disc, rtol=1e-4, rng=1)
print(f"{both}, against {np.pi:.5f} and {2 * np.pi:.5f}")

points = eg.rejection_sample(bounds=square, where=disc, draws=3000, rng=1)
figure, panels = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
for shift, panel, value, error in zip((1, 2), panels, both.value, both.stderr, strict=True):
    dots = panel.scatter(points["x"], points["y"], c=points["y"] + shift, s=6, vmin=0, vmax=3)
    panel.set(
        title=f"y + {shift} integrates to {value:.4f} ± {error:.4f}", aspect="equal", xlabel="x", ylabel="y"
    )
figure.colorbar(dots, ax=panels, label="integrand")
figure.savefig("integral_over_a_disc.png", dpi=120)
