"""A fair coin beside a magic one, which shows heads with 0.6 after heads and 0.7 after tails.

The flips of the magic coin are not independent, yet their mean settles all the same, at 7/11.
"""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

SIDES = ["heads", "tails"]
coins = {
    "fair": eg.MarkovChain([[0.5, 0.5], [0.5, 0.5]], SIDES),
    "magic": eg.MarkovChain([[0.6, 0.4], [0.7, 0.3]], SIDES),
}
magic = coins["magic"]

print("100 magic coins, all heads, then flipped:")
print((100 * magic.evolve([0, 1, 2, 3, 100])).to_pandas().round(3))

step = magic.long_run({"heads": 1, "tails": -1})
print(f"\nA walker who steps right on heads drifts {float(step['mean']):.5f} a step (3/11).")
sides = magic.simulate(range(50), paths=10_000, rng=1)["state"].values
positions = np.cumsum(np.where(sides == 0, 1, -1), axis=1)
for name, paths in {"position": positions, "position and last flip": 2 * positions + sides}.items():
    print(f"Is its {name} Markov? p = {float(eg.MarkovChain.order_test(paths)['p_value']):.2g}")

figure, (means, diagram) = plt.subplots(1, 2, figsize=(10, 4), width_ratios=[3, 2], layout="constrained")
flips = np.arange(1, 100_001)
for seed, (name, coin) in enumerate(coins.items()):
    heads = coin.simulate(flips, rng=seed, labels=True)["state"].values[0] == "heads"
    limit = coin.long_run({"heads": 1})
    mean, reach = float(limit["mean"]), 1.96 * np.sqrt(float(limit["variance"]) / flips)
    means.plot(flips, heads.cumsum() / flips, label=f"{name}, limit {mean:.4f}")
    means.fill_between(flips, mean - reach, mean + reach, alpha=0.2)
means.set(xscale="log", xlim=(10, len(flips)), ylim=(0.2, 0.9), xlabel="flips", ylabel="share of heads")
means.set_title("Running means, with 95% bands")
means.legend()


def arrow(tail, head, bend, label_at, probability):
    diagram.annotate("", head, tail, arrowprops={"arrowstyle": "->", "connectionstyle": f"arc3,rad={bend}"})
    diagram.text(*label_at, probability, ha="center", va="center")


for row, x in enumerate([-1, 1]):
    diagram.text(
        x, 0, SIDES[row], ha="center", va="center", bbox={"boxstyle": "circle", "facecolor": "white"}
    )
    arrow((1.33 * x, 0.18), (1.33 * x, -0.18), -2.5 * x, (2.05 * x, 0), magic.matrix[row, row])
    arrow((0.7 * x, -0.25 * x), (-0.7 * x, -0.25 * x), -0.4, (0, -0.72 * x), magic.matrix[row, 1 - row])
diagram.set(xlim=(-2.3, 2.3), ylim=(-1.5, 1.5), aspect="equal", title="The magic coin")
diagram.axis("off")
figure.savefig("magic_coins.png")
