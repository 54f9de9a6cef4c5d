"""Fit a chain to observations on a web page, chosen by XPath.

Usage: python chain_from_a_web_page.py [URL XPATH] [--browser]. It needs lxml. For a page that JavaScript
fills in, --browser also needs Playwright, and Chromium or Chrome on the PATH or in $CHROMIUM. Without a URL,
it makes up a page.
"""

import argparse
import os
import shutil
from pathlib import Path
from urllib.request import urlopen

import lxml.html
import matplotlib.pyplot as plt
import pandas as pd

import ergode as eg

SECONDS_TO_WAIT = 30
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MATCHES = "path => document.evaluate(path, document, null, XPathResult.BOOLEAN_TYPE).booleanValue"


def static_page(url):
    with urlopen(url, timeout=SECONDS_TO_WAIT) as response:
        content, encoding = response.read(), response.headers.get_content_charset()
    try:
        return lxml.html.fromstring(content.decode(encoding or "utf-8"))
    except ValueError:  # The page declares its encoding itself, which lxml reads from the bytes.
        return lxml.html.fromstring(content)


def find_browser():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


def rendered_page(url, xpath):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_browser(), args=QUIET).new_page()
        page.set_default_timeout(1000 * SECONDS_TO_WAIT)
        page.goto(url, wait_until="networkidle")
        page.wait_for_function(MATCHES, arg=xpath)
        return lxml.html.fromstring(page.content())


def observations(url, xpath, browser=False):
    """The text of each match, in the page's order. An empty one is a gap."""
    matches = (rendered_page(url, xpath) if browser else static_page(url)).xpath(xpath)
    if not isinstance(matches, list) or not matches:
        raise SystemExit(f"Nothing on the page matches {xpath}. If JavaScript fills it in, add --browser.")
    texts = (each if isinstance(each, str) else each.text_content() for each in matches)
    return pd.Series([" ".join(text.split()) or None for text in texts])


def made_up_page():
    weather = eg.MarkovChain([[0.7, 0.2, 0.1], [0.3, 0.4, 0.3], [0.2, 0.3, 0.5]], ["sun", "cloud", "rain"])
    days = weather.simulate(range(365), rng=1, labels=True).isel(path=0).to_dataframe()
    days.to_html("weather.html")
    return Path("weather.html").resolve().as_uri()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?")
    parser.add_argument("xpath", nargs="?", default="//table//tr/td[last()]")
    parser.add_argument("--browser", action="store_true")
    given = parser.parse_args()
    fit = eg.MarkovChain.fit(observations(given.url or made_up_page(), given.xpath, given.browser))
    print(fit)
    eg.plot(fit)
    plt.savefig("chain_from_a_web_page.png", dpi=120)
