"""Lists everything inside an object by path, to detect changes and apply them to a copy."""

import argparse
import contextlib
import enum
import functools
import itertools
import logging
import numbers
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ..data.arrays import Array
from ..data.dict_tensor import DictTensor

Path = tuple[Any, ...]  # attribute names, keys and indices

MISSING: Any = type("Missing", (), {})()
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl"}
# Dict keys of these types mean the same in every process.
_KEY_TYPES = (str, numbers.Number, tuple, enum.Enum, types.NoneType)
# These only serve the learner, or say which device the agent is on. Changes to them need not reach
# a worker.
_IGNORED = (
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    torch.device,
    logging.Logger,
    weakref.ref,
)


class View(NamedTuple):
    """The position of a tensor that is a view of the weight `name`."""

    name: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, weights: Mapping[str, Tensor]) -> Tensor:
        """The same view, taken of these `weights`."""
        base = weights[self.name]
        return base.as_strided(self.size, self.stride, int(base.storage_offset()) + self.offset)


class Part(NamedTuple):
    """One value in a snapshot.

    Attributes:
        value: the object itself.
        form: the aspects that cannot be changed in a worker's copy, such as a shape, a type or the
            text of a string.
        content: the aspect that can: the value of a number or an array. Otherwise `None`.
    """

    value: Any
    form: Any
    content: Any = None


class Snapshot:
    """The parts of `root` at one moment, by path. A container comes before its contents.

    Args:
        root: an agent, or any other object.
        weights: the `state_dict(keep_vars=True)`. The contents of its tensors are not recorded.
        skipped: the paths whose contents are not recorded.
    """

    def __init__(
        self, root: Any, weights: Mapping[str, Any], skipped: Container[Path] = ()
    ) -> None:
        self.root = root
        self.parts: dict[Path, Part] = {}
        self._weights = weights
        self._names = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
        self._arrays: list[Part] = []
        self._live: list[Iterable[Any]] = []
        paths: dict[int, Path] = {}
        queue: deque[tuple[Path, Any]] = deque([((), root)])
        while queue:
            path, value = queue.popleft()
            if value is None or isinstance(value, numbers.Number | np.bool_):
                part = Part(value, (), repr(value))
            elif path in skipped:
                part = Part(value, "skipped")
            elif isinstance(value, _IGNORED) or (path and path[-1] == "device"):
                continue
            elif isinstance(value, str | bytes):
                part = Part(value, ("text", value))
            elif is_array(value):
                part = self._array(value)
            elif id(value) in paths and not isinstance(value, tuple | types.FunctionType):
                part = Part(value, ("alias", paths[id(value)]))
            else:
                part = Part(value, _form(value))
                if id(value) not in paths or isinstance(value, tuple):
                    if (children := self._members(value)) is None:
                        self.parts[path] = Part(value, "opaque")
                        continue
                    paths.setdefault(id(value), path)
                    queue.extend(((*path, key), member) for key, member in children.items())
                    self._live += self._live_views(value)
            self.parts[path] = part
        self._objects = list(itertools.chain.from_iterable(self._live))

    def is_current(self) -> bool:
        """Whether nothing has changed since the snapshot. Much faster than taking a new one."""
        objects = list(itertools.chain.from_iterable(self._live))
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and all(part.content == self._content(part.value) for part in self._arrays)
        )

    def changes_since(self, earlier: "Snapshot") -> Iterator[Path]:
        """The paths that have been added, removed or changed since `earlier`."""
        same_root = self.root is earlier.root
        for path, part in self.parts.items():
            if not same_part(earlier.parts.get(path), part, same_root):
                yield path
        for path, part in earlier.parts.items():
            if path not in self.parts and part.value is not None:
                yield path

    def _members(self, value: Any) -> dict[Any, Any] | None:
        return members(value)

    def _live_views(self, value: Any) -> list[Iterable[Any]]:
        return live_views(value)

    def _content(self, array: Array | Tensor) -> Any:
        return array.dtype, array.shape, bytes_of(array).tobytes()

    def _array(self, value: Array | Tensor) -> Part:
        if id(value) in self._names:
            return Part(value, ("weight", self._names[id(value)], tuple(value.shape)))
        if isinstance(value, Tensor) and (view := _as_view(value, self._weights)):
            return Part(value, view)
        self._arrays.append(Part(value, tuple(value.shape), self._content(value)))
        return self._arrays[-1]


