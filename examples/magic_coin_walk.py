"""A walker driven by the magic coin drifts by 3/11 a step. Its position alone is not Markov."""

import matplotlib.pyplot as plt

import ergode as eg

STEPS = 200

walker = eg.models.persistent_walk([[0.6, 0.4], [0.7, 0.3]], moves=[1, -1])
x = walker.simulate(range(STEPS + 1), paths=20_000, rng=1)["x"]
print(f"drift: {x[:, -1].mean().item() / STEPS:.4f} a step (exact: {3 / 11:.4f})")

# Among walkers at one and the same position, the next step still depends on the last.
up = x.diff("time").values[x[:, 10] == 2] > 0
for last, name in ((True, "heads"), (False, "tails")):
    print(
        f"at x = 2 after {name}, the next step is up with probability {up[up[:, 9] == last, 10].mean():.2f}"
    )

law = walker.evolve(STEPS, variables="x").isel(time=0)
law = law[law > 1e-5]

figure, (walks, ends) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
walks.plot(x["time"], x[:30].T, color="C0", linewidth=0.6, alpha=0.6)
walks.plot([0, STEPS], [0, STEPS * 3 / 11], "k", label="3/11 a step")
walks.set(xlabel="step", ylabel="position", title="30 walkers")
ends.bar(law["x"], [(x.values[:, -1] == place).mean() for place in law["x"].values], 1.6, label="paths")
ends.plot(law["x"], law, "k.", label="equation")
ends.set(xlabel="position", ylabel="probability", title=f"After {STEPS} steps")
walks.legend()
ends.legend()
figure.savefig("magic_coin_walk.png", dpi=120)
