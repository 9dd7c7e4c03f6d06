"""Checkpoint files. They are written atomically, verified when read, and contain no code."""

import os
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from batchers import DictTensor, TemporalDictTensor

from .upgrades import CHECKPOINT_VERSION, upgraded

_PLAIN = (type(None), bool, int, float, complex, str, bytes, set, torch.dtype, torch.device)


def save_checkpoint(file: Path, contents: dict[str, Any]) -> None:
    """Save `contents`, with its tensors on the CPU so that it opens on any machine."""
    contents = storable({"format_version": CHECKPOINT_VERSION, **contents})
    write_atomically(file, lambda to: torch.save(contents, to))


def storable(value: Any, path: str = "") -> Any:
    """`value` with its tensors on the CPU. Raises for anything `torch.load` would reject."""
    if isinstance(value, Tensor | DictTensor):
        return value.to("cpu")
    if isinstance(value, dict):
        return {storable(k, path): storable(part, f"{path}/{k}") for k, part in value.items()}
    if isinstance(value, list | tuple):
        parts = (storable(part, f"{path}/{i}") for i, part in enumerate(value))
        return list(parts) if isinstance(value, list) else tuple(parts)
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _PLAIN:
        raise ValueError(
            f'The state "{path.lstrip("/")}" is a {type(value).__name__}, which a checkpoint '
            "cannot hold. Have its state_dict give tensors, numbers, text, lists and dicts."
        )
    return value


def batch_state(batch: TemporalDictTensor) -> dict[str, Any]:
    """`batch` as plain dicts of tensors."""
    return {"steps": dict(batch), "lengths": batch.lengths, "info": dict(batch.info)}


def batch_from_state(state: Mapping[str, Any]) -> TemporalDictTensor:
    """The inverse of `batch_state`. The tensors are copied."""
    return TemporalDictTensor(state["steps"], state["lengths"], state["info"]).clone()


def load_checkpoint(file: Path) -> dict[str, Any]:
    """The contents of `file`. Tensors are memory-mapped, so a replay buffer takes no memory."""
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. {_why_missing(file)}")
    file.open("rb").close()  # so that a missing permission is reported as such, not as damage
    try:
        saved: dict[str, Any] = torch.load(file, "cpu", weights_only=True, mmap=True)
        _verify(file, saved)
        version = int(saved["format_version"])
        if version <= CHECKPOINT_VERSION and not {"step", "agent", "agent_arguments"} <= set(saved):
            raise KeyError
    except Exception:  # a truncated or unrelated file can raise almost anything
        raise ValueError(
            f"{file} is damaged, or is not a batchers checkpoint. Restore it from a copy. "
            "`batchers eval` can also use the run's other --checkpoint."
        ) from None
    check_version(file, version, CHECKPOINT_VERSION)
    return upgraded(saved)


def _why_missing(file: Path) -> str:
    if file.name == "best.pt":
        return "A run writes it after its first evaluation. Use --checkpoint last."
    if file.with_name("best.pt").exists():
        return "Restore it from a copy. Without it, only --checkpoint best can be played."
    return "It was deleted, or the run stopped before its first step. Restore it, or train again."


def _verify(file: Path, saved: dict[str, Any]) -> None:
    """Verify the archive's checksums, which `torch.load` does not do.

    A replay buffer's blocks of images are skipped. The buffer verifies them as it loads them, so
    that they are read only once.
    """
    stacks = saved.get("buffer", {}).get("stacks", {}).values()
    blocks = Counter(block.nbytes for each in stacks for block in each["blocks"].values())
    with zipfile.ZipFile(file) as archive:
        sizes = Counter(entry.file_size for entry in archive.infolist())
        for entry in archive.infolist():
            if sizes[entry.file_size] > blocks[entry.file_size]:  # it may not be a block
                with archive.open(entry) as stream:
                    while stream.read(2**20):
                        pass


def describe_mismatch(network: nn.Module, saved: Mapping[str, Tensor]) -> str | None:
    """Describe why `network` cannot load the `state_dict` `saved`, or return `None` if it can."""
    current = network.state_dict()
    problems = [
        f'"{key}" has shape {list(saved[key].shape)} there, and {list(current[key].shape)} here'
        for key in current
        if key in saved and saved[key].shape != current[key].shape
    ]
    problems += [f'"{key}" is missing there' for key in current if key not in saved]
    problems += [f'"{key}" is missing here' for key in saved if key not in current]
    more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
    return "; ".join(problems[:3]) + more or None


def saved_step(file: Path) -> int:
    """The step of a checkpoint, without reading its tensors; 0 if it is unreadable."""
    try:
        return int(torch.load(file, "cpu", weights_only=True, mmap=True)["step"])
    except Exception:  # `load_checkpoint` reports what is wrong
        return 0


def write_atomically(file: Path, write: Callable[[BinaryIO], object]) -> None:
    """Replace `file` with what `write` writes, so that a crash never leaves it half written."""
    partial = file.with_name(file.name + ".partial")
    try:
        with partial.open("wb") as stream:
            try:
                write(stream)
            except RuntimeError as error:  # torch.save wraps a failed write in its own error
                raise (error.__context__ or error) from None
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        fix = " If another program has it open, close it there." * isinstance(
            error, PermissionError
        )
        raise OSError(
            error.errno,
            f"Could not write {file}: {error.strerror}.{fix} Any earlier one is intact.",
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def check_version(file: Path, version: float, newest: int) -> None:
    """Raise if a later release wrote the file."""
    if version > newest:
        raise ValueError(
            f"{file} has format version {version}, which is newer than the {newest} that this "
            "release reads. Upgrade batchers."
        )
