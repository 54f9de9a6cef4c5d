"""Rank pages by their links: python rank_pages.py [EDGES.csv], with the columns source and target."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

import ergode as eg

SITE = {
    "home": ["docs", "blog", "download"],
    "docs": ["home", "tutorial", "reference"],
    "tutorial": ["reference", "download"],
    "reference": ["docs"],
    "blog": ["home", "release notes"],
    "release notes": ["download", "reference"],
    "old post": ["blog", "tutorial"],
}

if len(sys.argv) > 1:
    links = pd.read_csv(sys.argv[1])
else:
    links = [(page, target) for page, targets in SITE.items() for target in targets]

scores = eg.pagerank(links)
top = scores.nlargest(15)
print(top.round(5).to_string())
print(f"The errors of all {len(scores):,} scores add up to under {scores.attrs['error']:.0e}.")

with plt.rc_context({"text.parse_math": False}):
    figure, axes = plt.subplots(layout="constrained")
    axes.barh(top.index.astype(str)[::-1], top[::-1])
    axes.set(xlabel="share of the surfer's time", title="PageRank")
    figure.savefig("rank_pages.png")
