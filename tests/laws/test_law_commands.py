"""`ergode evolve`, `stationary` and `passage`."""

import json

import pytest
from click.testing import CliRunner

import ergode as eg
from ergode.cli import app
from ergode.files import load, model_text


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = eg.Process({"x": 0.0}, {"k": 1}, drift={"x": "-k*x"}, noise={"x": 1})
    (tmp_path / "ou.toml").write_text(model_text(model))
    return lambda line, *more: CliRunner().invoke(app, [*line.split(), *more], catch_exceptions=False).stdout


def test_evolve_saves_a_law_and_a_figure(run, tmp_path):
    assert "0.70" in run("evolve ou.toml --to 9 --grid x=-5:5:200 --out law.json --plot law.png")
    assert load("law.json").shape == (11, 200)
    assert (tmp_path / "law.png").stat().st_size > 10_000


def test_stationary_with_another_parameter(run):
    fields = json.loads(run("stationary ou.toml --set k=2 --json"))
    assert fields["variables"]["x"]["sd"] == pytest.approx(0.5, rel=1e-3)


def test_passage(run, tmp_path):
    fields = json.loads(run("passage ou.toml --set k=0 --json --plot exit.png --until", "abs(x) >= 2"))
    assert fields["mean"] == pytest.approx(4, rel=1e-4)
    assert fields["exit"] == ["lower", "upper"]
    assert (tmp_path / "exit.png").stat().st_size > 10_000
