"""Seven classical laws with their moments, the Poisson process, and Rayleigh's law as a length."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

DRAWS, RATE, TIME, SCALE = 100_000, 3, 2, 1.5

laws = [
    eg.Normal(1, 2),
    eg.Poisson(4),
    eg.Bernoulli(0.3),
    eg.Geometric(0.3),
    eg.Exponential(2),
    eg.Gamma(3, 2),
    eg.Rayleigh(SCALE),
]
cases = {repr(law): (law.sample(DRAWS, rng=seed), law) for seed, law in enumerate(laws)}

arrivals = eg.models.poisson(RATE).simulate(TIME, DRAWS, rng=7)["n"].values[:, 0]
cases[f"Poisson process, rate {RATE}, time {TIME}"] = arrivals, eg.Poisson(RATE * TIME)
lengths = np.hypot(*eg.Normal(0, SCALE).sample((2, DRAWS), rng=8))
cases[f"Length of two Normal(0, {SCALE})"] = lengths, eg.Rayleigh(SCALE)

figure, panels = plt.subplots(3, 3, figsize=(11, 8), layout="constrained")
print(f"{'':32}    mean (exact)  variance (exact)")
for panel, (name, (draws, law)) in zip(panels.flat, cases.items(), strict=True):
    print(f"{name:32} {draws.mean():7.3f} ({law.mean():.3f})   {draws.var():7.3f} ({law.var():.3f})")
    eg.plot(draws, ax=panel, exact=law).set_title(name)
print(f"(2 - pi/2) s^2 = {(2 - np.pi / 2) * SCALE**2:.3f}")
figure.savefig("classical_laws.png", dpi=110)
