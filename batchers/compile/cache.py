"""Keeps translated graphs on disk, so that a later process needs no exporter.

An entry is a zip file of ONNX models and a JSON description. It holds no Python code, no source
text and no parameters. The cache can only save time: an entry that is missing, damaged or cannot be
written is simply translated again.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import torch

MAX_BYTES = 100 * 2**20  # beyond this, the entries that have gone unused for longest are deleted


class Entry(NamedTuple):
    """Serialised ONNX models, and whatever else is needed to run them, as plain values."""

    models: list[bytes]
    description: Any


def folder() -> Path:
    """Where the entries are. On Linux, `XDG_CACHE_HOME` moves it."""
    return platformdirs.user_cache_path("batchers", appauthor=False) / "graphs"


def key_for(*parts: object) -> str:
    """The key of a graph that depends on the `repr` of `parts`, and on the translator."""
    return hashlib.sha256(
        repr((_translator(), torch.get_default_dtype(), parts)).encode()
    ).hexdigest()


def load(key: str) -> Entry | None:
    """The entry that was stored under `key`, unless it is missing or damaged."""
    try:
        file = folder() / f"{key}.zip"
        with zipfile.ZipFile(file) as archive:  # which verifies a checksum of all that it reads
            stored_key, n_models, description = json.loads(archive.read("description.json"))
            entry = Entry([archive.read(f"{i}.onnx") for i in range(n_models)], description)
    except Exception:  # each kind of damage raises another error
        return None
    with contextlib.suppress(OSError):
        os.utime(file)  # marks it as used
    return entry if stored_key == key else None


def store(key: str, entry: Entry) -> None:
    """Store `entry` if the folder can be written to. Other processes see all of it or none."""
    with contextlib.suppress(OSError, RuntimeError):  # a RuntimeError if there is no home folder
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", dir=folder())
        try:
            with open(handle, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                description = [key, len(entry.models), entry.description]
                archive.writestr("description.json", json.dumps(description))
                for i, model in enumerate(entry.models):
                    archive.writestr(f"{i}.onnx", model)
            os.replace(partial, folder() / f"{key}.zip")
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict()


def _evict() -> None:
    """Delete the least recently used files, until the rest fit in `MAX_BYTES`."""
    files, total = [], 0
    for file in folder().iterdir():
        with contextlib.suppress(OSError):  # another process may have deleted it
            files.append((file.stat(), file))
    for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime):
        if total + status.st_size <= MAX_BYTES:
            total += status.st_size
        else:
            file.unlink(missing_ok=True)


@functools.cache
def _translator() -> list[object]:
    """The versions of the libraries that translate a graph, and a hash of our own part in it."""
    packages = "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript"
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    versions = [sys.version, sys.platform, str(torch.__version__), *map(version, packages)]
    return [*versions, hashlib.sha256(source).hexdigest()]
