"""PageRank against the thesaurus figures and a dense solve; text against its counts."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import ergode as eg


def test_thesaurus(shared_data):
    edges, nodes = (pd.read_csv(shared_data / f"graphs/thesaurus_{name}.csv") for name in ("edges", "nodes"))
    top = eg.pagerank(edges, nodes=nodes["id"]).nlargest(3)
    assert list(top.index) == [171, 331, 330]
    assert_allclose(top, [0.00678427, 0.00587266, 0.00578730], atol=5e-9)


@pytest.mark.parametrize(("size", "damping"), [(30, 0.85), (600, 0.85), (600, 0.1), (600, 0.999999)])
def test_the_error_bound_holds_with_weights_dangling_nodes_and_personal_jumps(size, damping):
    rng = np.random.default_rng(size)
    links = sparse.random_array((size, size), density=1.5 / size, rng=rng, format="csr")
    jumps = rng.random(size) * (rng.random(size) < 0.2)
    jumps /= jumps.sum()
    totals = links.sum(axis=1)[:, None]
    follow = np.where(totals > 0, links.toarray() / np.where(totals > 0, totals, 1), jumps)
    exact = eg.MarkovChain(damping * follow + (1 - damping) * jumps).stationary().values
    for tolerance in (1e-3, 1e-10):
        scores = eg.pagerank(links, damping, personalization=7 * jumps, tolerance=tolerance)
        assert np.abs(scores - exact).sum() - 1e-14 <= scores.attrs["error"] <= tolerance


def test_every_form_of_one_graph():
    edges = [("a", "b", 1.0), ("a", "c", 1.0), ("a", "c", 2.0), ("c", "a", 5.0), ("c", "c", 1.0)]
    graph = nx.MultiDiGraph()
    graph.add_weighted_edges_from(edges)
    expected = pd.Series(nx.pagerank(graph, tol=1e-14, max_iter=1000))
    table = pd.DataFrame(edges, columns=["Source", "Target", "Weight"]).iloc[:, ::-1]
    for given in (edges, graph, table, nx.to_pandas_adjacency(graph)):
        assert_allclose(eg.pagerank(given)[expected.index], expected)
    grid = nx.grid_2d_graph(3, 4)
    grid.add_node("alone")
    assert eg.pagerank(grid).to_dict() == pytest.approx(nx.pagerank(grid, tol=1e-14, max_iter=1000))
    assert_allclose(eg.pagerank(edges[1:], weight=None, personalization="a", damping=0), [1, 0])


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ([("a", "b", -1)], {}, "from 'a' to 'b'"),
        ([("a", None)], {}, "Row 0"),
        ([("a", "b")], {"damping": 1}, "below 1"),
        ([("a", "b")], {"personalization": {"z": 1}}, "'z'"),
        (np.ones((2, 3)), {}, "square"),
        (sparse.csr_array([[0, np.nan], [1, 0]]), {}, "row 0, column 1"),
    ],
)
def test_bad_graphs_are_named(graph, options, message):
    with pytest.raises(ValueError, match=message):
        eg.pagerank(graph, **options)


def test_text_follows_its_counts_and_backs_off():
    model = eg.TextModel("a b a c", order=1)
    assert model.probabilities("a").to_dict() == {"b": 0.5, "c": 0.5}
    assert (
        model.probabilities("unseen").to_dict()
        == model.probabilities("c").to_dict()
        == {"a": 0.5, "b": 0.25, "c": 0.25}
    )
    words = model.generate(20_000, prompt="unseen", rng=1).split()
    after_a = [second for first, second in itertools.pairwise(words) if first == "a"]
    assert (len(words), words[0], set(after_a)) == (20_001, "unseen", {"b", "c"})
    assert abs(after_a.count("b") / len(after_a) - 0.5) < 4.5 * 0.5 / len(after_a) ** 0.5


def test_the_longest_known_ending_decides():
    model = eg.TextModel(["x a b", "y a c"], order=2)
    assert model.generate(1, "y a") == "y a c"
    assert model.probabilities("b a").to_dict() == {"b": 0.5, "c": 0.5}
    assert len(model.probabilities("a b")) == 5  # Nothing follows the end of one text.


def test_every_run_of_generated_characters_is_in_the_book(shared_data):
    book = (shared_data / "sequences/alice.txt").read_text(encoding="utf-8")
    model = eg.TextModel(book, order=5, unit="character")
    text = model.generate(500, "Alice", rng=1)
    assert text == model.generate(500, "Alice", rng=1) != model.generate(500, "Alice", rng=2)
    assert all(text[start : start + 6] in book for start in range(500))


def test_edge_tables_are_read_by_their_headings():
    edges = [("a", "b"), ("a", "c"), ("b", "c")]
    expected, table = eg.pagerank(edges), pd.DataFrame(edges, columns=["FromNode", "to_node"])
    numbered = table.assign(id=[5, 70, 900])[["id", "to_node", "FromNode"]]
    for graph in (numbered, table.assign(year=[1, 1990, 2020]), set(edges), iter(edges)):
        pd.testing.assert_series_equal(eg.pagerank(graph), expected)
    assert eg.pagerank(table.assign(clicks=[1, 1990, 2020]))["b"] < 0.9 * expected["b"]
    with pytest.raises(ValueError, match="Rename those"):
        eg.pagerank(numbered.set_axis(["id", "home", "away"], axis=1))
    with pytest.raises(ValueError, match="differ in length"):
        eg.pagerank([("a", "b"), ("b", "c", 2.0)])


@pytest.mark.parametrize("order", [1, 3, 7])
def test_text_matches_a_search_for_the_longest_continued_ending(order):
    rng = np.random.default_rng(order)
    texts = ["".join(rng.choice(list("abc"), size)) for size in rng.integers(0, 12, 9)]
    model = eg.TextModel(texts, order, "character")

    def followers(prompt):
        for size in range(min(order, len(prompt)), -1, -1):
            ending = prompt[len(prompt) - size :]
            found = [t[at] for t in texts for at in range(size, len(t)) if t[at - size : at] == ending]
            if found:
                break
        return {each: found.count(each) / len(found) for each in found}

    for size in rng.integers(0, 9, 100):
        prompt = "".join(rng.choice(list("abcabcz"), size))
        assert model.probabilities(prompt).to_dict() == pytest.approx(followers(prompt))
    text = model.generate(4000, rng=1)
    chances = np.array([followers(text[max(at - order, 0) : at]).get("a", 0) for at in range(4000)])
    assert all(text[at] in followers(text[max(at - order, 0) : at]) for at in range(4000))
    assert abs(text.count("a") - chances.sum()) < 4.5 * np.sqrt(chances @ (1 - chances))
    assert model.generate(1_100_000, rng=1)[:4000] == text  # So long a text is written by compiled code.
