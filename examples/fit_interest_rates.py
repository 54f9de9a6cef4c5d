"""Fit the Cox-Ingersoll-Ross model to monthly interest rates, and forecast from it.

Give a CSV file whose last column holds the rates, in % a year. Without one, the rates are simulated.
"""

import sys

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

ahead = eg.models.cir(**fit.model.params, start=data["x"].dropna().iloc[-1]).simulate(
    [1, 2, 5], 10_000, rng=1
)
print(
    "Rates 1, 2 and 5 years on:",
    ahead["x"].quantile([0.05, 0.5, 0.95], "path").to_pandas().round(2),
    sep="\n",
)
