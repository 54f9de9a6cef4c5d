"""Chapman-Kolmogorov: evolving for s and then for t is the same as evolving for s + t."""

import matplotlib.pyplot as plt

import ergode as eg

well = eg.Process(
    state={"x": -1.0},
    drift={"x": "x - x^3"},
    noise={"x": 0.7},
    jumps=[eg.Jump(rate=0.5, change={"x": eg.Normal(0, 0.3)})],
)
s, t, grid = 0.5, 3.0, {"x": (-3.5, 3.5, 350)}
halfway = well.evolve(s, grid)[0]
in_two_steps = well.evolve(t, grid, start=halfway)[0]
at_once = well.evolve(s + t, grid)[0]
print(f"L1 distance between the two: {float(abs(in_two_steps - at_once).integrate('x')):.1e}")

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(halfway["x"], halfway, color="grey", label="after s")
axes.plot(at_once["x"], at_once, linewidth=4, alpha=0.5, label="after s + t")
axes.plot(in_two_steps["x"], in_two_steps, "k--", label="after s, and then t")
axes.set(xlabel="x", ylabel="density", xlim=(-2.5, 2.5))
axes.legend()
figure.savefig("chapman_kolmogorov.png", dpi=120)
