"""Tables of data, their clocks, and the search for a maximum."""

import numpy as np
import pandas as pd
import pytest

import ergode as eg
from ergode.api.data import read_data
from ergode.fitting.free import Free
from ergode.fitting.likelihood import maximize


def table(index):
    return pd.DataFrame({"y": np.arange(len(index), dtype=float)}, index=index)


@pytest.mark.parametrize(
    ("data", "options", "times"),
    [
        ({"y": [1, None, 3]}, {}, [0, 1, 2]),
        ({"y": [1, 2], "time": [0.5, 2]}, {}, [0.5, 2]),
        (table([1871, 1873]), {"origin": 1870}, [1, 3]),
        (table([1871, 1873]), {"origin": 0}, [1871, 1873]),
        (table(pd.to_datetime(["2020-02-28", "2020-03-01"])), {"time_unit": "day"}, [0, 2]),
        (table(["2020-01-08", "2020-01-22"]), {"time_unit": "weeks", "origin": "2020-01-01"}, [1, 3]),
        (table(pd.to_timedelta([3, 12], "h")), {"time_unit": "6h"}, [0.5, 2]),
        (table(pd.date_range("2021-03-27", periods=3, tz="Europe/London")), {"time_unit": "h"}, [0, 24, 47]),
    ],
)
def test_continuous_clock(data, options, times):
    np.testing.assert_allclose(read_data(data, ["y"], False, **options).times, times)


def test_in_discrete_time_the_index_only_labels():
    assert read_data(table([1871, 1900]), ["y"], True).times.tolist() == [0, 1]
    with pytest.warns(eg.AccuracyWarning, match=r"row 1 \(at 3\) comes before"):
        assert read_data(table([5, 3]), ["y"], True).columns["y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "index",
    [
        pd.to_datetime(["2024-01-02", "2024-01-01"]),
        pd.PeriodIndex(["2024-01", "2024-01"], freq="M"),
        pd.Index([1872, 1871], name="year"),
        [0.5, 0.5],
    ],
)
def test_in_discrete_time_times_out_of_order_are_refused(index):
    with pytest.raises(ValueError, match="Times must increase, but row 1"):
        read_data(table(index), ["y"], True)


def test_a_time_column_is_the_clock_after_rows_were_dropped():
    data = pd.DataFrame({"time": [0.1, 0.2, 0.7], "y": [1, np.nan, 2]}).dropna()
    assert read_data(data, ["y"], False).times.tolist() == [0.1, 0.7]


@pytest.mark.parametrize(
    ("index", "label"), [(range(1000, 2000), 2000), (1950 + np.arange(1000) / 12, 1950 + 1000 / 12)]
)
def test_a_forecast_continues_a_long_series_of_years(index, label):
    model, data = eg.models.local_level(), pd.DataFrame({"y": np.zeros(1000)}, index)
    assert model.forecast(data, label)["y_sd"].item() == model.forecast(data, 1000)["y_sd"].item()


def test_a_forecast_says_when_rows_counted_from_one_mislead():
    with pytest.warns(eg.AccuracyWarning, match="2 steps after the last row"):
        eg.models.local_level().forecast(table([1, 2, 3]), 4)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"yy": [1]}, {}, "no column 'y'. Did you mean 'yy'"),
        (table([1, 3, 2.5]), {}, r"row 2 \(at 2.5\) comes before row 1"),
        (table([1, 3, 3]), {}, "row 2 .* repeats"),
        (table([1871, 1872]), {}, "origin=1871"),
        (table([1, 2]), {"origin": 1.5}, "after row 0"),
        (table([1, np.nan]), {}, "Row 1 has no time"),
        (table(pd.date_range("2020", periods=2)), {}, "needs time_unit"),
        (table(pd.date_range("2020", periods=2)), {"time_unit": 1}, "must be a duration"),
        ({"y": [1, "n/a"]}, {}, "'n/a' in row 1"),
        ({"y": [1, np.inf]}, {}, "infinite in row 1"),
        ({"y": []}, {}, "no rows"),
    ],
)
def test_bad_data_are_located(data, options, message):
    with pytest.raises(ValueError, match=message):
        read_data(data, ["y"], False, **options)


SAMPLE = np.random.default_rng(0).normal(1e4, 300, 200)


def normal_log_likelihood(vector):
    return -(len(SAMPLE) * np.log(vector[1]) + ((SAMPLE - vector[0]) ** 2).sum() / vector[1]) / 2


@pytest.mark.parametrize("bounds", [None, {"v": (0, None)}, {"v": (0, 1e9), "m": (None, 1e5)}])
def test_maximum_and_standard_errors_from_a_poor_start(bounds):
    found = maximize(normal_log_likelihood, Free({"m": 0.0, "v": 1.0}, ["m", "v"], bounds)).table()
    np.testing.assert_allclose(found["estimate"], [SAMPLE.mean(), SAMPLE.var()], rtol=1e-5)
    np.testing.assert_allclose(found["stderr"], [SAMPLE.std() / 200**0.5, SAMPLE.var() / 10], rtol=1e-3)


def test_a_doubtful_maximum_names_its_parameter():
    with pytest.warns(eg.AccuracyWarning, match="'v' ended at 1000, at the edge"):
        maximize(normal_log_likelihood, Free({"m": 0.0, "v": 1.0}, ["m", "v"], {"v": (0, 1000)})).announced()
    with pytest.warns(eg.AccuracyWarning, match="do not determine 'a', 'b'"):
        free = Free({"a": 0.0, "v": 1.0, "b": 1.0}, ["a", "v", "b"])
        found = maximize(
            lambda vector: normal_log_likelihood([vector[0] + vector[2], vector[1]]), free
        ).announced()
    assert found.table()["stderr"].isna().tolist() == [True, False, True]
    with pytest.warns(eg.AccuracyWarning, match="'k'"):
        maximize(lambda vector: np.log(vector[0]), Free({"k": 3.0}, "k")).announced()
