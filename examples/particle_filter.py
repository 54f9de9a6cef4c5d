"""A particle filter (predict, weight, resample) beside the Kalman filter, on a linear Gaussian model."""

import matplotlib.pyplot as plt

import ergode as eg

walk = eg.DiscreteProcess(state={"x": eg.Normal(0, 1)}, step={"x": "Normal(0.95*x, 0.5)"})
model = eg.StateSpace(walk, observe={"y": "Normal(x, 1)"})
data = model.simulate(range(80), rng=1).isel(path=0)
exact = model.filter(data, quantiles=[0.05, 0.95])
found = model.filter(data, particles=2000, rng=1, quantiles=[0.05, 0.95])
print(f"log-likelihood {found['log_likelihood']:.2f} by particles, {exact['log_likelihood']:.2f} by Kalman")

figure, (top, bottom) = plt.subplots(
    2, figsize=(9, 6), height_ratios=(3, 1), sharex=True, layout="constrained"
)
top.fill_between(found["time"], *found["x_quantile"].T, alpha=0.3, label="particles, 90%")
top.plot(found["time"], found["x_mean"], label="particles, mean")
top.plot(exact["time"], exact["x_mean"], "k--", linewidth=1, label="Kalman, mean and 90%")
top.plot(exact["time"], exact["x_quantile"], "k:", linewidth=1)
top.plot(data["time"], data["y"], ".", label="data")
top.set(ylabel="x")
top.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
bottom.plot(found["time"], found["ess"])
bottom.axhline(1000, color="k", linewidth=1)
bottom.set(
    xlabel="time", ylabel="effective size", ylim=(0, 2000), title="Under the line, particles are resampled"
)
figure.savefig("particle_filter.png", dpi=120)
