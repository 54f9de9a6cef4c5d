"""One model answers four questions: its paths, its evolving law, its stationary law and a passage time."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

well = eg.Process(
    state={"x": -1.0},
    params={"sigma": 0.7},
    drift={"x": lambda x: x - x**3},
    noise={"x": "sigma"},
    jumps=[eg.Jump(rate=0.5, change={"x": eg.Normal(0, 0.3)})],
)
times = np.linspace(0, 10, 201)
passage = well.first_passage("x >= 1", np.linspace(0, 40, 201))
print(f"The mean time to reach the other well is {passage['mean']:.2f}.")

figure, panels = plt.subplots(2, 2, figsize=(10, 6.4), layout="constrained")
eg.plot(well.simulate(times, paths=20_000, rng=1), ax=panels[0, 0])
eg.plot(well.evolve(times), ax=panels[0, 1])
eg.plot(well.simulate(40, paths=20_000, rng=2), ax=panels[1, 0], exact=well.stationary())
eg.plot(passage, ax=panels[1, 1])

calls = ["simulate(times, paths=20_000)", "evolve(times)", "stationary()", 'first_passage("x >= 1", times)']
for panel, call in zip(panels.flat, calls, strict=True):
    panel.set_title(f"well.{call}", loc="left", family="monospace", size=11, weight="bold")
    panel.spines[["top", "right"]].set_visible(False)
panels[1, 0].set_ylim(0, 0.6)
panels[1, 0].legend(["paths at t = 40", "equation"], loc="upper center", ncols=2, frameon=False)
figure.savefig("four_questions.png", dpi=110)
