import numpy as np
import pytest
from scipy import stats


def _goodness(counts, law):
    """The p-value of a chi-square test, on about 20 classes of equal chance."""
    counts = np.ravel(counts)
    edges = np.unique(law.ppf(np.linspace(0.002, 0.998, 21)))
    edges = edges[law.sf(edges) > 5 / len(counts)]
    seen = np.bincount(np.searchsorted(edges, counts), minlength=len(edges) + 1)
    return stats.chisquare(seen, np.diff([0, *law.cdf(edges), 1]) * len(counts)).pvalue


def _gap(first, second):
    """The largest difference in mean or variance between two ensembles, in standard errors."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    squares = [(each - each.mean(0)) ** 2 for each in (first, second)]
    return max(
        np.max(np.abs(a.mean(0) - b.mean(0)) / np.sqrt(a.var(0) / len(a) + b.var(0) / len(b) + 1e-300))
        for a, b in ((first, second), squares)
    )


@pytest.fixture(scope="session")
def follows():
    """Whether counts pass for draws from a SciPy law."""
    return lambda counts, law: _goodness(counts, law) > 1e-5


@pytest.fixture(scope="session")
def alike():
    """Whether two independent ensembles, with paths first, agree in mean and variance."""
    return lambda first, second: _gap(first, second) < 4.5
