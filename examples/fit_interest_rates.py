"""Fit the Cox-Ingersoll-Ross model to monthly interest rates, and forecast from it.

Give a CSV file whose last column holds the rates, in % a year. Without one, the rates are simulated.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ergode as eg

if len(sys.argv) > 1:
    rates = pd.read_csv(sys.argv[1]).iloc[:, -1].to_numpy()
else:
    rates = eg.models.cir(0.2, 5.0, 0.8).simulate(np.arange(600) / 12, rng=1)["x"].values[0]
data = pd.DataFrame({"x": rates}, index=np.arange(len(rates)) / 12)

fit = eg.models.cir().fit(data, free=["kappa", "theta", "sigma"])
print(fit)
print(f"AIC of Vasicek's model, whose noise is constant: {eg.models.ornstein_uhlenbeck().fit(data).aic:.7g}")

from_today = eg.models.cir(**fit.model.params, start=data["x"].dropna().iloc[-1])
ahead = from_today.simulate(np.arange(61) / 12, paths=10_000, rng=1)
print("Rates 1, 2 and 5 years on:")
print(ahead["x"].sel(time=[1, 2, 5]).quantile([0.05, 0.5, 0.95], "path").to_pandas().round(2))

figure, (past, future) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
past.plot(data, linewidth=1)
past.set(xlabel="year", ylabel="% a year", title="The data")
eg.plot(ahead, ax=future).set(xlabel="years on", ylabel="", title="The fitted model")
figure.savefig("fit_interest_rates.png", dpi=120)
