"""Saves the state that a `state_dict` leaves out: plain tensors, counters, lists of modules.

`snapshot` turns a value into tensors and plain values, and `restored` is its inverse. Wherever it
can, `restored` writes into the objects that exist, since optimizers and closures refer to them.
"""

import collections
import dataclasses
import inspect
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..settings.names import is_user_code

TORCH_ATTRIBUTES = set(vars(nn.Module()))
_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": collections.deque}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

Snapshot = tuple[str, Any]  # the kind of a value, and its contents
UNSAVED: Snapshot = ("unsaved", None)


def snapshot(value: Any, seen: set[int]) -> Snapshot:
    """Capture the state of `value`. Objects whose id is in `seen` are saved elsewhere."""
    if type(value) in _SCALARS:
        return "scalar", value
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.dtype.kind in "biufc"
        return (_array_kind(value), torch.from_numpy(np.array(value))) if is_numeric else UNSAVED
    if id(value) in seen:
        return UNSAVED
    if isinstance(value, Tensor):
        return UNSAVED if nn.parameter.is_lazy(value) else ("tensor", value.detach().clone())
    if isinstance(value, _GENERATORS):
        return "generator", snapshot(_generator_state(value), seen)
    if isinstance(value, nn.Module):
        return "module", (value.state_dict(), module_attributes(value, seen))
    if hasattr(value, "state_dict") and not inspect.isclass(value):
        return "state_dict", value.state_dict()
    inside = seen | {id(value)}  # an object may refer to itself
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return kind, [snapshot(part, inside) for part in value]
    if isinstance(value, Mapping):
        return "dict", [(snapshot(k, inside), snapshot(v, inside)) for k, v in value.items()]
    if (members := _members(value)) is not None:
        return "object", {name: snapshot(part, inside) for name, part in members.items()}
    return UNSAVED


def restored(value: Any, saved: Snapshot) -> Any:
    """Restore `saved` into `value` in place if possible, or else return a new object."""
    kind, contents = saved
    if kind == "scalar":
        return contents
    if kind == "initial":
        return restored(value, contents)
    if kind in ("array", "number"):
        array = contents.numpy().copy()
        if isinstance(value, np.ndarray) and value.shape == array.shape and value.flags.writeable:
            value[...] = array
            return value
        return array[()] if kind == "number" else array
    if kind == "tensor":
        return _restored_tensor(value, contents)
    if kind in _SEQUENCES:
        return _restored_sequence(value, kind, contents)
    if kind == "dict":
        existing = value if isinstance(value, Mapping) else {}
        pairs = [(restored(None, key), part) for key, part in contents]
        items = {key: restored(existing.get(key), part) for key, part in pairs if key is not None}
        if not isinstance(value, dict):
            return (
                items
                if value is None or type(value) in _SCALARS
                else _updated_mapping(value, items)
            )
        for key in value.keys() - items.keys() if len(items) == len(pairs) else ():
            del value[key]
        for key, part in items.items():
            value[key] = part
    elif value is None:  # the object was made after the run began, and only its state is known
        return None
    elif kind == "generator":
        _set_generator_state(value, restored(None, contents))
    elif kind == "module":
        value.load_state_dict(contents[0])
        load_module_attributes(value, contents[1])
    elif kind == "state_dict":
        value.load_state_dict(contents)
    elif kind == "object":
        _restore_members(value, contents)
    return value


def kinds_in(state: Any) -> set[str]:
    """The kinds of all the snapshots within one."""
    kind, contents = state
    if kind == "dict":
        contents = [part for pair in contents for part in pair]
    parts = contents.values() if kind == "object" else contents
    is_container = kind in ("list", "tuple", "set", "deque", "dict", "object")
    return {kind}.union(*map(kinds_in, parts)) if is_container else {kind}


def has_tensors(state: Snapshot) -> bool:
    """Whether a snapshot holds anything that `==` cannot compare."""
    return bool(
        kinds_in(state) & {"tensor", "array", "number", "generator", "module", "state_dict"}
    )


def module_attributes(network: nn.Module, seen: set[int]) -> dict[str, dict[str, Snapshot]]:
    """For each of the user's layers, snapshots of the attributes outside its `state_dict`."""
    seen = seen | {id(part) for part in network.state_dict(keep_vars=True).values()}
    seen |= set(map(id, network.modules()))
    found = {}
    for path, layer in _user_layers(network):
        attributes = {
            name: part for name, part in vars(layer).items() if name not in TORCH_ATTRIBUTES
        }
        attributes |= dict(layer.named_buffers(recurse=False))
        # Strings are configuration, such as the name of a device.
        states = {k: snapshot(v, seen) for k, v in attributes.items() if not isinstance(v, str)}
        found[path] = {name: state for name, state in states.items() if state is not UNSAVED}
    return found


