"""Fit a stochastic SIR epidemic to the first ten days of an outbreak in a school, and forecast the rest.

The infected spread it for a day on average, and are then counted in bed. The stay there has three stages,
A, B and C, since with one its length would vary far more than real ones do.

Usage: python influenza.py [CSV], where the file has a column in_bed and a row for each day.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ergode as eg

sir = eg.reactions(
    {"S + I -> 2 I": eg.Rate("beta*S*I/763"), "I -> A": 1, "A -> B": "k", "B -> C": "k", "C -> 0": "k"},
    state={"S": 762, "I": 1, "A": 0, "B": 0, "C": 0},
    params={"beta": 3.0, "k": 1.3},
    let={"bed": "A + B + C"},
)
model = eg.StateSpace(sir, observe={"in_bed": "NegativeBinomial(bed + 0.1, 50)"})
if sys.argv[1:]:
    counts = pd.read_csv(sys.argv[1])["in_bed"]
else:  # A third of outbreaks end with their first few cases, so take one that did not.
    counts = next(each for each in model.simulate(range(1, 15), 20, rng=2)["in_bed"] if each.max() > 100)
data = pd.Series(np.asarray(counts), index=np.arange(1, len(counts) + 1))

fit = model.with_params(beta=2.0, k=1.0).fit(data.iloc[:10], free=["beta", "k"], rng=1)
past = fit.model.smooth(data.iloc[:10], rng=1)
ahead = fit.model.forecast(data.iloc[:10], times=range(11, 19), rng=1)
print(fit, ahead[["in_bed_mean", "in_bed_low", "in_bed_high"]].to_dataframe().round(1), sep="\n")

plt.plot(data.iloc[:10], "ko", label="fitted to")
plt.plot(data.iloc[10:], "ko", markerfacecolor="white", label="held back")
plt.plot(past["time"], past["bed_mean"], "C0", label="smoothed")
plt.plot(ahead["time"], ahead["in_bed_mean"], "C1", label="forecast, with 95%")
plt.fill_between(ahead["time"], ahead["in_bed_low"], ahead["in_bed_high"], color="C1", alpha=0.3)
plt.gca().set(xlabel="day", ylabel="boys in bed", xticks=range(2, 19, 2))
plt.legend()
plt.savefig("influenza.png", dpi=120)
