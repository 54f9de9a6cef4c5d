"""A lattice random walk beside a self-avoiding one: mean squared distance n, against about n^1.5."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

STEPS, PATHS = 2000, 200

free = eg.models.lattice_walk(2).simulate(range(STEPS + 1), PATHS, rng=1)
free = np.stack([free["x"], free["y"]], axis=-1)
avoiding = eg.self_avoiding_walk(STEPS, paths=PATHS, rng=1)["position"].values

figure, (shapes, spread) = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
for name, walks in {"random": free, "self-avoiding": avoiding}.items():
    shapes.plot(*(walks[0] - walks[0, 0]).T, linewidth=0.7, label=name)
    result = eg.statistics.mean_squared_displacement(walks, from_start=True).isel(lag=slice(1, None))
    slope = np.polyfit(np.log(result["lag"]), np.log(result["msd"]), 1)[0]
    spread.loglog(result["lag"], result["msd"], label=f"{name}: slope {slope:.2f}")
    print(f"{name} walk: mean squared distance grows as n^{slope:.2f}")

ends = eg.self_avoiding_walk(4, paths=100_000, rng=1)["position"].values[:, -1]
print(f"after 4 steps it is {(ends**2).sum(axis=1).mean():.2f} (uniform: 7.04; grown step by step: 6.74)")

shapes.set(title=f"Walks of {STEPS:,} steps", aspect="equal", xlabel="x", ylabel="y")
spread.set(title=f"Average of {PATHS} walks", xlabel="steps", ylabel="mean squared distance")
shapes.legend()
spread.legend()
figure.savefig("self_avoiding_walk.png", dpi=120)
