"""What models and results show in Jupyter."""

import re

import nbclient
import nbformat
import numpy as np
import pytest
from scipy import sparse

import ergode as eg

CELLS = {
    "model": "import ergode as eg\nwell = eg.models.double_well()\nwell",
    "chain": "coin = eg.MarkovChain([[0.6, 0.4], [0.7, 0.3]], ['heads', 'tails'])\ncoin",
    "fit": "eg.MarkovChain.fit('a b a a b b a')",
    "estimate": "coin.expect({'heads': 1, 'tails': 0}, 2)",
    "figure": "eg.plot(coin)",
}


def test_a_notebook_shows_equations_tables_and_one_figure(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3", timeout=300)
    outputs = {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}
    assert not [each for cell in outputs.values() for each in cell if each.output_type == "error"]
    assert r"\left(x - x^{3}\right)" in outputs["model"][-1].data["text/latex"]
    assert "<td>0.7</td>" in outputs["chain"][-1].data["text/html"]
    assert "<th>stderr</th>" in outputs["fit"][-1].data["text/html"]
    assert "0.64" in outputs["estimate"][-1].data["text/html"]
    assert sum("image/png" in each.get("data", {}) for each in outputs["figure"]) == 1


def drift_as_latex(formula):
    model = eg.Process({"x": 1.0, "y": 2.0}, {"a": 1, "m": [1, 2]}, drift={"x": formula}, let={"n": "x + y"})
    shown = re.search(r"dx &= (.*?)(\\,| \\cdot )dt", model._repr_latex_())[1]
    return shown.replace(r"\left", "").replace(r"\right", "").replace(r"\,", " ")


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: x - x**3, "(x - x^{3})"),
        ("a - (x - y)", "(a - (x - y))"),
        ("-(x - y)*a", "(-(x - y) a)"),
        ("(-x + y)*a", "(-x + y) a"),
        ("(-x)^2", "(-x)^{2}"),
        ("(x^a)^y", "(x^{a})^{y}"),
        ("x/2", r"\frac{x}{2}"),
        ("x*3", r"x \cdot 3"),
        ("a/n", r"\frac{a}{n}"),
        ("m[x > 1]", r"{m}_{[x \gt 1]}"),
        ("max(x, y)", r"\text{max}(x, y)"),
        ("min(x, y)", r"\text{min}(x, y)"),
    ],
)
def test_formulas_keep_their_meaning(formula, expected):
    assert drift_as_latex(formula) == expected


def test_a_stratonovich_model_shows_the_drift_that_was_given():
    model = eg.Process({"x": 1.0}, noise={"x": "x"}, calculus="stratonovich")
    assert r"dx &= x\,\circ dW_{x}" in model._repr_latex_()


def test_a_state_space_shows_its_observations_and_its_matrix():
    shown = eg.models.gaussian_hmm([[0.9, 0.1], [0.2, 0.8]], mu=[0, 2], sd=[1, 1])._repr_latex_()
    assert r"0.9 & 0.1 \\ 0.2 & 0.8" in shown
    assert r"y &\sim \text{Normal}" in shown


def test_labels_stay_text():
    label = r"}$\href{x}<script>%"
    shown = eg.Process({"n": 0}, jumps=[eg.Jump(1, {"n": 1}, name=label)])._repr_latex_()
    assert r"\}\$\backslash \text{href}\{\text{x}\}{\lt}\text{script}{\gt}\%" in shown
    fit = eg.MarkovChain.fit([label, "b", label, label, "b", "b"])
    for page in (fit._repr_html_(), fit.model._repr_html_()):
        assert "<script>" not in page
        assert "&lt;script&gt;" in page


def test_large_models_are_cut_short():
    def doubling(x):
        for _ in range(60):
            x = np.sin(x) + np.cos(x)
        return x

    assert len(eg.Process({"x": 0.0}, drift={"x": doubling})._repr_latex_()) < 4000
    names = [f"x{number}" for number in range(200)]
    assert r"\vdots" in eg.Process(dict.fromkeys(names, 0.0), noise=dict.fromkeys(names, 1))._repr_latex_()
    assert "the first 20" in eg.MarkovChain(sparse.eye_array(100_000, format="csr"))._repr_html_()
