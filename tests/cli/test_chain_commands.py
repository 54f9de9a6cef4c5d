import json

import numpy as np
import pandas as pd
import pytest

import ergode as eg

RUIN = "from,0,1,2,3\n0,1,0,0,0\n1,0.5,0,0.5,0\n2,0,0.5,0,0.5\n3,0,0,0,1\n"


def test_fit_chain_reproduces_the_published_rain_matrix(ergode, shared_data):
    fields = ergode(f"fit-chain {shared_data}/sequences/alofi_rain.csv --column RAIN --json").json
    assert fields["states"] == ["0", "1-5", "6+"]
    np.testing.assert_allclose(fields["matrix"][0], [0.6605839, 0.2299270, 0.1094891], atol=1e-7)
    np.testing.assert_allclose(fields["stationary"], [0.5008871, 0.2693656, 0.2297473], atol=1e-7)


def test_states_keep_their_names(ergode):
    text = "day;sky\n1;NA\n2;01\n3;1\n4;[red]\n5;\x1b[2J\n6;NA\n"
    assert set(ergode("fit-chain a.csv --column sky --json", a_csv=text).json["states"]) == {
        "NA",
        "01",
        "1",
        "[red]",
        "\x1b[2J",
    }
    shown = ergode("fit-chain a.csv --column sky").out
    assert "[red]" in shown
    assert "\x1b" not in shown


def test_na_is_a_gap_among_numbers_and_a_state_among_names(ergode):
    run = ergode("fit-chain a.csv --json", a_csv="state\n2\n10\nNA\n2\n10\n2\n")
    assert (run.json["states"], run.json["counts"]) == ([2, 10], [[0, 2], [1, 0]])
    assert "gap" in run.err and not ergode("fit-chain a.csv --missing NA").err
    run = ergode("fit-chain a.csv --json", a_csv="state\n01\n10\nNA\n01\n10\n01\n")
    assert run.json["states"] == ["01", "10", "NA"]


def test_sequences_are_sorted_by_date_and_kept_apart(ergode):
    text = "id,date,state\n01,02/01/2020,b\n1,01/01/2020,b\n01,01/01/2020,a\n1,02/01/2020,b\n"
    line = "fit-chain a.csv --subject id --time date --json"
    assert "--dayfirst or --no-dayfirst" in ergode(line, 1, a_csv=text).err
    assert ergode(f"{line} --dayfirst").json["counts"] == [[0, 1], [0, 1]]


def test_a_fitted_chain_goes_on_to_other_commands(ergode):
    ergode("fit-chain a.csv --out chain.toml", a_csv="sky\n" + "wet\ndry\ndry\n" * 9 + "wet\n")
    np.testing.assert_allclose(ergode("chain chain.toml --json").json["stationary"], [2 / 3, 1 / 3])
    for extra in ("", "--summary"):
        shares = ergode(f"simulate chain.toml --to 50 --paths 4000 --seed 1 --json {extra}").json["shares"]
        assert abs(shares[0] - 2 / 3) < 4.5 * (2 / 9 / 4000) ** 0.5
    assert "100.00% of the paths stopped" in ergode("simulate chain.toml --to 5 --until dry").out


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (RUIN, ""),
        (RUIN.replace("from", ""), ""),
        ("Ruin\n\n" + RUIN.replace(",", ";").replace(".", ","), ""),
        (
            RUIN.replace("0.5", "50%").replace("0,1,0,0,0", "0,100%,,,").replace("3,0,0,0,1", "3,-,-,-,100%"),
            "",
        ),
        ("1 0 0 0\n0.5 0 0.5 0\n0 0.5 0 0.5\n0 0 0 1\n", ""),
        ("0,1,2,3\n1,0,0,0\n0.5,0,0.5,0\n0,0.5,0,0.5\n0,0,0,1\n", ""),
        ("3,2,1,0,from\n0,0,0,1,0\n0,0.5,0,0.5,1\n0.5,0,0.5,0,2\n1,0,0,0,3\n", ""),
        ("1,0.5,0,0\n0,0,0.5,0\n0,0.5,0,0\n0,0,0.5,1\n", "--transpose"),
        (
            "from,0,1,2,3,Total\n0,4,0,0,0,4\n1,7,0,7,0,14\n2,0,3,0,3,6\n3,0,0,0,2,2\nTotal,11,3,7,5,26\n",
            "--normalize",
        ),
    ],
)
def test_chain_solves_the_gamblers_ruin(ergode, text, options):
    fields = ergode(f"chain m.txt --json {options}", m_txt=text).json
    assert (fields["states"], fields["classes"]) == ([0, 1, 2, 3], [[0], [1, 2], [3]])
    assert fields["stationary"] is None
    np.testing.assert_allclose(np.array(fields["absorption"]["probability"])[:, 1], [0, 1 / 3, 2 / 3, 1])
    np.testing.assert_allclose(fields["absorption"]["mean_time"], [0, 2, 2, 0])


