import numpy as np
import pytest


@pytest.fixture
def near():
    """Whether a sample's mean is within 4.5 standard errors of a value."""

    def within_error(sample, expected):
        sample = np.asarray(sample, float).ravel()
        return abs(sample.mean() - expected) < 4.5 * sample.std() / np.sqrt(len(sample))

    return within_error
