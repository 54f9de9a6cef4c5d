import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import ergode as eg
from ergode import cli

WIENER = "[state]\nx = 0.0\n[params]\nsigma = 1\n[noise]\nx = 'sigma'\n"
NILE = """
state = { x = "Normal(1000, 1e6)" }
params = { level = 1000, noise = 10000 }
step = { x = "Normal(x, sqrt(level))" }
observe = { y = "Normal(x, sqrt(noise))" }
"""
CAV = """
[chain]
states = [1, 2, 3, 4]
rates = [[0, 0.25, 0, 0.25], [0.166, 0, 0.166, 0.166], [0, 0.25, 0, 0.25], [0, 0, 0, 0]]
"""


def test_help_imports_nothing_heavy():
    script = "import sys, ergode.cli as c; c.run(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"numpy", "pandas", "numba", "pyarrow", "matplotlib"} & set(done.stderr.split())
    assert all(name in done.stdout for name in cli.app.commands)


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("integrate x --over x=0:1 --json", {"pandas", "xarray", "numba", "multiprocessing"}),
        ("rank links.csv --json", {"xarray"}),
        ("text story.txt --json", {"pandas", "pyarrow", "psutil", "multiprocessing"}),
        ("text story.txt --encoding utf-8", {"chardet"}),
        ("simulate m.toml --to 1 --paths 5 --store paths.zarr --out paths.nc", {"dask"}),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, line, unwanted):
    (tmp_path / "story.txt").write_text("to be or not to be")
    (tmp_path / "links.csv").write_text("source,target\na,b\n")
    (tmp_path / "m.toml").write_text("state = { x = 0.0 }\nnoise = { x = 1 }")
    command = [sys.executable, "-X", "importtime", "-m", "ergode", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert "numpy" in (imported := {each.split()[-1] for each in done.stderr.splitlines()})
    assert not {name for name in imported if name.partition(".")[0] in unwanted and "." in name}


def test_a_command_keeps_its_kernels_and_repeats_its_answer(tmp_path, monkeypatch):
    monkeypatch.delenv("ERGODE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-m", "ergode", *"integrate exp(x) --over x=0:1 --seed 1".split()]

    def run():
        printed = subprocess.run(command, capture_output=True, check=True).stdout
        return printed, {path: path.stat().st_mtime_ns for path in (tmp_path / "ergode").iterdir()}

    assert (first := run())[1]
    assert run() == first


def test_a_pipe_of_accents_runs_in_an_ascii_locale():
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "ergode", "fit-chain", "-"]
    done = subprocess.run(command, input="state\né\né\n".encode(), capture_output=True, env=plain)
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"\xe9" in done.stdout


@pytest.mark.parametrize("name", cli.app.commands)
def test_every_command_has_help(ergode, name):
    assert f"Usage: ergode {name}" in ergode(f"{name} --help").out


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("simulat", 2, "No such command"),
        ("simulate m.toml", 2, "--to"),
        ("simulate m.toml --to soon", 2, "Invalid value for '--to'"),
        ("simulate none.toml --to 1", 1, "none.toml"),
        ("simulate . --to 1", 1, "."),
        ("simulate m.toml --to -1", 1, "after 0"),
        ("simulate m.toml --to 1 --paths 1.5", 1, "paths"),
        ("simulate m.toml --to 1 --set sigm=2", 1, "Did you mean 'sigma'"),
        ("simulate m.toml --to 1 --set sigma", 1, "NAME=NUMBER"),
        ("simulate m.toml --to 1 --out r.txt", 1, ".nc"),
        ("simulate m.toml --to 1 --plot none/r.png", 1, "no folder"),
        ("simulate m.toml --to 1 --seed -1", 1, "-1"),
        ("fit-chain d.csv --column sky", 1, "no column 'sky'"),
        ("fit-chain d.csv --column y --out d.csv", 1, "overwrite the input"),
        ("filter m.toml d.csv", 1, "[observe]"),
        ("fit m.toml d.csv --subject y", 1, "does not apply"),
        ("fit m.toml d.csv", 1, "--time"),
        ("models heson", 1, "Did you mean 'heston'"),
        ("models sir --out m.toml", 1, "exists"),
        ("sample x --start x=0 --bounds x=1", 1, "LOW:HIGH"),
        ("sample -x^2*y --start x=0 --data d.csv", 1, "row 3"),
        ("text none.txt", 1, "none.txt"),
        ("walk 5 --dim 4", 1, "dim"),
    ],
)
def test_an_error_is_one_line_with_its_cause(ergode, line, status, cause):
    assert cause in ergode(line, status, m_toml=WIENER, d_csv="n,y\n1,2\n2,\n").err


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("simulate counts.toml --to 1", "normalize = true"),
        ("chain counts.toml", "normalize = true"),
        ("chain counts.csv", "--normalize rescales"),
        ("simulate m.toml --to 1 --paths 1e13", "--summary, --store,"),
        ("stationary stuck.toml", "`ergode chain`"),
    ],
)
def test_a_remedy_is_one_that_the_command_line_has(ergode, line, remedy):
    chains = {
        "counts_toml": "[chain]\nmatrix = [[3, 1], [2, 2]]",
        "stuck_toml": "[chain]\nmatrix = [[1, 0], [0, 1]]",
    }
    assert remedy in ergode(line, 1, m_toml=WIENER, counts_csv="3,1\n2,2\n", **chains).err


