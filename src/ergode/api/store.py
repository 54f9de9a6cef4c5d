"""Stream an ensemble to a Zarr store, block by block, and take it up again after an interruption.

An unfinished store has ".partial" added to its name, so that nobody reads its gaps as results.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import ergode
from ergode.engine.program import Program
from ergode.engine.runner import Arrays, Runner, require_memory
from ergode.errors import warn

_VALUES_PER_BLOCK, _MOST_PATHS_PER_BLOCK, _MOST_TIMES_PER_CHUNK = 2**22, 2**18, 2**20
# However small the output, an interruption should lose only a little of the work.
_BLOCKS_WANTED, _SMALLEST_SPLIT_BLOCK = 32, 256
# Recording the count of finished blocks takes as long as writing a small one.
_SECONDS_BETWEEN_RECORDS = 0.25

# Its stores of chains do not record their version.
_FIRST_VERSION = "0.1.0"


@dataclass(frozen=True)
class Source:
    """An ensemble that can be made in blocks of paths. Each set of a sweep begins a new block.

    `labels` holds the coordinates and attrs, and `dtypes` the variables; `stops` adds `stop_time(path)`.
    Given the paths in a block, `inputs` gives the program and the arguments that make them, and `blocks`
    yields the variables of each block, after as many as it is told to skip.
    """

    labels: xr.Dataset
    dtypes: Mapping[str, Any]
    stops: bool
    inputs: Callable[[int], tuple[Program, Sequence[Mapping[str, Any]]]]
    blocks: Callable[[int, int], Generator[Arrays, None, None]]

    @property
    def paths(self) -> int:
        return self.labels.attrs["paths"]

    @property
    def values(self) -> int:
        return self.labels.sizes["time"] * len(self.dtypes)

    @property
    def block(self) -> int:
        """Paths in a block. It must not depend on the machine, as the run may be resumed on another."""
        wanted = max(self.paths // _BLOCKS_WANTED, _SMALLEST_SPLIT_BLOCK)
        return max(min(_VALUES_PER_BLOCK // self.values, _MOST_PATHS_PER_BLOCK, wanted, self.paths), 1)

    @property
    def blocks_in_a_set(self) -> int:
        return -(-self.paths // self.block)

    def fingerprint(self) -> str:
        """A digest of all that the result depends on, which is the same in any process."""
        program, inputs = self.inputs(self.block)
        described = [each[:-1] if each.operation == "call" else each for each in program]
        digest = hashlib.sha256(repr((described, self.block, self.dtypes, self.labels.attrs)).encode())
        for named in [*inputs, {str(name): each.values for name, each in self.labels.coords.items()}]:
            for name, value in sorted(named.items()):
                array = np.asarray(value)
                digest.update(name.encode())
                digest.update(repr(array.tolist()).encode() if array.dtype.kind in "OT" else array.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Extended:
    """As the `store` of a `simulate`: write to `path` what `extend` makes of its source."""

    path: Any
    extend: Callable[[Source], Source]


def _zarr() -> Any:
    try:
        import zarr
    except ImportError:
        raise ValueError("A store needs the extra 'store': pip install 'ergode[store]'.") from None
    return zarr


def open_store(path: Path) -> xr.Dataset:
    """The paths in a store, read on demand. Of an unfinished one, only those that are complete."""
    try:
        group = _zarr().open_group(path, mode="r")
        done = group.attrs["fingerprint"] and group.attrs.get("blocks", 0)
    except (KeyError, FileNotFoundError):
        raise ValueError(f"{path} is not one of Ergode's stores.") from None
    stored = xr.open_zarr(path, consolidated=False)
    paths, block = stored.sizes["path"], next(iter(stored.values())).encoding["preferred_chunks"]["path"]
    sets, rest = divmod(done, -(-paths // block))
    if sets == stored.sizes.get("set", 1):
        return stored
    complete = {"set": slice(sets)} if sets else {"set": slice(1), "path": slice(rest * block)}
    stored = stored.isel(complete, missing_dims="ignore")
    warn(f"{path.name} is unfinished. These are its complete paths: {dict(stored.sizes)}.")
    return stored.assign_attrs(paths=stored.sizes["path"])


class Store:
    def __init__(self, path: Any, keep: str) -> None:
        self._extend = path.extend if isinstance(path, Extended) else None
        path = path.path if isinstance(path, Extended) else path
        if keep != "paths":
            raise ValueError(f"A store holds whole paths. Leave out store= or keep={keep!r}.")
        if not isinstance(path, str | os.PathLike) or not Path(path).name:
            raise ValueError(f"store must be the name of a folder, such as 'paths.zarr', not {path!r}.")
        self._zarr, self._path = _zarr(), Path(path).expanduser().resolve()
        self._partial = self._path.with_name(f"{self._path.name}.partial")
        if not self._path.parent.is_dir():
            raise ValueError(f"Cannot write {self._path}: there is no folder {self._path.parent}.")
        self._is_ours = False
        self._found = next((each for each in (self._path, self._partial) if each.exists()), None)
        self._earlier: dict[str, Any] = {}
        if self._found:
            with contextlib.suppress(OSError, ValueError):
                self._earlier = dict(self._zarr.open_group(self._found, mode="r").attrs)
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
        if self._found and not self._is_ours:
            raise self._refusal()
        if self._partial.exists():
            shutil.rmtree(self._partial)
        self._found, self._earlier = None, {}

    def fill(self, source: Source, runner: Runner) -> xr.Dataset:
        """Run the blocks that are missing, and open the whole."""
        source = source if self._extend is None else self._extend(source)
        require_memory(8.0 * source.values * source.block * (4 * runner.workers + 2), "Use fewer times.")
        fingerprint = source.fingerprint()
        # Another version may draw other numbers with the same program, so it never continues a run.
        is_foreign = self._found == self._partial and self._version != ergode.__version__
        if self._found and (is_foreign or self._earlier["fingerprint"] != fingerprint):
            raise self._refusal()
        self._is_ours = True
        if self._found != self._path:
            self._require_room(source)
            if not self._found:
                self._create(source, fingerprint)
            try:
                self._write(source)
            except OSError as error:
                error.strerror = f"{error.strerror}. The same call goes on from the last finished block"
                error.filename = str(self._partial)
                raise
            self._partial.rename(self._path)
        stored = xr.open_zarr(self._path, consolidated=False)
        names = [*source.dtypes, *["stop_time"] * source.stops, *source.labels.data_vars]
        return stored[names]  # A folder lists them in any order.

    @property
    def _version(self) -> str:
        return self._earlier.get("version", _FIRST_VERSION)

    def _refusal(self) -> ValueError:
        cause = "its model, arguments or seed differ"
        if self._version != ergode.__version__:
            cause = f"Ergode {self._version} made it, and may have given other numbers for a seed"
            cause += ", so only that version can finish it" * (self._found == self._partial)
        return ValueError(
            f"{self._found} holds another run: {cause}. eg.load({str(self._found)!r}) reads its paths. "
            "For a new run, choose another name or delete it."
        )

    def _require_room(self, source: Source) -> None:
        sizes, reals = source.labels.sizes, sum(dtype == np.float64 for dtype in source.dtypes.values())
        left = source.paths * sizes.get("set", 1) - source.block * self._earlier.get("blocks", 0)
        size = 8.0 * left * sizes["time"] * reals  # There is no telling how far counts will be compressed.
        if size > (free := shutil.disk_usage(self._path.parent).free):
            raise ValueError(
                f"The store would take {size / 1e9:,.1f} GB of disk and {free / 1e9:,.1f} GB is free. "
                "Use keep='summary', fewer paths or fewer times."
            )

    def _create(self, source: Source, fingerprint: str) -> None:
        sizes = source.labels.sizes
        by_path = {"set": (sizes["set"], 1)} if "set" in sizes else {}
        by_path["path"] = (source.paths, source.block)
        by_time = by_path | {"time": (sizes["time"], min(sizes["time"], _MOST_TIMES_PER_CHUNK))}
        variables = {name: (dtype, by_time) for name, dtype in source.dtypes.items()}
        variables |= {"stop_time": (np.float64, by_path)} if source.stops else {}
        with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".ergode-") as folder:
            draft = Path(folder, "store")
            source.labels.assign_attrs(fingerprint=fingerprint, version=ergode.__version__).to_zarr(
                draft, consolidated=False, zarr_format=3
            )
            group = self._zarr.open_group(draft, mode="r+")
            for name, (dtype, axes) in variables.items():
                shape, chunks = zip(*axes.values(), strict=True)
                # Random reals hardly shrink, and trying takes longer than making them.
                packing = {"compressors": None} if dtype == np.float64 else {}
                group.create_array(
                    name, shape=shape, chunks=chunks, dtype=dtype, dimension_names=list(axes), **packing
                )
            draft.rename(self._partial)

    def _write(self, source: Source) -> None:
        group, done = self._zarr.open_group(self._partial, mode="r+"), self._earlier.get("blocks", 0)
        arrays, recorded = dict(group.arrays()), time.monotonic()
        try:
            with contextlib.closing(source.blocks(source.block, done)) as blocks:
                for batch in _batches(blocks, source, done):
                    number, first = divmod(done, source.blocks_in_a_set)
                    own_set = [number] * ("set" in source.labels.sizes)
                    _put(batch, arrays, own_set, first * source.block)
                    for position, variables in enumerate(batch, first):
                        for name in variables:
                            _flush(self._partial.joinpath(name, "c", *map(str, [*own_set, position])))
                        done += 1
                    if time.monotonic() - recorded >= _SECONDS_BETWEEN_RECORDS:
                        group.attrs["blocks"], recorded = done, time.monotonic()
        finally:
            group.attrs["blocks"] = done


def _batches(blocks: Iterable[Arrays], source: Source, done: int) -> Iterator[list[Arrays]]:
    """Small blocks that come quickly are written together, since a write costs more than making them."""
    batch: list[Arrays] = []
    most, since = _VALUES_PER_BLOCK // (8 * source.block * source.values), time.monotonic()
    for count, variables in enumerate(blocks, done + 1):
        batch.append(variables)
        is_due = time.monotonic() - since >= _SECONDS_BETWEEN_RECORDS
        if is_due or len(batch) >= most or count % source.blocks_in_a_set == 0:
            yield batch
            batch, since = [], time.monotonic()


def _put(batch: list[Arrays], arrays: Mapping[str, Any], own_set: list[int], first_path: int) -> None:
    for name, values in batch[0].items():
        joined = np.concatenate([each[name] for each in batch]) if batch[1:] else values
        arrays[name][*own_set, first_path : first_path + len(joined)] = np.ascontiguousarray(joined)


def _flush(chunks: Path) -> None:
    """A block is counted only once it is on the disk, so that even a power cut leaves no gap."""
    for file in [chunks] if chunks.is_file() else chunks.glob("*"):
        with file.open("r+b") as written:
            os.fsync(written.fileno())
