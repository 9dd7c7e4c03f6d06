"""Finds and watches the Python values that a traced function reads: its graph's constants.

These are attributes, global variables and closure variables. If one changes after tracing, the
graph no longer computes what the function does. To find them, the function is run once while
`sys.settrace` records which code is executed. The names in that code are then looked up, starting
from the root module and from the globals of the executed code.
"""

import contextlib
import dis
import functools
import itertools
import operator
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)

_LIBRARY = Path(__file__).parents[1]
_NON_USER_FOLDERS = [Path(torch.__file__).parent, Path(np.__file__).parent, _LIBRARY]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_MUTABLE = (Tensor, np.ndarray, list, set, deque, itertools.count, *GENERATORS)
_CODE = (type, types.ModuleType)
_SAMPLE_SIZE = 4096  # only about this many elements of an array or container are compared

Holder = Mapping[Any, Any]
Member = tuple[str, Holder, Any]  # a value's path, the mapping that holds it, and its key there


@functools.cache
def is_user_code(file: str) -> bool:
    """Whether `file` may be the user's: it is not part of Python, torch, NumPy or this library.

    The built-in agents count as the user's code.
    """
    path = Path(file)
    if path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts:
        return False
    ready_made = path.is_relative_to(_LIBRARY / "agents")
    generated = file.startswith(("<frozen", "<eval_with_key>"))
    return ready_made or not (generated or any(map(path.is_relative_to, _NON_USER_FOLDERS)))


@contextlib.contextmanager
def tracing(trace: Callable[..., Any]) -> Iterator[None]:
    """Make `trace` this thread's trace function for a block, then restore any debugger's."""
    debugger = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(debugger)


class Captured:
    """Runs `function` once, and then watches the values that it may have read.

    Args:
        root: the module that the function calls. Its parameters and buffers are a graph's inputs.
        function: the function to run. It takes no arguments.
    """

    def __init__(self, root: nn.Module, function: Callable[[], object]) -> None:
        self._root = root
        self._names: set[str] = {"forward"}  # the attributes and string keys that the code names
        self._globals: dict[tuple[int, str], Holder] = {}
        executed: dict[types.CodeType, Holder] = {}
        with tracing(lambda frame, *_: executed.update({frame.f_code: frame.f_globals})):
            function()
        for code, namespace in executed.items():
            self._collect_names(code, namespace)
        self.remember()

    def values(self) -> dict[str, Any]:
        """Every watched value, by its path. Parameters and buffers are among them."""
        return {path: holder.get(key) for path, holder, key in self._members()}

    def checksums(self) -> dict[str, int]:
        """A checksum of each value except parameters and buffers. It is the same in any process."""
        weights = self._weights()
        return {path: checksum(v) for path, v in self.values().items() if id(v) not in weights}

    def remember(self) -> None:
        """Take the current values as the baseline for `unchanged`."""
        # For speed, the classes and Python modules that merely contain values are left out.
        getters = [functools.partial(holder.get, key) for _, holder, key in self._members()]
        self._getters = [get for get in getters if not isinstance(get(), _CODE)]
        self._objects, weights = [get() for get in self._getters], self._weights()
        self._tensors: list[Any] = [value for value in self._objects if _is_dense(value)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        mutable = [value for value in self._objects if isinstance(value, _MUTABLE)]
        self._mutable = [value for value in mutable if id(value) not in weights]
        self._checksums = list(map(checksum, self._mutable))

    def unchanged(self) -> bool:
        """Quickly check that every value is the same object as before, with the same contents.

        A parameter or a buffer may have new contents, as long as they are in the same memory.
        """
        return (
            all(map(operator.is_, map(operator.call, self._getters), self._objects))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(checksum, self._mutable)) == self._checksums
        )

    def _weights(self) -> set[int]:
        return set(map(id, (*self._root.parameters(), *self._root.buffers())))

    def _collect_names(self, code: types.CodeType, namespace: Holder) -> None:
        is_user = is_user_code(code.co_filename)
        if is_user or str(namespace.get("__name__")).startswith(("torch.nn.modules.", "batchers.")):
            self._names.update(c for c in code.co_consts if isinstance(c, str))
            for instruction in dis.get_instructions(code):
                if instruction.opname.endswith(("_ATTR", "_METHOD")):
                    self._names.add(instruction.argval)
                elif is_user and instruction.opname.endswith("_GLOBAL"):
                    self._globals[id(namespace), instruction.argval] = namespace

    def _members(self) -> Iterator[Member]:
        queue = deque(self._children(self._root, ""))
        for (_, name), namespace in self._globals.items():
            queue.append((f"{namespace.get('__name__')}.{name}", namespace, name))
        seen: dict[int, Any] = {id(self._root): self._root}
        while queue:
            path, holder, key = queue.popleft()
            yield path, holder, key
            if id(value := holder.get(key)) not in seen:
                seen[id(value)] = value
                queue.extend(self._children(value, f"{path}."))

    def _children(self, value: Any, prefix: str) -> Iterator[Member]:
        """The members of `value` that the executed code may have accessed."""
        for holder, keys in self._holders(value):
            yield from ((f"{prefix}{key}", holder, key) for key in keys)

    def _holders(self, value: Any) -> Iterator[tuple[Holder, list[Any]]]:
        if isinstance(value, (*_PLAIN, *GENERATORS, Tensor, np.ndarray)):
            return
        if isinstance(value, dict):
            named = [key for key in value if key in self._names]
            yield value, named or list(value)[:_SAMPLE_SIZE]
        elif isinstance(value, list | tuple):
            indices = [i for i, v in enumerate(value[:_SAMPLE_SIZE]) if not _is_plain(v)]
            yield _SequenceView(value), indices
        elif isinstance(value, types.FunctionType):
            if is_user_code(value.__code__.co_filename):
                yield _FunctionView(value), list(_FunctionView(value))
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield {"__self__": value.__self__}, ["__self__"]
        elif isinstance(value, functools.partial):
            parts = {"func": value.func, "args": value.args, **value.keywords}
            yield parts, list(parts)
        elif isinstance(value, type):
            for kind in filter(_is_user_defined, value.__mro__):
                yield self._named(vars(kind))
        elif not isinstance(value, types.ModuleType) or _is_user_defined(value):
            yield self._named(getattr(value, "__dict__", {}))
            if isinstance(value, nn.Module):
                for registered in (value._modules, value._parameters, value._buffers):
                    yield registered, list(registered)
            if _is_user_defined(type(value)):
                yield {"__class__": type(value)}, ["__class__"]
                # Also watch for a new instance attribute that would shadow a class attribute.
                hidden = [name for name in self._names if _is_plain(getattr(type(value), name, ()))]
                yield getattr(value, "__dict__", {}), sorted(hidden)

    def _named(self, attributes: Holder) -> tuple[Holder, list[Any]]:
        names = [n for n in attributes if n in self._names and n not in _MODULE_INTERNALS]
        return attributes, names


