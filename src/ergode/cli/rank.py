"""`ergode rank`."""

from pathlib import Path
from typing import Any

import click

import ergode
from ergode.cli import common, printing

_ENDS = [
    ("source", "target"),
    ("from", "to"),
    ("src", "dst"),
    ("fromnodeid", "tonodeid"),
    ("loser", "winner"),
    ("home", "away"),
]


@click.command()
@click.argument("file", type=Path)
@common.column("--source", help="The column where links start.")
@common.column("--target", help="The column where they end.")
@common.column("--weight", help="The column of their weights.")
@click.option("--scores", nargs=2, metavar="NAME NAME", help="For matches: the two sides' scores.")
@common.flag("--matrix", help="FILE is a matrix: row links to column.")
@common.flag("--undirected", help="Every link runs both ways.")
@click.option("--nodes", type=Path, help="A table of all nodes: id, and perhaps name.")
@click.option("--damping", default=0.85, help="The chance of following a link.")
@common.many("--near", "--personalization", metavar="NODE", help="Jump only to these nodes.")
@common.positive("--top", default=20, help="How many nodes the table shows.")
@common.output
@common.style
def rank(
    file: Path,
    matrix: bool,
    undirected: bool,
    nodes: Path | None,
    damping: float,
    near: common.Many,
    top: int,
    output: common.Output,
    style: common.TableOptions,
    **columns: Any,
) -> None:
    """Rank a graph's nodes, or a league's teams, by PageRank.

    FILE is a table of links, or of matches, in which losers link to winners.
    """
    import pandas as pd

    output.check(file, nodes)
    if matrix:
        edges, account = _matrix_edges(file, style), "links from rows to columns"
    else:
        edges, account = _edges(file, style, **columns)
    if undirected:
        back = edges[edges["source"] != edges["target"]].rename(
            columns={"source": "target", "target": "source"}
        )
        edges, account = pd.concat([edges, back]), f"{account}, both ways"
    known = edges["source"].cat.categories
    names = (
        None
        if nodes is None
        else _nodes(common.TableOptions(encoding=style.encoding).open(nodes, ["id"]), known)
    )
    known = known if names is None else names.index
    jumps = dict.fromkeys(common.states_named(near, known), 1.0) if near else None
    ranks = ergode.pagerank(edges, damping, nodes=None if names is None else known, personalization=jumps)
    ranks = ranks.sort_values(ascending=False, kind="stable")
    table = ranks.to_frame()
    if names is not None and names.size:
        table.insert(0, "name", names["name"])
        table.attrs = ranks.attrs
    fields = {"nodes": ranks.index.to_numpy(), "scores": ranks.to_numpy(), **ranks.attrs}
    fields |= {"names": table["name"].to_numpy()} if "name" in table else {}
    title = f"The top {min(top, len(table)):,} of {len(table):,} nodes, by {account}"
    output.deliver(table, fields, lambda: printing.print_frame(title, table[:top], most=top), drawn=ranks)


def _ends(sheet: Any, source: str | None, target: str | None) -> tuple[str, str]:
    if source and target:
        return source, target
    if source or target:
        raise ValueError("Give --source and --target together.")
    for pair in _ENDS:
        if all(end in sheet for end in pair):
            return pair
    if len(sheet.names) not in (2, 3):
        raise ValueError(
            f"Say with --source and --target which columns of {sheet.source} hold the ends of the links: "
            f"{', '.join(sheet.names[:12])}. If it is a matrix, give --matrix."
        )
    return sheet.names[0], sheet.names[1]


def _edges(
    file: Path,
    style: common.TableOptions,
    source: str | None,
    target: str | None,
    weight: str | None,
    scores: tuple[str, str] | None,
) -> tuple[Any, str]:
    """The links, and how they were read."""
    import pandas as pd

    sheet = style.open(file, [source, target, weight] if source else [end for pair in _ENDS for end in pair])
    ends = _ends(sheet, source, target)
    edges = pd.DataFrame(dict(zip(("source", "target"), sheet.labels(*ends), strict=True)), sheet.rows)
    if (
        not source
        and len(sheet.names) == 3
        and set(sheet.names[1:]) == set(sheet.texts(ends[0])[:3].to_pylist())
    ):
        raise ValueError(f"{sheet.source} looks like a matrix. Give --matrix, or --source and --target.")
    if weight is None and ("weight" in sheet or (len(sheet.names) == 3 and not sheet.has_header)):
        weight = "weight" if "weight" in sheet else sheet.names[2]
    edges["weight"] = sheet.numbers(weight, gaps=False) if weight else 1.0
    if scores is None and not source and ends == ("home", "away"):
        found = [
            (f"home_{unit}", f"away_{unit}")
            for unit in ("goals", "score", "points")
            if f"home_{unit}" in sheet
        ]
        if not found:
            raise ValueError(f"{sheet.source} lists matches. Name the two columns of scores with --scores.")
        scores = found[0]
    if scores is not None:
        return _from_losers(edges, *map(sheet.numbers, scores)), "links from losers to winners"
    if weight is None and len(sheet.names) == 3 and not source:
        _refuse_possible_weights(sheet, ends)
    return edges, f"links from {ends[0]} to {ends[1]}" + (f", weighted by {weight}" if weight else "")


def _refuse_possible_weights(sheet: Any, ends: tuple[str, str]) -> None:
    from ergode.files.tables_layout import is_value

    (other,) = (name for place, name in enumerate(sheet.names) if place not in map(sheet.place, ends))
    if is_value(sheet.texts(other)[0].as_py()):
        raise ValueError(
            f"The column {other!r} may hold weights. Give --weight {other} or, to leave it out, "
            "--source and --target."
        )


def _from_losers(matches: Any, first: Any, second: Any) -> Any:
    """A draw is half a link each way, and a match without a score is none."""
    import pandas as pd

    back = matches.rename(columns={"source": "target", "target": "source"})
    lost, won, drawn = first < second, first > second, (first == second) / 2
    weights = matches["weight"]
    return pd.concat(
        [matches.assign(weight=weights * (lost + drawn)), back.assign(weight=weights * (won + drawn))]
    )


def _matrix_edges(file: Path, style: common.TableOptions) -> Any:
    import numpy as np
    import pandas as pd

    from ergode.files.tables_matrix import matrix_of, split_matrix

    table = matrix_of(style.open(file, split=split_matrix))
    if len(table) != len(table.columns):
        raise ValueError(
            f"{file.name} has {len(table)} rows and {len(table.columns)} columns. It must be square."
        )
    # Loops of no weight keep the nodes that have no links.
    places = np.nonzero((table.to_numpy() != 0) | np.eye(len(table), dtype=bool))
    source, target = (pd.Categorical.from_codes(each, table.columns) for each in places)
    return pd.DataFrame({"source": source, "target": target, "weight": table.to_numpy()[places]})


def _nodes(sheet: Any, linked: Any) -> Any:
    """Indexed by node, with a column of names if the file has one."""
    import numpy as np
    import pandas as pd

    key = next((name for name in ("id", "node") if name in sheet), sheet.names[0])
    labels = pd.Index(np.asarray(*sheet.labels(key)))
    # One file's labels can all be whole numbers while the other's are not.
    if labels.dtype != linked.dtype:
        by_text = {str(label): label for label in linked}
        labels = pd.Index([by_text.get(str(label), label) for label in labels])
    titled = [name for name in ("name", "label") if name in sheet and sheet.place(name) != sheet.place(key)]
    return pd.DataFrame({"name": sheet.texts(titled[0]).to_pylist()} if titled else {}, labels)
