import inspect
import tomllib

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import ergode as eg
from ergode.files.model_file import model_from_text

DECAY = '[state]\nx = 2.0\n\n[params]\nk = 0.5\n\n[drift]\nx = "-k*x"\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "model.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return eg.read_model(tmp_path / "model.toml")

    return read


def again(model):
    return model_from_text(eg.model_text(model))


@pytest.mark.parametrize(
    "content",
    [
        DECAY,
        "format = 1\ntitle = 'é'\n" + DECAY,
        DECAY.replace("\n", "\r\n").encode("utf-8-sig"),
        DECAY.replace("[drift]", "[Drift]  # dx/dt"),
    ],
)
def test_a_file_gives_its_model(read, content):
    assert read(content).simulate(2, dt=1e-3)["x"].item() == pytest.approx(2 / np.e, rel=1e-3)


def test_reactions_are_those_of_the_library(read):
    text = '[state]\nA = 20\nB = 0\n[reactions]\n"2 A <-> B" = [0.1, 1]\n"B -> 0" = { rate = "B/(1 + B)" }\n'
    same = eg.reactions({"2 A <-> B": (0.1, 1), "B -> 0": eg.Rate("B/(1 + B)")}, {"A": 20, "B": 0})
    assert eg.model_text(read(text)) == eg.model_text(same)


def test_a_process_with_every_part_survives_its_text():
    model = eg.Process(
        state={"x": eg.Truncated(eg.Normal(0.5, "s"), 0, 1), "θ": 0.1, "v": 0.2, "n": 0},
        params={"s": 0.3, "w": [[1, 2], [3, 4.5]], "u": eg.Table([0, 1], [1, 2], kind="step")},
        drift={"x": "u*w[1, 0]*y", "v": "0.2 - v"},
        noise={"x": "s", "θ": {"own": 1.0}, "v": "0.1*sqrt(v)"},
        jumps=[
            eg.Jump(
                2, {"n": 1, "θ": "j"}, {"j": eg.Mixture([0.5, 0.5], [eg.Normal(), eg.Uniform()])}, 'a "b"'
            )
        ],
        events=[eg.Event({"s": 0.1}, at=[0.5, 0.7]), eg.Event({"n": 0}, when="n >= 2", at_start=False)],
        let={"y": "0.5 - x"},
        correlation=pd.DataFrame([[1, -0.5], [-0.5, 1]], ["x", "v"], ["x", "v"]),
        domain={"x": eg.Reflecting(0, None), "θ": eg.Periodic(0, "2*pi"), "v": eg.NonNegative()},
    )
    xr.testing.assert_identical(*(each.simulate([0.6, 1], 8, 1, dt=0.1) for each in (model, again(model))))


def test_a_state_space_survives_its_text():
    hidden = eg.DiscreteProcess({"n": 0}, {"n": "n + Poisson(m)"}, {"m": 2})
    space = eg.StateSpace(hidden, {"y": "Normal(n*size, sd)"}, {"sd": 0.5}, ["n"], ["size"])
    data = {"y": [0.1, 3.0, 1.0], "size": [1, 2, 1]}
    assert again(space).log_likelihood(data, 100, 1) == space.log_likelihood(data, 100, 1)
    hmm = eg.models.gaussian_hmm([[0.9, 0.1], [0.2, 0.8]], [0, 3], states=["low", "high"])
    assert again(hmm).log_likelihood(data) == hmm.log_likelihood(data)


@pytest.mark.parametrize("name", eg.models.CATALOGUE)
def test_the_catalogue_can_be_written_and_read(name):
    build = eg.models.CATALOGUE[name]
    needed = [each for each in inspect.signature(build).parameters.values() if each.default is each.empty]
    model = build(*([[1.0]] if each.name != "mu" else [0.0] for each in needed))
    assert eg.model_text(again(model)) == eg.model_text(model)


@given(st.lists(st.text(max_size=5) | st.integers(-9, 9), min_size=2, max_size=2, unique=True), st.booleans())
def test_chains_keep_their_labels_and_matrices(states, is_sparse):
    matrix = np.array([[1 / 3, 2 / 3], [0.0, 1.0]])
    chain = eg.MarkovChain(sparse.csr_array(matrix) if is_sparse else matrix, states, start=states[1])
    for model in (chain, eg.ContinuousChain([[0, 2], [1e-30, 0]], states, start=[0.25, 0.75])):
        assert type(again(model)) is type(model)
        pd.testing.assert_frame_equal(again(model).to_frame(), model.to_frame(), check_exact=True)
        xr.testing.assert_identical(again(model).start, model.start)


def test_a_chain_may_be_written_by_state(read):
    chain = read("[chain]\nabsorbing = 'b'\nnormalize = true\n[chain.matrix]\na = { a = 3, b = 1 }\n")
    np.testing.assert_array_equal(chain.matrix, [[0.75, 0.25], [0, 1]])


def test_a_function_is_described_and_never_read_back():
    model = eg.Process({"x": 1.0}, drift={"x": lambda x: -3 * x})
    assert "-3 * x" in tomllib.loads(eg.model_text(model))["drift"]["x"]
    with pytest.raises(eg.ModelError, match="Python function"):
        again(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "lacks 'state'"),
        (DECAY.replace("drift", "drfit"), "unknown key 'drfit'. Did you mean 'drift'"),
        (DECAY.replace('"-k*x"', "-k*x"), "line 8.*in quotes"),
        (DECAY.replace("-k*x", "__import__('os').getcwd()"), "drift of 'x'"),
        ("format = 2\n" + DECAY, "format = 2.*Upgrade"),
        (DECAY.encode("utf-16"), "UTF-8"),
        (DECAY + "[step]\nx = 'x'\n", "discrete time"),
        (DECAY + "[[jumps]]\nrate = 1\n", "Jump 0 lacks 'change'"),
        (DECAY + "[domain]\nx = 'positive'\n", "domain of 'x'"),
        (DECAY + "[correlation]\nx = 0.5\n", "with a dot"),
        (DECAY + "[chain]\nmatrix = [[1]]\n", "cannot have"),
        ("[chain]\nstates = [1]\n", "either matrix"),
        ("[chain]\nrates = [[0]]\nnormalize = true\n", "unknown key 'normalize'"),
        ("[chain]\nmatrix = { rows = [5], columns = [0], values = [1] }\n", "sparse matrix needs"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(read, content, cause):
    with pytest.raises(eg.ModelError, match=f"model.toml.*{cause}"):
        read(content)


def test_a_quoted_switch_means_what_it_says(read):
    event = '[[events]]\nwhen = "x > 1"\nset = {{ x = 0 }}\nat_start = "{}"\n'
    assert read(DECAY + event.format("true")).simulate(1)["x"].item() == 0
    assert read(DECAY + event.format("False")).simulate(1)["x"].item() > 1
    with pytest.raises(eg.ModelError, match="at_start must be true or false"):
        read(DECAY + event.format("never"))


def test_a_chain_with_two_starts_takes_the_law_and_warns(read):
    with pytest.warns(UserWarning, match="starts from start_law"):
        chain = read("[chain]\nmatrix = [[0, 1], [1, 0]]\nstart = 0\nstart_law = [0.25, 0.75]")
    assert chain.start.values.tolist() == [0.25, 0.75]