def same_part(old: Part | None, new: Part | None, same_root: bool = True) -> bool:
    """Whether two parts would make an agent act in the same way."""
    if old is None or new is None:
        return old is new
    if old.form != new.form or old.content != new.content:
        return False
    return old.form not in ("opaque", "function") or _equivalent(old.value, new.value, same_root)


def members(value: Any) -> dict[Any, Any] | None:
    """The contents of `value` by attribute name, key or index, or `None` if it is opaque."""
    if isinstance(value, nn.Module):
        children: dict[str, Any] = {
            **dict(value._modules.items()),
            **dict(value._parameters.items()),
        }
        children |= dict(value._buffers.items())
        attributes = {
            name: part for name, part in vars(value).items() if name not in _MODULE_INTERNALS
        }
        if type(value).__module__.startswith("torch.jit."):
            return children
        return _class_values(type(value)) | children | attributes
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(list(value)))
    if isinstance(value, dict | DictTensor) or _package(value) in ("omegaconf", "ml_collections"):
        return {key: part for key, part in _items(value) if isinstance(key, _KEY_TYPES)}
    if isinstance(value, set):
        return {}
    # Only the modules and tensors count, since `closures.py` gives a copy its own of those.
    if isinstance(value, types.FunctionType):
        children = {k: v for k, v in closure_of(value).items() if isinstance(v, nn.Module | Tensor)}
        if any(isinstance(default, nn.Module | Tensor) for default in value.__defaults__ or ()):
            children["__defaults__"] = value.__defaults__
        return children
    if isinstance(value, type | enum.Enum | gym.Space | gym.Env):
        return None
    if _package(value) in _OPAQUE_PACKAGES and not isinstance(value, NAMESPACES):
        return None
    slots = [
        name
        for kind in type(value).__mro__
        for name, slot in vars(kind).items()
        if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(kind)
    ]
    attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    if not attributes and not hasattr(value, "__dict__"):
        return None
    return _class_values(type(value)) | attributes | getattr(value, "__dict__", {})


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The values of the closure variables of `function`, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def get(container: Any, path: Path) -> Any:
    """The value at `path` in `container`, or `MISSING`."""
    for key in path:
        try:
            if isinstance(container, types.FunctionType) and key in container.__code__.co_freevars:
                container = closure_of(container)[key]
            elif isinstance(container, type):
                container = vars(container)[key]
            elif isinstance(container, Mapping):
                container = container.get(key, MISSING)
            elif isinstance(key, int) and _is_sequence(container):
                container = container[key]
            else:
                container = getattr(container, key)
        except (AttributeError, LookupError, TypeError):
            return MISSING
    return container


def put(container: Any, path: Path, value: Any) -> Any:
    """Set the value at `path`. Returns `container`, or a changed copy if it is immutable."""
    key, old = path[0], get(container, path[:1])
    if len(path) > 1:
        value = put(old, path[1:], value)
    elif isinstance(old, Tensor) and isinstance(value, Tensor):
        is_buffer = isinstance(container, nn.Module) and key in container._buffers
        if is_buffer or isinstance(old, nn.Parameter) or isinstance(container, types.FunctionType):
            # In place, because a graph reads this memory, and other objects may share it.
            _overwrite(old, value)
            return container
        value = value.to(old.device)
    if value is old:
        return container
    if isinstance(container, tuple):
        items = [*container[:key], value, *container[key + 1 :]]
        return getattr(container, "_make", type(container))(items)
    if isinstance(container, functools.partial):
        parts = {
            "func": container.func,
            "args": container.args,
            "keywords": container.keywords,
            key: value,
        }
        return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
    if isinstance(container, types.FunctionType) and key in container.__code__.co_freevars:
        index = container.__code__.co_freevars.index(key)
        (container.__closure__ or ())[index].cell_contents = value
    elif isinstance(container, Mapping) or (isinstance(key, int) and _is_sequence(container)):
        operator.setitem(container, key, value)
    elif isinstance(container, type | nn.Module):
        setattr(container, key, value)
    else:
        object.__setattr__(container, key, value)  # this also works on a frozen dataclass
    return container


def dotted(path: Path) -> str:
    """`path` for a message, as in "config.epsilon"."""
    return ".".join(map(str, path))


