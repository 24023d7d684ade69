"""The name and the bytes of one cache entry.

An entry is three lines of text (format, checksum, JSON metadata) and then the cubin.
"""

import hashlib
import json
import re

import attrs

from mirgen.backends.cuda.nvrtc import FIXED_OPTIONS, Cubin, Resources
from mirgen.plan.targets import Target

FORMAT_VERSION = 1


def entry_key(source: str, target: Target, options: tuple[str, ...]) -> str:
    """A digest of all that decides a cubin, but for NVRTC's version: any NVRTC's cubin serves."""
    # With the format in the key, releases that share a folder leave each other's entries alone.
    inputs = [FORMAT_VERSION, target.name, [*FIXED_OPTIONS, *options], source]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def encode_entry(key: str, cubin: Cubin) -> bytes:
    """The contents of the file that holds `cubin` under `key`."""
    metadata = {
        "nvrtc_version": cubin.nvrtc_version,
        "resources": {name: attrs.asdict(used) for name, used in cubin.resources.items()},
    }
    body = json.dumps(metadata, sort_keys=True).encode() + b"\n" + cubin.image
    return _header(key, body) + body


def decode_entry(key: str, contents: bytes) -> Cubin | None:
    """The cubin in `contents`, or None if they are damaged or belong to another key."""
    body = contents[len(_header(key, b"")) :]
    if not contents.startswith(_header(key, body)):
        return None
    metadata_line, _, image = body.partition(b"\n")
    metadata = json.loads(metadata_line)
    resources = {name: Resources(**used) for name, used in metadata["resources"].items()}
    return Cubin(image, tuple(metadata["nvrtc_version"]), resources)


def is_other_format(contents: bytes) -> bool:
    """Whether another release wrote `contents`, so that this one cannot judge them."""
    match = re.match(rb"mirgen cache entry ([1-9]\d*)\n", contents)
    return match is not None and int(match[1]) != FORMAT_VERSION


def _header(key: str, body: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode() + body).hexdigest()
    return f"mirgen cache entry {FORMAT_VERSION}\n{checksum}\n".encode()
