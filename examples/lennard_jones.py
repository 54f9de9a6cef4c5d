"""A low-energy molecule by simulated annealing: 13 Lennard-Jones atoms settle into an icosahedron."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

first, second = np.triu_indices(13, 1)


def energy(atoms):
    attraction = np.sum((atoms[first] - atoms[second]) ** 2, axis=1) ** -3
    return 4 * np.sum(attraction**2 - attraction)


# The box keeps the atoms from evaporating while they are hot.
start = {"atoms": np.random.default_rng(1).uniform(-1.5, 1.5, (13, 3))}
result = eg.anneal(energy, start, bounds={"atoms": (-2, 2)}, rng=1)
print(f"energy: {result['energy'].item():.6f} (lowest known: -44.326801)")

figure = plt.figure(figsize=(10, 4), layout="constrained")
left, right = figure.add_subplot(121), figure.add_subplot(122, projection="3d")
cooling = result.isel(stage=slice(100))
left.semilogx(cooling["temperature"], cooling["history"].T, linewidth=0.5)
left.axhline(-44.326801, color="k", linestyle=":")
left.set(xlabel="temperature", ylabel="energy of each chain", ylim=(-46, 5))
left.invert_xaxis()
atoms = result["atoms"].values
for pair in np.stack([atoms[first], atoms[second]], axis=1):
    if np.linalg.norm(pair[0] - pair[1]) < 1.3:
        right.plot(*pair.T, color="gray", linewidth=1)
right.scatter(*atoms.T, s=200)
right.set(aspect="equal", title=f"energy {result['energy'].item():.6f}")
figure.savefig("lennard_jones.png", dpi=120)
