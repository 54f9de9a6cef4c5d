"""A state-space model's hidden paths may run on a GPU."""

import xarray as xr

import ergode as eg


def test_counts_with_a_reset_are_those_of_the_processor(gpu):
    arrivals = eg.Process({"n": 0}, jumps=[eg.Jump(3.0, {"n": 1})])
    model = eg.StateSpace(arrivals, {"y": "Binomial(n, 0.5)"}, reset="n")
    xr.testing.assert_equal(model.simulate([1, 2, 4], 50, 1, device="cuda"), model.simulate([1, 2, 4], 50, 1))
