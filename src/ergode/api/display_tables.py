"""Chains and fits as HTML tables, for notebooks."""

import html
from typing import Any

import pandas as pd

from ergode.chains.matrices import as_dense

_MOST_STATES, _MOST_ROWS = 20, 60


def of_chain(chain: Any) -> str:
    title, shown = repr(chain).splitlines()[0], chain.states[:_MOST_STATES]
    if len(shown) < len(chain.states):
        title += f"; the first {_MOST_STATES} are shown"
    corner = as_dense(chain.entries[:_MOST_STATES, :_MOST_STATES])
    return _table(title, pd.DataFrame(corner, shown.rename("from"), shown.rename("to")))


def of_fit(fit: Any) -> str:
    return _table(repr(fit).splitlines()[0], fit.params)


def _table(title: str, table: pd.DataFrame) -> str:
    """The classes keep MathJax from reading dollar signs in labels as mathematics."""
    cells = table.to_html(max_rows=_MOST_ROWS, float_format="{:.5g}".format, border=0)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(title)}</p>{cells}</div>'
