"""The drift A, the diffusion B and the jump kernel W, recovered from paths as their short-time limits."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

jump_size = eg.Normal(1, 0.2)
model = eg.Process(
    state={"x": 0.0},
    drift={"x": "-2*x"},
    noise={"x": "0.4*sqrt(1 + x^2)"},
    jumps=[eg.Jump(rate="0.5 + 0.3*x^2/(1 + x^2)", change={"x": jump_size})],
)
paths = model.simulate(np.arange(20_000) * 0.005, paths=50, rng=1, dt=0.005, method="weak2")
found = eg.statistics.coefficients(paths["x"], bins=10)

x = found["x"]
truth = {"drift": -2 * x, "diffusion": 0.16 * (1 + x**2), "jump_rate": 0.5 + 0.3 * x**2 / (1 + x**2)}
figure, panels = plt.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
for panel, (name, exact) in zip(panels.flat, truth.items(), strict=False):
    errors = abs(found[name] - exact) / found[f"{name}_stderr"]
    print(f"{name}: the worst of {x.size} bins is {errors.max():.1f} standard errors from the model's own")
    eg.plot(found, ax=panel, variables=name)
    panel.plot(x, exact, "--", color="C3", label="the model's own")
    panel.legend()
eg.plot(found["jump_size"].values, ax=panels[1, 1], exact=jump_size).set_xlabel("size of a jump")
figure.savefig("coefficients_from_paths.png", dpi=120)
