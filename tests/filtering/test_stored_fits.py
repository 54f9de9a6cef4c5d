"""A hidden chain's fit works out its table on demand, so its pickle names the classes that do that."""

import pickle

import numpy as np
import pandas as pd
import pytest

import ergode as eg

EARLIER_NAMES = {
    b"chain_layout\nChainProblem": b"hidden_chain\nChainProblem",
    b"chain_layout\nLayout": b"hidden_chain\n_Layout",
    b"chain_layout\nCoordinates": b"hidden_chain\n_Coordinates",
    b"chain_peak\nPeak": b"hidden_chain\n_Peak",
    b"chain_peak\nassessed_table": b"hidden_chain\n_assessed_table",
}


@pytest.mark.parametrize("method", [None, "em"])
def test_a_fit_pickled_under_the_names_of_an_earlier_release_opens(method):
    random = np.random.default_rng(1)
    data = pd.Series(3 * random.integers(2, size=30).repeat(10) + random.normal(size=300), name="y")
    fit = eg.models.gaussian_hmm([[0.9, 0.1], [0.2, 0.8]], mu=[0, 2], sd=[1, 1]).fit(data, method=method)
    stored = pickle.dumps(fit, protocol=2)
    for name, earlier in EARLIER_NAMES.items():
        stored = stored.replace(name, earlier)
    assert b"hidden_chain\n_Layout" in stored and b"fitting.chain_" not in stored
    pd.testing.assert_frame_equal(pickle.loads(stored).params, fit.params)
