"""Encodes users' values as plain Python values and numeric arrays, and decodes them again.

A checkpoint that holds only encoded values loads with `torch.load(weights_only=True)`. Every tuple
in an encoded value starts with a tag that names the original type, so that decoding restores it.
"""

import collections
import pathlib
import random
from typing import Any

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class UnsavableError(TypeError):
    """Raised when a value cannot be encoded. The message names the first part that failed."""


def encode(value: Any, name: str) -> Any:
    """Encode a copy of `value` for a checkpoint. `name` is used in the error message."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [encode(part, f"{name}[{i}]") for i, part in enumerate(value)]
    if kind in _SEQUENCES.values():
        return kind.__name__, encode(list(value), name)
    if kind is collections.deque:
        return "deque", encode(list(value), name), value.maxlen
    if kind in _MAPPINGS.values():
        return kind.__name__, *_encode_items(value, name)
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", *_encode_items(value, name), value.default_factory.__name__
    if kind in (bytes, bytearray):
        return kind.__name__, np.frombuffer(value, np.uint8).copy()
    if kind is range:
        return "range", value.start, value.stop, value.step
    if isinstance(value, pathlib.Path):
        return "path", str(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        tag = "array" if kind is np.ndarray else "scalar"
        return tag, np.frombuffer(value.tobytes(), np.uint8).copy(), value.dtype.str, value.shape
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        data = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        dtype = str(value.dtype).removeprefix("torch.")
        return "tensor", data.view(torch.uint8).numpy(), dtype, tuple(value.shape)
    if kind is np.random.Generator and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        return "Generator", encode(value.bit_generator.state, name)
    if kind is np.random.RandomState:
        return "RandomState", encode(value.get_state(legacy=False), name)
    if kind is random.Random:
        return "Random", encode(value.getstate(), name)
    if kind is RunningMeanStd:
        return "RunningMeanStd", encode([value.mean, value.var, value.count], name)
    raise UnsavableError(f"{name} is a {kind.__name__}")


def decode(encoded: Any) -> Any:
    """Rebuild a new copy of the value that `encode` was given. Tensors come back on the CPU."""
    if type(encoded) is list:
        return [decode(part) for part in encoded]
    if type(encoded) is not tuple:
        return encoded
    tag, content, *more = encoded
    value: Any
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content))
    if tag in _MAPPINGS or tag == "defaultdict":
        items = dict(zip(decode(content), decode(more[0]), strict=True))
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES[more[1]], items)
        return _MAPPINGS[tag](items)
    match tag:
        case "deque":
            return collections.deque(decode(content), *more)
        case "bytes":
            return content.tobytes()
        case "bytearray":
            return bytearray(content.tobytes())
        case "range":
            return range(content, *more)
        case "path":
            return pathlib.Path(content)
        case "array" | "scalar":
            value = np.frombuffer(content.tobytes(), more[0]).reshape(more[1]).copy()
            return value if tag == "array" else value[()]
        case "tensor":
            value = torch.empty(more[1], dtype=getattr(torch, more[0]))
            value.view(-1).view(torch.uint8).numpy()[...] = content
        case "Generator":
            value = np.random.Generator(_bit_generator(decode(content)))
        case "RandomState":
            value = np.random.RandomState(_bit_generator(state := decode(content)))
            value.set_state(state)  # this also restores the cached Gaussian sample
        case "Random":
            value = random.Random()
            value.setstate(decode(content))
        case "RunningMeanStd":
            value = RunningMeanStd()  # type: ignore[no-untyped-call]
            value.mean, value.var, value.count = decode(content)
        case _:
            raise ValueError(f"The saved state is damaged: it has the unknown type tag {tag!r}.")
    return value


def _encode_items(mapping: dict[Any, Any], name: str) -> tuple[list[Any], list[Any]]:
    keys = [encode(key, f"a key of {name}") for key in mapping]
    return keys, [encode(part, f"{name}[{key!r}]") for key, part in mapping.items()]


def _bit_generator(state: dict[str, Any]) -> Any:
    bits = {name: getattr(np.random, name) for name in _BIT_GENERATORS}[state["bit_generator"]](0)
    bits.state = state
    return bits