def test_options_answer_to_the_keywords_of_the_library(ergode):
    usual = ergode("simulate m.toml --to 1 --seed 1 --set sigma=2 --summary --json", m_toml=WIENER).json
    assert ergode("simulate m.toml --to 1 --rng 1 --params sigma=2 --summary --json").json == usual
    assert ergode("sample -x^2 --start x=0 --draws 2e3 --seed 1 --json").json["draws"] == 2000


def test_the_law_of_a_model_with_observations_is_that_of_its_hidden_state(ergode):
    model = WIENER + "[observe]\ny = 'Normal(x, 1)'\n"
    fields = ergode("evolve m.toml --to 4 --set sigma=3 --json", m_toml=model).json
    assert fields["variables"]["x"]["sd"] == pytest.approx(6, rel=2e-3)


def test_simulate_fills_a_store(ergode):
    line = "simulate m.toml --to 1 --paths 300 --seed 1"
    assert ergode(f"{line} --store r.zarr", m_toml=WIENER).out == ergode(f"{line} --out r.nc").out
    xr.testing.assert_equal(eg.load("r.zarr"), eg.load("r.nc"))


@pytest.mark.parametrize("extra", ["", "--forecast 2"])
def test_a_filter_is_drawn_with_its_observations(ergode, monkeypatch, extra):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    ergode(f"filter m.toml d.csv --plot r.png {extra}", m_toml=NILE, d_csv="year,y\n2001,5\n2002,7\n2003,6\n")
    lines = [line.get_xydata().tolist() for ax in figures[0].axes for line in ax.lines]
    assert [[2001, 5], [2002, 7], [2003, 6]] in lines


def test_a_clock_that_cannot_be_read_is_not_dropped_in_silence(ergode):
    files = {"m_toml": NILE, "d_csv": "date,y\n01/02/2020,1\n01/03/2020,2\n"}
    assert "--dayfirst" in ergode("filter m.toml d.csv", **files).err
    assert not ergode("filter m.toml d.csv --dayfirst").err
    assert not ergode("filter m.toml d.csv", d_csv="day,y\nMon,1\nTue,2\n").err
    backwards = ergode("filter m.toml d.csv", 1, d_csv="date,y\n2020-01-03,1\n2020-01-02,2\n").err
    assert "Sort the rows" in backwards and "index" not in backwards


