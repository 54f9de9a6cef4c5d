"""The disk cache of compiled code may be damaged, shared or unwritable, and the results stay right."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from ergode.engine import native

CALLER = """
from ergode.engine.native import native
from cached import callee

@native
def doubled(x):
    return 2 * callee.shifted(x)
"""
CALLEE = """
from ergode.engine.native import native

@native
def shifted(x):
    return x + {}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (package := tmp_path / "cached").mkdir()
    (package / "caller.py").write_text(CALLER)
    (package / "callee.py").write_text(CALLEE.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return package


def imported_anew():
    native._digest_of.cache_clear()
    for name in ("cached", "cached.caller", "cached.callee"):
        sys.modules.pop(name, None)
    return importlib.import_module("cached.caller").doubled


def flipped(contents):
    return contents[:2000] + bytes(byte ^ 1 for byte in contents[2000:2100]) + contents[2100:]


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[::-1], flipped])
def test_damaged_files_are_replaced(folder, damage):
    assert imported_anew()(1.0) == 4
    for file in folder.glob("__pycache__/*.nb?"):
        file.write_bytes(damage(file.read_bytes()))
    for hits in (0, 1):
        doubled = imported_anew()
        assert (doubled(1.0), doubled.stats.cache_hits.total()) == (4, hits)


def test_a_change_in_a_callees_file_is_noticed(folder):
    assert imported_anew()(1.0) == 4
    (folder / "callee.py").write_text(CALLEE.format(20))
    assert imported_anew()(1.0) == 42


def test_code_saved_for_other_types_is_not_taken(folder):
    doubled = imported_anew()
    assert (doubled(1), doubled(0.25)) == (4, 2.5)
    first, second = folder.glob("__pycache__/*doubled*.nbc")
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    doubled = imported_anew()
    assert (doubled(0.25), doubled(1), doubled.stats.cache_hits.total()) == (2.5, 4, 0)


def test_no_folder_can_be_written_to(folder, monkeypatch):
    (folder / "__pycache__").write_text("A file, so that not even a superuser can make the folder.")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(folder / "__pycache__"))
    assert imported_anew()(1.0) == 4
    assert not list(folder.rglob("*.nbc"))


def test_a_full_disk_costs_only_the_saving(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    doubled = imported_anew()
    monkeypatch.setattr(os, "replace", full)
    assert doubled(1.0) == 4
    assert not list(folder.glob("__pycache__/*"))


def test_two_processes_fill_one_cache_at_once(folder):
    def run(value):
        code = f"import cached.caller; print(cached.caller.doubled({value}))"
        settings = {key: each for key, each in os.environ.items() if key != "NUMBA_CACHE_DIR"}
        return float(subprocess.check_output([sys.executable, "-c", code], cwd=folder.parent, env=settings))

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_equal(list(pool.map(run, [1, 0.25])), [4, 2.5])
    doubled = imported_anew()
    assert (doubled(1), doubled(0.25), doubled.stats.cache_hits.total()) == (4, 2.5, 2)