def load_module_attributes(
    network: nn.Module, saved: Mapping[str, Mapping[str, Snapshot]], same_spaces: bool = True
) -> None:
    """Restore what `module_attributes` returned.

    If the network was built for other spaces, values that its constructor may have derived from the
    spaces are not restored. Those are plain values that training never changed, and tensors and
    arrays whose shape differs.
    """
    for path, layer in network.named_modules():
        states = saved.get(path, {}).items()
        kept = {
            k: v for k, v in states if same_spaces or _is_transferable(getattr(layer, k, None), v)
        }
        _restore_members(layer, kept)


def _is_transferable(value: Any, saved: Snapshot) -> bool:
    kind, contents = saved
    if kind in ("tensor", "array"):
        return tuple(getattr(value, "shape", ())) == contents.shape
    return kind not in ("initial", "number")


def path_to(target: object, value: Any, path: str, depth: int = 8) -> str | None:
    """The attributes and keys that lead from `value` to `target`, for an error message."""
    if value is target:
        return path
    members: Any
    if isinstance(value, nn.Module):
        members = vars(value) | dict(value.named_parameters()) | dict(value.named_children())
        members = {name: part for name, part in members.items() if name not in TORCH_ATTRIBUTES}
    else:
        members = dict(enumerate(value)) if isinstance(value, list | tuple) else _members(value)
    parts = (value if isinstance(value, dict) else members or {}).items() if depth else ()
    paths = (path_to(target, part, f"{path}.{name}", depth - 1) for name, part in parts)
    return next(filter(None, paths), None)


def _user_layers(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The user's layers, and all layers inside them."""
    roots: list[str] = []
    for path, layer in network.named_modules():
        package = type(layer).__module__.partition(".")[0]
        if package not in ("batchers", "torch"):
            roots.append(f"{path}." if path else "")
        if package != "batchers" and f"{path}.".startswith(tuple(roots)):
            yield path, layer


def _members(value: Any) -> dict[str, Any] | None:
    """The attributes of an instance of a user's class, or the networks and tensors in a closure."""
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value).nonlocals.items()
        return {k: v for k, v in captured if isinstance(v, nn.Module | Tensor)} or None
    is_plain = isinstance(value, types.SimpleNamespace) or is_user_code(type(value))
    if dataclasses.is_dataclass(value) and is_plain:
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value)) if is_plain and hasattr(value, "__dict__") else None


def _restore_members(owner: Any, saved: Mapping[str, Snapshot]) -> None:
    captured = _members(owner) or {} if inspect.isfunction(owner) else None
    for name, state in saved.items():
        old = getattr(owner, name, None) if captured is None else captured.get(name)
        new = restored(old, state)
        is_same = new is old or (type(new) is type(old) and type(new) in _SCALARS and new == old)
        if captured is None and not is_same:
            set_attribute: Any = setattr if isinstance(owner, nn.Module) else object.__setattr__
            set_attribute(owner, name, new)  # a frozen dataclass rejects plain setattr


@torch.no_grad()
def _restored_tensor(value: Any, saved: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return saved.clone()
    if value.shape != saved.shape or not value.is_leaf:
        return saved.to(value.device, copy=True)
    if not value.equal(saved.to(value)):  # an expanded constant could not be written to
        value.copy_(saved)
    return value


def _restored_sequence(value: Any, kind: str, saved: list[Snapshot]) -> Any:
    old = list(value) if isinstance(value, _SEQUENCES[kind]) else []
    parts = [restored(old[i] if i < len(old) else None, part) for i, part in enumerate(saved)]
    if not isinstance(value, _SEQUENCES[kind]):
        return _SEQUENCES[kind](parts)
    if isinstance(value, tuple):
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    value.clear()
    (value.update if isinstance(value, set) else value.extend)(parts)
    return value


def _updated_mapping(mapping: Any, items: dict[Any, Any]) -> Any:
    """Write `items` into `mapping`, unless it is read-only."""
    for key, part in items.items() if hasattr(mapping, "__setitem__") else ():
        mapping[key] = part
    return mapping


def _array_kind(value: Any) -> str:
    return "array" if isinstance(value, np.ndarray) else "number"


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
