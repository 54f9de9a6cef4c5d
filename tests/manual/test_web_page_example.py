"""The example that reads observations from a web page, against pages served on loopback."""

import functools
import json
import runpy
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ergode as eg

example = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "examples/chain_from_a_web_page.py"))
)
SKIES = ["sun", "sun", "grêle", "sun", None, "grêle", "grêle", "sun", "grêle"]
CELLS = "//table[@id='log']//td[2]"
ROWS = "".join(f"<tr><td>{day}</td><td> <b>{sky or ''}</b>\n</td></tr>" for day, sky in enumerate(SKIES))
STATIC = f"<table><tr><td>a</td><td>menu</td></tr></table><table id='log'>{ROWS}</table>"
SCRIPTED = """<meta charset="utf-8"><table id="log"></table><script>
fetch("rows.json").then(reply => reply.json()).then(rows => setTimeout(() => log.innerHTML = rows, 900));
</script>"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "utf8.html").write_text(STATIC, "utf-8")
    (tmp_path / "western.html").write_text(f"<meta charset='windows-1252'>{STATIC}", "cp1252")
    (tmp_path / "scripted.html").write_text(SCRIPTED, "utf-8")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS), "utf-8")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_fits_the_skies(observations):
    fit = eg.MarkovChain.fit(observations)
    assert fit.model.states.tolist() == ["grêle", "sun"]
    np.testing.assert_array_equal(fit.counts, [[1, 2], [2, 1]])  # Nothing is counted across the gap.


@pytest.mark.parametrize("page", ["utf8.html", "western.html"])
def test_a_static_page(site, page):
    assert_fits_the_skies(example.observations(f"{site}/{page}", CELLS))


def test_an_xpath_may_end_in_text(site):
    assert example.observations(f"{site}/utf8.html", f"{CELLS}/b/text()").tolist() == list(
        filter(None, SKIES)
    )


def test_a_scripted_page_is_empty_without_a_browser(site):
    with pytest.raises(SystemExit, match="--browser"):
        example.observations(f"{site}/scripted.html", CELLS)


@pytest.mark.skipif(not example.find_browser(), reason="no Chromium or Chrome is on the PATH or in $CHROMIUM")
def test_a_scripted_page_in_a_browser(site):
    assert_fits_the_skies(example.observations(f"{site}/scripted.html", CELLS, browser=True))
