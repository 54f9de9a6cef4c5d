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

hundred = 100 * magic.evolve(range(7))
print("100 magic coins, all heads, then flipped:", hundred.to_pandas().round(3), sep="\n")

step = magic.long_run({"heads": 1, "tails": -1})
print(f"\nA walker who steps right on heads drifts {float(step['mean']):.5f} a step (3/11).")
sides = magic.simulate(range(50), paths=10_000, rng=1)["state"].values
positions = np.cumsum(np.where(sides == 0, 1, -1), axis=1)
for name, paths in {"position": positions, "position and last flip": 2 * positions + sides}.items():
    print(f"Is its {name} Markov? p = {float(eg.MarkovChain.order_test(paths)['p_value']):.2g}")

figure, panels = plt.subplot_mosaic("AB;AC", figsize=(10, 5), width_ratios=[3, 2], layout="constrained")
means, diagram, counts = (panels[letter] for letter in "ABC")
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

eg.plot(hundred, ax=counts)
counts.set(xlabel="flips", ylabel="coins, of 100", yticks=[0, 36, 64, 100])
eg.plot(magic, ax=diagram).set_title("The magic coin")
figure.savefig("magic_coins.png", dpi=120)
