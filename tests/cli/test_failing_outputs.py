"""A full disk, Ctrl-C and a reader that leaves: a clear end, and nothing lost."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ergode as eg
from ergode import cli

WIENER = "[state]\nx = 0.0\n[noise]\nx = 1\n"
RUN = ["simulate", "m.toml", "--to", "1", "--seed", "1"]
FILES = ["r.nc", "r.csv", "r.json", "r.png", "r.pdf"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a model, and an older file of each kind."""
    (folder := tmp_path / "work").mkdir()
    (folder / "m.toml").write_text(WIENER)
    for name in [*FILES, "r.csv.json"]:
        (folder / name).write_text("old")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return folder


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def writing(name):
    return ["--plot" if name.endswith(("png", "pdf")) else "--out", name]


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_a_full_disk_leaves_the_old_files_and_still_prints_the_result(folder):
    before, lines = contents(folder), [[*RUN, "--paths", "50", *writing(name)] for name in FILES]
    script = f"""
import resource
import matplotlib.pyplot  # It may write its list of fonts.
from ergode import cli
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
print([cli.run(line) for line in {lines}])
import ergode, pandas
try:  # So many labels that HDF5 reads some back while it writes.
    ergode.save(pandas.Series(0, [f"{{n:090}}" for n in range(60_000)]), "r.nc")
except OSError as error:
    print(error.filename, end="")"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, check=True)
    assert done.stderr.splitlines() == [f"error: Cannot write {name}: File too large." for name in FILES]
    assert done.stdout.count("seed 1") == len(FILES) and done.stdout.endswith(f"{[1] * len(FILES)}\nr.nc")
    assert contents(folder) == before and os.listdir(folder.parent) == ["work"]


@pytest.mark.parametrize("name", ["r.nc", "r.csv"])
def test_a_result_that_its_disk_refuses_goes_to_the_temporary_folder(folder, monkeypatch, capsys, name):
    before, failures = contents(folder), [OSError(errno.ENOSPC, "full")]

    def fail_once(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    assert cli.run([*RUN, "--out", name]) == 1
    spare = re.fullmatch(
        f"error: Cannot write {name}: No space.* as (.+) instead.\n", capsys.readouterr().err
    )
    assert eg.load(spare[1])["x"].shape == (1000, 101) and contents(folder) == before


@pytest.mark.parametrize("name", FILES[:4])
def test_ctrl_c_during_a_write_leaves_the_old_file(folder, monkeypatch, capsys, name):
    def interrupt(_):
        raise KeyboardInterrupt

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", interrupt)
    assert cli.run([*RUN, *writing(name)]) == 130
    assert not capsys.readouterr().err.strip() and contents(folder) == before


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
def test_a_reader_that_leaves_costs_no_file_and_no_complaint(folder):
    reading, pipe = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "ergode", *RUN, "--out", "r.json"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=buffered)
    os.close(pipe)
    assert (done.returncode, done.stderr) == (141, b"")
    assert eg.load("r.json").attrs["seed"] == 1


def test_a_read_only_folder_is_refused_before_the_work(ergode, monkeypatch):
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # Root may write anywhere.
    assert "read-only" in ergode("simulate m.toml --to 1 --paths 1e15 --out r.nc", 1, m_toml=WIENER).err


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_an_input_is_never_written_over_under_another_name(ergode):
    Path("link.csv").symlink_to("d.csv")
    assert "overwrite" in ergode("fit-chain d.csv --out link.csv", 1, d_csv="s\na\nb\na\n").err
    line = "sample -x^2 --start x=0 --data r.csv.json --out r.csv"
    assert "overwrite" in ergode(line, 1, r_csv_json="{}").err


def test_labels_stay_text_on_the_terminal_and_in_files(ergode):
    labels = ["=1+1", "\x1b[2Jred", "\u202eback", "$\\nonsense$", "<b>&"]
    text = pd.DataFrame({"sky": labels * 2}).to_csv(index=False)
    run = ergode("fit-chain d.csv --out r.csv --plot r.svg", d_csv=text)
    assert all(map(str.isprintable, (run.out + run.err).split("\n")))
    assert not re.search(r'(^|,)"?=', Path("r.csv").read_text("utf-8"), re.MULTILINE)
    assert "<b>" not in Path("r.svg").read_text("utf-8")
    assert set(eg.load("r.csv").model.states) == set(labels)