def test_an_interruption_exits_quietly(ergode, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ergode.cli.common.load_model", interrupt)
    assert not ergode("simulate m.toml --to 1", 130).err.strip()


@pytest.mark.parametrize("extra", ["", "--summary"])
def test_simulate_gives_the_spread_of_brownian_motion(ergode, extra):
    line = f"simulate m.toml --to 4 --paths 1e4 --set sigma=3 --seed 1 {extra}"
    x = ergode(f"{line} --json", m_toml=WIENER).json["variables"]["x"]
    assert abs(x["sd"] - 6) < 4.5 * 6 / 2e4**0.5
    assert f"{x['sd']:.5g}" in ergode(line).out


def test_a_saved_run_repeats_from_its_own_record(ergode, tmp_path):
    ergode("simulate m.toml --to 1 --paths 5 --until 'x > 0.5' --set sigma=2 --out r.nc", m_toml=WIENER)
    first = eg.load(tmp_path / "r.nc")
    assert "sigma = 2" in first.attrs["model"]
    line = shlex.join(shlex.split(first.attrs["command"])[1:])
    ergode(f"{line} --seed {first.attrs['seed']}", m_toml=first.attrs["model"])
    xr.testing.assert_equal(eg.load(tmp_path / "r.nc"), first)


def test_simulate_draws_its_figure(ergode, tmp_path):
    ergode("simulate m.toml --to 1 --paths 20 --plot fan.PNG", m_toml=WIENER)
    assert (tmp_path / "fan.PNG").read_bytes().startswith(b"\x89PNG")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["fan.PNG", "m.toml"]


def test_a_starter_file_runs(ergode):
    assert "heston" in ergode("models").out
    assert ergode("models --json").json.keys() == eg.models.CATALOGUE.keys()
    ergode("models lattice-walk --set dim=2 --out walk.toml")
    assert ergode("simulate walk.toml --to 7 --json").json["variables"].keys() >= {"x", "y"}
    assert "beta = 0.9" in ergode("models sir --set beta=0.9").out


def test_text_follows_its_source_and_its_seed(ergode):
    line = "text a.txt --order 1 --length 5 --prompt one"
    assert ergode(f"{line} --seed 1", a_txt="one two\r\nthree one").out == "one two three one two three\n"
    first = ergode("text a.txt --characters --order 1 --json").json
    assert ergode(f"text a.txt --characters --order 1 --json --seed {first['seed']}").json == first


def test_walks_are_counted_and_sampled(ergode):
    assert ergode("walk 5 --count --json").json["walks"] == [1, 4, 12, 36, 100, 284]
    fields = ergode("walk 5 --paths 2e3 --seed 1 --json").json
    assert abs(fields["mean_squared_distance"] - 2716 / 284) < 4.5 * fields["stderr"]
    assert "(seed 1)" in ergode("walk 5 --seed 1").out


def test_sample_finds_a_conjugate_posterior(ergode, tmp_path):
    line = "sample '-rate*sum(hours) + sum(n)*log(rate)' --start rate=1 --bounds rate=0:inf --seed 1 --json"
    table = ergode(f"{line} --data d.csv --out r.nc", d_csv="Site;Hours;N\na;1,5;2\nb;2,5;5\n").json
    rate = table["summary"]["rate"]
    assert abs(rate["mean"] - 8 / 4) < 4.5 * rate["mcse_mean"]
    assert eg.load(tmp_path / "r.nc")["posterior"]["rate"].mean() == pytest.approx(rate["mean"])
    assert ergode(f"{line} --data d.json", d_json='{"hours": [1.5, 2.5], "n": [2, 5]}').json == table
    assert "not converged" in ergode(f"{line} --data d.json --draws 8", 3).err


def test_fit_and_filter_reproduce_the_nile(ergode, shared_data, tmp_path):
    data = shared_data / "series/nile.csv"
    params = ergode(f"fit m.toml {data} --json --out fitted.toml", m_toml=NILE).json["params"]
    assert params["level"]["estimate"] == pytest.approx(1469.1, rel=1e-3)
    assert params["noise"]["estimate"] == pytest.approx(15099, rel=1e-3)
    fields = ergode(f"filter fitted.toml {data} --column y=VOLUME --json --out r.csv").json
    assert sum(fields["row_log_likelihood"][1:]) == pytest.approx(-632.5456, abs=1e-3)
    assert eg.read_table(tmp_path / "r.csv")["time"].tolist() == list(range(1871, 1971))
    smoothed = ergode(f"filter fitted.toml {data} --smooth --json").json
    assert smoothed["x_sd"][0] < fields["x_sd"][0]
    ahead = ergode(f"filter fitted.toml {data} --forecast 2 --json").json
    assert ahead["time"] == [1971, 1972]
    assert ahead["x_sd"][1] ** 2 == pytest.approx(fields["x_sd"][-1] ** 2 + 2 * params["level"]["estimate"])
    assert "1970" in ergode(f"filter fitted.toml {data}").out


def test_a_posterior_is_saved_with_its_fit(ergode, tmp_path):
    model = (
        "state = { x = 0.0 }\nparams = { mu = 0 }\nstep = { x = 'x' }\nobserve = { y = 'Normal(x + mu, 1)' }"
    )
    ergode(
        "fit m.toml d.csv --prior 'mu=Normal(0, 1)' --seed 1 --out r.nc", m_toml=model, d_csv="y\n1\n2\n3\n"
    )
    mu = eg.diagnostics.summary(eg.load(tmp_path / "r.nc").posterior).loc["mu"]
    assert abs(mu["mean"] - 6 / 4) < 4.5 * mu["mcse_mean"]


def test_filter_follows_dates_in_continuous_time(ergode):
    model = WIENER + "[observe]\ny = 'Normal(x, 1)'\n"
    text = "Date;y\n05.03.2021;0,5\n08.03.2021;\n09.03.2021;2\n"
    assert "--time-unit" in ergode("filter m.toml d.csv", 1, m_toml=model, d_csv=text).err
    assert "Leave out" in ergode("simulate m.toml --to 1 --summary", 1).err
    fields = ergode(
        "filter m.toml d.csv --time-unit day --origin 2021-03-04 --particles 40000 --seed 1 --json"
    ).json
    np.testing.assert_allclose(fields["x_sd"][:2], np.sqrt([0.5, 3.5]), rtol=0.03)


def test_fit_gives_the_volatility_of_a_watched_path(ergode):
    text = "year,level\n2000,0\n2001,3\n2005,-1\n2006,0\n"
    assert (
        "--origin 2000"
        in ergode("filter m.toml d.csv", 1, m_toml=WIENER + "[observe]\ny = 'Normal(x, 1)'", d_csv=text).err
    )
    fields = ergode("fit m.toml d.csv --origin 2000 --json", m_toml=WIENER).json
    assert fields["params"]["sigma"]["estimate"] == pytest.approx(np.sqrt((9 + 4 + 1) / 3), rel=1e-3)


@pytest.mark.parametrize(("part", "last", "months"), [("Quarter", 4, 3), ("month", 12, 1)])
def test_years_and_their_parts_make_one_clock(ergode, part, last, months):
    text = f"year,{part},y\n1999,{last},1\n2000,1,2\n2000,2,3\n"
    times = ergode("filter m.toml d.csv --json", m_toml=NILE, d_csv=text).json["time"]
    assert np.diff(np.array(times, "datetime64[M]")).astype(int).tolist() == [months, months]


def test_a_panel_of_dates_gives_rates_in_the_unit_asked_for(ergode):
    model = "[chain]\nstates = ['well', 'dead']\nrates = [[0, 1], [0, 0]]"
    text = "id,date,state\na,2020-01-01,well\na,2020-01-29,dead\nb,2020-03-01,well\nb,2020-03-08,well\n"
    line = "fit m.toml d.csv --subject id --exact dead --json"
    assert "--time-unit" in ergode(line, 1, m_toml=model, d_csv=text).err
    params = ergode(f"{line} --time-unit week").json["params"]
    assert params["well -> dead"]["estimate"] == pytest.approx(1 / 5, rel=1e-4)


def test_fit_reproduces_the_heart_transplant_likelihood(ergode, shared_data):
    fields = ergode(
        f"fit m.toml {shared_data}/sequences/cav.csv --subject ptnum --exact 4 --json", m_toml=CAV
    ).json
    assert -2 * fields["log_likelihood"] == pytest.approx(3968.798, abs=1e-3)
    assert "1 -> 2" in fields["params"]
