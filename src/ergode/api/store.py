"""Stream an ensemble to a Zarr store, block by block, and take it up again after an interruption.

An unfinished store has ".partial" added to its name, so that nobody reads its gaps as results.
"""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ergode.engine.runner import Runner, require_memory
from ergode.paths.ensemble import Ensemble

# For each variable: the kernel's output that holds it, and its row there if that has rows.
Places = Mapping[str, tuple[str, int | None]]

_VALUES_PER_BLOCK, _MOST_PATHS_PER_BLOCK, _MOST_TIMES_PER_CHUNK = 2**22, 2**18, 2**20
# However small the output, an interruption should lose only a little of the work.
_BLOCKS_WANTED, _SMALLEST_SPLIT_BLOCK = 32, 256


class Store:
    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not Path(path).name:
            raise ValueError(f"store must be the name of a folder, such as 'paths.zarr', not {path!r}.")
        try:
            import zarr
        except ImportError:
            raise ValueError("store needs the extra 'store': pip install 'ergode[store]'.") from None
        self._zarr, self._path = zarr, Path(path).expanduser().resolve()
        self._partial = self._path.with_name(f"{self._path.name}.partial")
        if not self._path.parent.is_dir():
            raise ValueError(f"Cannot write {self._path}: there is no folder {self._path.parent}.")
        self._found = next((each for each in (self._path, self._partial) if each.exists()), None)
        self._earlier: dict[str, Any] = {}
        if self._found:
            with contextlib.suppress(OSError, ValueError):
                self._earlier = dict(zarr.open_group(self._found, mode="r").attrs)
            if "fingerprint" not in self._earlier:
                raise ValueError(
                    f"{self._found} exists and is not one of Ergode's stores. Choose another name."
                )

    @property
    def seed(self) -> int | None:
        """That of the run that is already here."""
        return self._earlier.get("seed")

    @property
    def refinements(self) -> int:
        """How often that run had halved its step."""
        return self._earlier.get("refinements", 0)

    def discard(self) -> None:
        """Drop what has been written, since the run starts again with a shorter step."""
        if self._partial.exists():
            shutil.rmtree(self._partial)
        self._found, self._earlier = None, {}

    def fill(self, ensemble: Ensemble, places: Places, labels: xr.Dataset, runner: Runner) -> xr.Dataset:
        """Run the blocks that are missing, and open the whole. `labels` has its coordinates and attrs."""
        block = _block(ensemble)
        require_memory(8.0 * ensemble.values * block * (4 * runner.workers + 2), "Use fewer times.")
        fingerprint = ensemble.fingerprint(block, [*places, *labels.coords])
        if self._found and self._earlier["fingerprint"] != fingerprint:
            raise ValueError(
                f"{self._found} holds another run: its model, arguments, seed or version of Ergode differ. "
                "Delete it, or choose another name."
            )
        if self._found != self._path:
            self._require_room(ensemble, block)
            if not self._found:
                self._create(ensemble, places, labels.assign_attrs(fingerprint=fingerprint), block)
            self._write(ensemble, places, block, runner)
            self._partial.rename(self._path)
        return xr.open_zarr(self._path, consolidated=False)

    def _require_room(self, ensemble: Ensemble, block: int) -> None:
        left = ensemble.paths * len(ensemble.runs) - block * self._earlier.get("blocks", 0)
        size = 8.0 * left * math.prod(ensemble.layout["reals"][0])  # Counts are compressed.
        if size > (free := shutil.disk_usage(self._path.parent).free):
            raise ValueError(
                f"The store would take {size / 1e9:,.1f} GB of disk and {free / 1e9:,.1f} GB is free. "
                "Use keep='summary', fewer paths or fewer times."
            )

    def _create(self, ensemble: Ensemble, places: Places, labels: xr.Dataset, block: int) -> None:
        times = len(ensemble.times)
        axes = {"set": (len(ensemble.runs), 1)} if "set" in labels.dims else {}
        axes |= {"path": (ensemble.paths, block), "time": (times, min(times, _MOST_TIMES_PER_CHUNK))}
        with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".ergode-") as folder:
            draft = Path(folder, "store")
            labels.to_zarr(draft, consolidated=False, zarr_format=3)
            group = self._zarr.open_group(draft, mode="r+")
            for name, (output, row) in places.items():
                dimensions = [axis for axis in axes if row is not None or axis != "time"]
                group.create_array(
                    name,
                    shape=tuple(axes[axis][0] for axis in dimensions),
                    chunks=tuple(axes[axis][1] for axis in dimensions),
                    dtype=ensemble.layout[output][1],
                    dimension_names=dimensions,
                    # Random reals hardly shrink, and trying takes longer than making them.
                    compressors="auto" if output == "counts" else None,
                )
            draft.rename(self._partial)

    def _write(self, ensemble: Ensemble, places: Places, block: int, runner: Runner) -> None:
        group, done = self._zarr.open_group(self._partial, mode="r+"), self._earlier.get("blocks", 0)
        arrays: dict[str, Any] = {name: group[name] for name in places}
        swept = "set" in group
        for index, rows in enumerate(ensemble.blocks(runner, block, done), start=done):
            number, position = divmod(index, -(-ensemble.paths // block))
            for name, (output, row) in places.items():
                values = rows[output] if row is None else rows[output][:, row]
                paths = slice(position * block, position * block + len(values))
                arrays[name][(number, paths) if swept else paths] = np.ascontiguousarray(values)
                _flush(self._partial.joinpath(name, "c", *[str(number)] * swept, str(position)))
            group.attrs["blocks"] = index + 1


def _block(ensemble: Ensemble) -> int:
    """Paths in a block. It must not depend on the machine, as the run may be resumed on another."""
    wanted = max(ensemble.paths // _BLOCKS_WANTED, _SMALLEST_SPLIT_BLOCK)
    return max(min(_VALUES_PER_BLOCK // ensemble.values, _MOST_PATHS_PER_BLOCK, wanted, ensemble.paths), 1)


def _flush(chunks: Path) -> None:
    """A block is counted only once it is on the disk, so that even a power cut leaves no gap."""
    for file in [chunks] if chunks.is_file() else chunks.glob("*"):
        with file.open("r+b") as written:
            os.fsync(written.fileno())
