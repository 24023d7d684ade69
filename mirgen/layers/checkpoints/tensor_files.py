"""The tensors of a folder of safetensors files, read one at a time."""

import json
import math
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mirgen.errors import MirgenError
from mirgen.layers.checkpoints.model_paths import unreadable
from mirgen.layers.checkpoints.schemes import Header
from mirgen.layers.checkpoints.settings import read_json

_TYPES: dict[str, type[np.generic]] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": np.uint8,
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "U32": np.uint32,
    "I32": np.int32,
    "I64": np.int64,
}


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(_TYPES[name])


class TensorFiles:
    """A shard that an index lists is not opened until one of its tensors is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shards: dict[Path, _Shard] = {}
        # The later files that hold a tensor again. An index leaves no such doubt.
        self._copies: dict[str, list[Path]] = {}
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if index.exists() and not single.exists():
            self.files = _read_index(index)
            return
        files = [single] if single.exists() else sorted(folder.glob("[!.]*.safetensors"))
        if not files:
            raise MirgenError(f"{folder} has no model.safetensors, and no shards")
        self.files = {}
        for file in files:
            for name in self._shard(file).entries:
                if self.files.setdefault(name, file) != file:
                    self._copies.setdefault(name, []).append(file)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def __getitem__(self, name: str) -> Header:
        entry = self._holder(name).entries[name]
        return Header(entry["dtype"], tuple(entry["shape"]))

    def read(self, name: str, part: range | None = None) -> np.ndarray:
        """A tensor, or a part of its first axis."""
        array = self._holder(name).read(name, part)
        for file in self._copies.get(name, ()):
            copy = self._shard(file).read(name, part)
            if (copy.dtype, copy.shape, copy.tobytes()) != (
                array.dtype,
                array.shape,
                array.tobytes(),
            ):
                raise MirgenError(
                    f"{name} is stored twice, and differs: in {self.files[name]} and {file}"
                )
        return array

    def check(self, names: list[str]) -> None:
        """Raises what reading them would."""
        for name in names:
            self._holder(name)
            if name in self._copies:
                self.read(name)

    def under(self, module: str) -> list[str]:
        """The tensors of a module, and of those that it holds."""
        # "/" follows "." in ASCII.
        start, stop = (bisect_left(self._names, module + one) for one in "./")
        return self._names[start:stop]

    @cached_property
    def _names(self) -> list[str]:
        return sorted(self.files)

    def _holder(self, name: str) -> "_Shard":
        if name not in self.files:
            raise MirgenError(f"{self.folder} has no tensor {name}")
        shard = self._shard(self.files[name])
        if name not in shard.entries:
            raise MirgenError(f"{self.files[name]} has no tensor {name}, though the index says so")
        return shard

    def _shard(self, file: Path) -> "_Shard":
        if file not in self._shards:
            self._shards[file] = _Shard(file)
        return self._shards[file]


class _Shard:
    """The library checks the file, and the bytes are then read here.

    Its own NumPy reader has no FP8, and keeps every page that it has touched in this process.
    """

    def __init__(self, file: Path) -> None:
        try:
            from safetensors import SafetensorError, safe_open
        except ImportError:
            raise MirgenError("Checkpoint needs safetensors: `pip install safetensors`") from None
        try:
            with file.open("rb") as stream, safe_open(file, framework="numpy") as checked:
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                self.entries: dict[str, Any] = {key: header[key] for key in checked.offset_keys()}
                self._file, self._start = file, stream.tell()
        except OSError as error:
            raise MirgenError(f"cannot read {file}: {error.strerror or error}") from None
        except SafetensorError as error:
            raise unreadable(file, f"is cut short or damaged ({error})") from None

    def read(self, name: str, part: range | None) -> np.ndarray:
        if part is not None and part.step > 1:
            return np.concat([self.read(name, range(one, one + 1)) for one in part])
        entry = self.entries[name]
        if entry["dtype"] not in _TYPES:
            raise MirgenError(f"{name} is {entry['dtype']}, which is not supported")
        dtype, shape = numpy_type(entry["dtype"]), entry["shape"]
        offset = self._start + entry["data_offsets"][0]
        if part is not None:
            if not shape or part.stop > shape[0]:
                raise MirgenError(f"{name} has shape {tuple(shape)}, and so no entry {part[-1]}")
            shape = [len(part), *shape[1:]]
            offset += part.start * math.prod(shape[1:]) * dtype.itemsize
        size = math.prod(shape) * dtype.itemsize
        try:
            raw = np.fromfile(self._file, np.uint8, size, offset=offset)
        except OSError as error:
            raise MirgenError(f"cannot read {self._file}: {error.strerror}") from None
        if raw.size != size:
            raise MirgenError(f"{self._file} is cut short, within {name}")
        return np.ndarray(shape, dtype, raw)


def _read_index(index: Path) -> dict[str, Path]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise MirgenError(f"{index} has no weight_map")
    files = {}
    for name, shard in shards.items():
        if not isinstance(shard, str) or shard.startswith("/") or ".." in shard.split("/"):
            raise MirgenError(f"{index} puts {name} in {shard!r}, which is no file of its folder")
        files[name] = index.parent / shard
    return files