def checksum(value: Any, sample: int | None = _SAMPLE_SIZE) -> int:
    """A number that changes with the contents of `value`. An opaque object gives 0."""
    if _is_dense(value):
        flat = value.detach().reshape(-1)
        step = len(flat) // sample + 1 if sample else 1
        return zlib.crc32(flat[::step].cpu().clone().view(torch.uint8).numpy())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(value.flat[:: value.size // sample + 1 if sample else 1].tobytes())
    if isinstance(value, torch.Generator):
        return checksum(value.get_state(), None)
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        return zlib.crc32(pickle.dumps(value))
    if isinstance(value, list | tuple | deque):
        items = list(filter(_is_plain, itertools.islice(value, _SAMPLE_SIZE)))
        return zlib.crc32(repr((len(value), items)).encode())
    if isinstance(value, set):
        return len(value)
    repr_shows_contents = _is_plain(value) or isinstance(value, itertools.count)
    return zlib.crc32(repr(value).encode()) if repr_shows_contents else 0


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_user_defined(owner: type | types.ModuleType) -> bool:
    """Whether a class or a module is from the user's code, which includes a notebook's."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return isinstance(file, str) and is_user_code(file)


class _MappingView(Mapping[Any, Any]):
    """A base class for reading an object that is not a dict as a mapping."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return len(list(iter(self)))


class _SequenceView(_MappingView):
    def __init__(self, items: list[Any] | tuple[Any, ...]) -> None:
        self._items = items

    def __getitem__(self, index: int) -> Any:
        return self._items[index] if index < len(self._items) else None


class _FunctionView(_MappingView):
    """A function's closure and default arguments."""

    def __init__(self, function: types.FunctionType) -> None:
        names = function.__code__.co_freevars
        self._cells = dict(zip(names, function.__closure__ or (), strict=True))
        self._defaults = {"__defaults__": function.__defaults__, **(function.__kwdefaults__ or {})}

    def __iter__(self) -> Iterator[str]:
        return iter([*self._cells, *self._defaults])

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._defaults[name]
        except ValueError:  # the variable has not been assigned yet
            return None