def is_array(value: Any) -> bool:
    """Whether `value` is an array or a tensor whose numbers can be read."""
    if isinstance(value, Tensor):
        unusual = value.is_meta or value.is_quantized or value.is_nested
        return value.layout == torch.strided and not unusual and not nn.parameter.is_lazy(value)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def bytes_of(array: Array | Tensor) -> Array:
    """The bytes of `array` as uint8, without a copy if it is contiguous and on the CPU."""
    if isinstance(array, Tensor):
        flat = array.detach().cpu().resolve_conj().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class LazyIterable:
    """An iterable that calls `get_items` each time that it is iterated."""

    def __init__(self, get_items: Callable[[], Iterable[Any]]) -> None:
        self._get_items = get_items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._get_items())


_OPAQUE_PACKAGES = {*sys.stdlib_module_names, "numpy", "pandas", "scipy"}


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__getitem__")


def _items(container: Any) -> list[tuple[Any, Any]]:
    if hasattr(container, "items"):
        return list(container.items())
    return list(enumerate(container))


def _class_values(kind: type) -> dict[str, Any]:
    """The class attributes that are numbers or `None`, which an instance inherits."""
    values: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        if not str(base.__module__).startswith(("torch.", "batchers.")):
            for name, value in vars(base).items():
                if (value is None or isinstance(value, numbers.Number)) and name[:2] != "__":
                    values[name] = value
    return values


def _form(value: Any) -> Any:
    if isinstance(value, nn.Module):
        n_hooks = len(value._forward_hooks) + len(value._forward_pre_hooks)
        return type(value).__qualname__, getattr(type(value).forward, "__code__", None), n_hooks
    if isinstance(value, list | tuple | deque):
        return "sequence", len(value)
    if isinstance(value, set):
        return "set", frozenset(value)
    return "function" if isinstance(value, types.FunctionType) else type(value).__qualname__


def live_views(value: Any) -> list[Iterable[Any]]:
    """Iterables that yield the current contents of `value` whenever they are iterated."""
    if isinstance(value, nn.Module):
        tables = value._modules, value._parameters, value._buffers
        hooks = value._forward_hooks, value._forward_pre_hooks
        return [table.values() for table in (vars(value), *tables, *hooks)]
    if isinstance(value, list | deque | set):
        return [value, [value]]  # the second marks where the first ends
    if isinstance(value, dict):
        return [value.keys(), value.values()]
    if isinstance(value, tuple):
        return []
    if isinstance(value, NAMESPACES):
        return [vars(value).values()]
    return [LazyIterable(lambda: (members(value) or {}).values())]


def _equivalent(a: Any, b: Any, same_root: bool, depth: int = 0) -> bool:
    """Whether `b` behaves like `a`, for values that cannot be changed in a worker's copy."""
    if a is b or depth > 8:
        return True
    if isinstance(a, nn.Module | Tensor) or _package(a) == "__main__":
        return type(a) is type(b)  # in a closure, this is usually the agent or a part of it
    if type(a) is not type(b):
        return False
    if isinstance(a, types.FunctionType | types.MethodType | functools.partial | dict):
        a, b = _components(a), _components(b)
    if isinstance(a, list | tuple):
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) and all(_equivalent(*p, same_root, depth + 1) for p in pairs)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if type(a).__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
        return bool(np.all(a == b))
    # Two distinct objects, such as random number generators, are expected if they belong to
    # different instances of the agent. Within one instance, they mean that the object was replaced.
    return not (same_root or callable(a) or isinstance(a, enum.Enum | types.ModuleType))


def _components(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure_of(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return list(value.items())


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype) and 0 not in tensor.stride():
        tensor.detach().copy_(values)
    else:  # the tensor is an expanded view, or `forward` has replaced it with a different one
        with torch.inference_mode(False):
            tensor.data = values.detach().to(tensor.device, copy=True)


def _as_view(tensor: Tensor, weights: Mapping[str, Any]) -> View | None:
    start = tensor.data_ptr()
    for name, weight in weights.items():
        if is_array(weight) and weight.dtype == tensor.dtype and weight.is_contiguous():
            offset = (start - weight.data_ptr()) // weight.element_size()
            if tensor.device == weight.device and 0 <= offset < weight.numel():
                return View(name, tuple(tensor.shape), tensor.stride(), offset)
    return None
