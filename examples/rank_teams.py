"""Rank teams from results: python rank_teams.py [MATCHES.csv], with home, away, home_goals and away_goals.

A fickle fan looks up one of their team's matches at random and follows its winner, tossing a coin after a
draw. The share of time spent with each team rates it, and a win over a strong team counts for more.
"""

import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ergode as eg


def invented_season():
    strength = dict(
        zip([f"Team {letter}" for letter in "ABCDEFGHIJ"], np.linspace(2.2, 0.8, 10), strict=True)
    )
    matches = pd.DataFrame(itertools.permutations(strength, 2), columns=["home", "away"])
    rng = np.random.default_rng(1)
    return matches.assign(**{f"{side}_goals": rng.poisson(matches[side].map(strength)) for side in matches})


matches = pd.read_csv(sys.argv[1]) if len(sys.argv) > 1 else invented_season()
home_share = (1 + np.sign(matches["home_goals"] - matches["away_goals"])) / 2
shares = {"home": home_share, "away": 1 - home_share}
links = pd.concat(
    pd.DataFrame({"source": matches[followed], "target": matches[side], "weight": shares[side]})
    for followed, side in itertools.product(shares, repeat=2)
)
points = pd.concat(share.map({1: 3, 0.5: 1, 0: 0}).set_axis(matches[side]) for side, share in shares.items())
table = pd.DataFrame({"rating": eg.pagerank(links, damping=0.95), "points": points.groupby(level=0).sum()})
table = table.sort_values("rating", ascending=False)
print(table.round(4).to_string())

with plt.rc_context({"text.parse_math": False}):
    figure, axes = plt.subplots(layout="constrained")
    bars = axes.barh(table.index.astype(str)[::-1], table["rating"][::-1])
    axes.bar_label(bars, [f" {points} points" for points in table["points"][::-1]])
    axes.margins(x=0.2)
    axes.set(xlabel="share of the fan's time", title="Teams ranked by a Markov chain")
    figure.savefig("rank_teams.png")