def test_chain_tells_labels_apart_and_knows_a_generator(ergode):
    text = "from,AA,Aa,NA\nAA,-2,2,0\nAa,1,-1,0\nNA,1,0,-1\n"
    fields = ergode("chain m.csv --json", m_csv=text).json
    assert fields["states"] == ["AA", "Aa", "NA"]
    np.testing.assert_allclose(fields["stationary"], [1 / 3, 2 / 3, 0])
    assert "mean time" in ergode("chain m.csv").out
    assert ergode("chain m.csv --json", m_csv="a,0.5,0.5\nb,1,0\n").json["states"] == ["a", "b"]


def test_entries_that_look_like_labels_stay_entries(ergode):
    fields = ergode("chain m.csv --json", m_csv="0,1\n0,1\n1,0\n").json
    assert (fields["matrix"], fields["period"]) == ([[0, 1], [1, 0]], 2)


def test_chain_reads_published_tables(ergode, shared_data):
    run = ergode(f"chain {shared_data}/matrices/jlt_1997.csv --json")
    matrix = pd.read_csv(shared_data / "matrices/jlt_1997.csv", index_col=0).to_numpy()
    moves = (matrix / matrix.sum(axis=1, keepdims=True))[:-1, :-1]
    np.testing.assert_allclose(
        run.json["absorption"]["mean_time"][:-1], np.linalg.inv(np.eye(7) - moves).sum(axis=1)
    )
    assert "rescaled" in run.err
    several = f"chain {shared_data}/matrices/sp_1981_2016_multi_year.csv"
    assert "--where" in ergode(several, 1).err
    assert "--absorbing" in ergode(f"{several} --where years=1", 1).err
    chosen = ergode(f"{several} --where years=1 --absorbing D,NR --json").json
    assert (
        chosen
        == ergode(
            f"chain {shared_data}/matrices/sp_1981_2016_one_year.csv --absorbing D --absorbing NR --json"
        ).json
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("from,a,b\na,0.5,0.4\nb,0.5,0.5\n", "'a' of the matrix sums to 0.9, not 1. --normalize"),
        ("from,a,b\na,0.9,0.5\nb,0.1,0.5\n", "--transpose"),
        ("from,a,b\na,0.5,0.5\nb,0.5,#REF!\n", "row 3 has '#REF!'"),
        ("from,a,b\na,0.5,0.5\nb,1,NaN\n", "NaN"),
        ("from,a,b\na,0.5,0.5\nc,0.5,0.5\n", "'c', which has no column"),
    ],
)
def test_chain_names_what_is_wrong_with_a_matrix(ergode, text, cause):
    assert cause in ergode("chain m.csv", 1, m_csv=text).err


def test_rank_reproduces_the_thesaurus_and_the_league(ergode, shared_data):
    graphs = shared_data / "graphs"
    fields = ergode(f"rank {graphs}/thesaurus_edges.csv --nodes {graphs}/thesaurus_nodes.csv --json").json
    assert (fields["nodes"][:3], fields["names"][0], len(fields["nodes"])) == (
        [171, 331, 330],
        "paternity",
        1022,
    )
    assert fields["scores"][0] == pytest.approx(0.00678427, abs=1e-8)
    league = ergode(f"rank {graphs}/premier_league_2018_19.csv --json").json
    assert league["nodes"][:3] == ["Manchester City", "Liverpool FC", "Chelsea FC"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Weight;To;From\n3;about;home\n1;NA;home\n1;home;about\n2;home;NA\n", ""),
        ("# links\nhome about 3\nhome NA 1\nabout home 1\nNA home 2\n", ""),
        ("a,b,n\nhome,about,3\nhome,NA,1\nabout,home,1\nNA,home,2\n", "--weight n"),
        ("page,home,about,NA\nhome,0,3,1\nabout,1,0,0\nNA,2,0,0\n", "--matrix"),
        ("home,about,3\nhome,NA,1\n", "--undirected --no-header"),
    ],
)
def test_rank_reads_each_form_of_graph(ergode, text, options):
    fields = ergode(f"rank g.txt --json --damping 0.5 {options}", g_txt=text).json
    assert fields["nodes"] == ["home", "about", "NA"]
    np.testing.assert_allclose(fields["scores"], [4 / 9, 1 / 6 + 1 / 6, 1 / 6 + 1 / 18])


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("a,b,n\nx,y,3\ny,x,1\n", "--weight n"),
        ("when,a,b,c\n1,x,y,2\n", "--source and --target"),
        ("page,x,y\nx,0,1\ny,1,0\n", "--matrix"),
        ("home,away\nx,y\n", "--scores"),
    ],
)
def test_rank_does_not_guess_its_columns(ergode, text, remedy):
    assert remedy in ergode("rank g.csv", 1, g_csv=text).err


def test_rank_saves_every_node_as_text(ergode, tmp_path):
    ergode("rank g.csv --top 1 --near b --out r.csv", g_csv="from,to\n=1+1,b\nb,=1+1\nc,b\n")
    assert pd.read_csv(tmp_path / "r.csv")["node"].tolist() == ["b", "'=1+1", "c"]
    assert eg.load(tmp_path / "r.csv")["pagerank"].to_dict() == pytest.approx(
        {"b": 1 / 1.85, "=1+1": 0.85 / 1.85, "c": 0}
    )
    assert json.loads((tmp_path / "r.csv.json").read_text())["attrs"]["command"].startswith(
        "ergode rank g.csv"
    )
