"""Files and the command line.

Reading: a million rows of a count, a date, a label and a float, by `read_table`, which finds the encoding,
separator, header and types itself, beside `pandas.read_csv`, which is told them. Saving: 100,000 paths at 21
times, beside xarray's and pandas' own writers. Ergode also flushes the file to the disk before it replaces
the old one.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import ergode as eg
from benchmarks.harness import Row, agree, best_time

ROWS = 1_000_000


def job_start():
    command = [sys.executable, "-m", "ergode", "--help"]
    ours, _ = best_time(lambda: subprocess.run(command, capture_output=True, check=True))
    yield Row("`ergode --help`", ours, limit=0.5)


def compare_reading(job, path, **told):
    ours, table = best_time(lambda: eg.read_table(path), budget=1.0)
    theirs, expected = best_time(lambda: pd.read_csv(path, parse_dates=["date"], **told), budget=1.0)
    check = agree("sum", table["x"].sum(), expected["x"].sum(), 1e-6)
    return Row(job, ours, "pandas", theirs, check=check)


def job_reading():
    rng = np.random.default_rng(0)
    days = np.datetime64("2000-01-01") + np.arange(ROWS) // 100
    columns = (
        range(ROWS),
        days.astype(str).tolist(),
        rng.choice(["dry", "wet"], ROWS).tolist(),
        rng.normal(size=ROWS).tolist(),
    )
    text = "n,date,state,x\n" + "".join(map("{},{},{},{:.6f}\n".format, *columns))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        path.write_text(text)
        yield compare_reading("Read a CSV file, 1e6 rows", path)
        path.write_text(text.replace(",", ";").replace(".", ","))
        yield compare_reading("The same with decimal commas", path, sep=";", decimal=",")


def compare_saving(job, result, path, rival_name, rival, share=1):
    ours, _ = best_time(lambda: eg.save(result, path), budget=0.5)
    check = agree("sum", float(eg.load(path)["x"].sum()), float(result["x"].sum()), 0)
    part = result.isel(path=slice(result.sizes["path"] // share))
    theirs, _ = best_time(lambda: rival(part, path), budget=0.5)
    return Row(
        job, ours, rival_name + f", on 1/{share} and scaled" * (share > 1), theirs * share, check=check
    )


def job_saving():
    values = np.random.default_rng(0).normal(size=(100_000, 21))
    result = xr.Dataset({"x": (("path", "time"), values)}, {"time": np.linspace(0, 1, 21)})
    rivals = {
        "nc": ("xarray", lambda part, path: part.to_netcdf(path, engine="h5netcdf")),
        "csv": ("pandas", lambda part, path: part.to_dataframe().to_csv(path), 10),
        "json": ("xarray and json", lambda part, path: path.write_text(json.dumps(part.to_dict())), 10),
    }
    with tempfile.TemporaryDirectory() as folder:
        for ending, rival in rivals.items():
            yield compare_saving(f"Save 1e5 paths as .{ending}", result, Path(folder, f"r.{ending}"), *rival)
