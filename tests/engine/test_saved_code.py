import os

import numpy as np
import pytest

from ergode.engine import kernel
from ergode.engine.cpu import machine, saved_code
from ergode.engine.cpu.saved_code import saved_or_made
from ergode.engine.expression import INT
from ergode.engine.functions import exp
from ergode.engine.lanes import Buffer, across, argument


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ERGODE_CACHE_DIR", str(path := tmp_path / "caches" / "ergode"))
    return path


def growth(rate):
    """As in a new process."""

    def describe():
        with across(0, argument("count", INT)) as place:
            Buffer("values")[place] = exp(rate * place)

    kernel._compile.cache_clear()
    kernel.Kernel(describe).launch({"count": 20, "values": (values := np.empty(20))}, 20)
    return values


def test_a_kernel_is_compiled_once_for_each_program_and_processor(folder, monkeypatch):
    first = growth(0.5)
    np.testing.assert_allclose(growth(0.25) ** 2, first)
    monkeypatch.setattr(machine, "_object_code", lambda *_: 1 / 0)
    np.testing.assert_array_equal(growth(0.5), first)
    features = machine._processor()[1]
    monkeypatch.setattr(machine, "_processor", lambda: ("generic", features))
    with pytest.raises(ZeroDivisionError):
        growth(0.5)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_file_is_replaced(folder, damage):
    saved_or_made("recipe", lambda: b"code")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert saved_or_made("recipe", lambda: b"again") == saved_or_made("recipe", pytest.fail) == b"again"


def test_the_folder_is_bounded_and_recipes_that_share_a_place_are_told_apart(folder, monkeypatch):
    monkeypatch.setattr(saved_code, "_PLACES", 2)
    monkeypatch.setattr(saved_code, "_MOST_BYTES", 10)
    for recipe in [*"abcdeabcde", 100 * "f"]:
        assert saved_or_made(recipe, recipe.encode) == recipe.encode()
    assert [path.stat().st_size for path in folder.iterdir()] == [33, 33]


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
@pytest.mark.parametrize(("mode", "is_ours"), [(0o770, True), (0o707, True), (0o700, False)])
def test_a_folder_that_others_can_write_to_is_not_used(folder, monkeypatch, mode, is_ours):
    saved_or_made("recipe", lambda: b"theirs")
    folder.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + (not is_ours))
    assert saved_or_made("recipe", lambda: b"ours") == b"ours"


def test_a_place_that_cannot_be_written_to_costs_only_the_work(folder, monkeypatch):
    saved_or_made("recipe", lambda: b"code")
    (path,) = folder.iterdir()
    for name in (path / "below a file", ""):
        monkeypatch.setenv("ERGODE_CACHE_DIR", str(name))
        assert saved_or_made("recipe", lambda: b"made") == b"made"
    monkeypatch.setenv("ERGODE_CACHE_DIR", str(folder))
    path.unlink()
    path.mkdir()
    assert saved_or_made("recipe", lambda: b"made") == b"made"
