"""With jumps only, the chance of no jump within dt is 1 - dt * (total rate), to first order."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

queue = eg.Process(state={"n": 3}, jumps=[eg.Jump(4, {"n": 1}), eg.Jump("n", {"n": -1})])
total_rate, waits = 4 + 3, np.linspace(0, 0.3, 31)
no_jump = queue.first_passage("n != 3", waits)["survival"]
print(f"chance of a jump / dt, at dt = 0.01: {float(1 - no_jump[1]) / 0.01:.3f}; total rate: {total_rate}")
first_jumps = queue.simulate(0.3, paths=20_000, rng=1, until="n != 3")["stop_time"].fillna(np.inf)

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(waits, no_jump, label="master equation")
axes.plot(waits[::2], [(first_jumps > wait).mean() for wait in waits[::2]], "o", label="paths")
axes.plot(waits, 1 - total_rate * waits, "k:", label="1 - dt * total rate")
axes.set(xlabel="dt", ylabel="chance of no jump", ylim=(0, 1.02))
axes.legend()
figure.savefig("jumps_only.png", dpi=120)
