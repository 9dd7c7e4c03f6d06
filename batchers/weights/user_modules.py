"""Makes the user's modules in a worker process match the caller's, or raises an error.

A worker imports modules from scratch. Left alone, it would miss an assignment such as `my_env.SCALE
= 5`, compute its own `START = time.time()`, and run a file that was edited after the caller
imported it. It would then silently play a different environment or agent. So plain values (numbers,
strings, arrays, and containers of them) are sent to the worker, and set as each module is imported.
Code cannot be sent in this way, so it is compared instead.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.abc
import inspect
import itertools
import numbers
import operator
import os
import pickle
import sys
import types
import uuid
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from .bytecode import functions_in, is_local, is_user_module, names_in
from .snapshot import (
    MISSING,
    NAMESPACES,
    LazyIterable,
    Path,
    bytes_of,
    closure_of,
    dotted,
    get,
    is_array,
    live_views,
    members,
    put,
)

LARGEST = 2**24  # the size in bytes up to which a value is sent; a larger one is only compared
_PROCESS_ID = uuid.uuid4()
_SCALARS = {types.NoneType, bool, int, float, str, bytes}


class Entry(NamedTuple):
    """What the caller has at one path in a module."""

    kind: Literal["value", "large", "code", "object"]
    fingerprint: Any
    pickled: bytes = b""  # only if `kind` is "value"
    identity: int = 0  # the `id` of a mutable value, so that aliases of one list stay aliases


class Sources(importlib.abc.MetaPathFinder):
    """A description of the caller's modules, which also acts as an import hook in a worker.

    It covers the user's own modules, and those that define a layer of `agent` or any environment.
    """

    def __init__(self, agent: nn.Module) -> None:
        classes = [*map(type, agent.modules()), *_subclasses(gym.Env)]
        defining = {kind.__module__ for kind in classes}
        self._process_id = _PROCESS_ID
        self._files: dict[str, Any] = {}
        # Each module's entries, pickled separately because a worker imports few of the modules.
        self._pickled: dict[str, bytes] = {}
        for name, module in list(sys.modules.items()):
            is_module = isinstance(module, types.ModuleType) and name == vars(module).get(
                "__name__"
            )
            if is_module and not _is_framework(name) and (name in defining or is_local(module)):
                self._pickled[name] = _record_of(module).pickled
                self._files[name] = vars(module).get("__file__")
        # In a worker: the values set so far, by the caller's `id`.
        self._values: dict[int, Any] = {}
        self._started, self._depth, self._unchecked = False, 0, list[str]()

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        """In a worker, wrap the first imports in this. It gives modules the caller's values.

        The import hook stays installed after the block, so later imports get those values too.
        """
        if self._process_id == _PROCESS_ID:
            self._pickled = {}  # this is the caller's process, so its modules already match
        else:
            sys.meta_path.insert(0, self)
        for name in self._imported():
            self._set_values(name)
        yield
        for name in self._imported():  # again, since one module's import may change another
            self._set_values(name)

    def require_same_code(self) -> None:
        """In a worker, raise `ValueError` if a module differs. Later imports are checked too."""
        self._started = True
        for name in self._imported():
            self._compare(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        """The import hook: makes the caller's modules load through `_execute`."""
        for finder in sys.meta_path if name in self._pickled else ():
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                if isinstance(loader := spec.loader, SourceFileLoader):
                    vars(loader)["exec_module"] = functools.partial(self._execute, loader)
                return spec
        return None

    def _execute(self, loader: SourceFileLoader, module: types.ModuleType) -> None:
        del loader.exec_module
        self._depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._depth -= 1
        # This fails if a value's class is in a module that is still being imported. The loop below
        # tries again after the outermost import.
        with contextlib.suppress(AttributeError, ImportError):
            self._set_values(loader.name)
        self._unchecked.append(loader.name)
        while self._unchecked and not self._depth:
            self._set_values(name := self._unchecked.pop())
            if self._started:
                self._compare(name)

    def _imported(self) -> list[str]:
        return [name for name in self._pickled if name in sys.modules]

    def _set_values(self, name: str) -> None:
        module, entries = sys.modules[name], pickle.loads(self._pickled[name])
        moved = vars(module).get("__file__") != self._files[name]
        skipped: set[Path] = {(flag,) for flag in _initialisation_flags(module)}
        for path, entry in entries.items():
            local = get(module, path)
            if path in skipped or path[:-1] in skipped:
                skipped.add(path)
            elif entry.kind != "value":
                if entry.kind == "large" or not _same_kind(entry, local):
                    skipped.add(path)
            # On another machine, keep a file path that exists here if the caller's does not.
            elif not (
                moved
                and _is_existing_path(local)
                and not _is_existing_path(pickle.loads(entry.pickled))
            ):
                self._set_value(module, path, entry, local)

    def _set_value(self, module: types.ModuleType, path: Path, entry: Entry, local: Any) -> None:
        value = self._values.get(entry.identity, local) if entry.identity else local
        if _fingerprint(value) != entry.fingerprint:
            value = pickle.loads(entry.pickled)
        self._values[entry.identity] = value
        if value is not local:
            put(module, path, value)

    def _compare(self, name: str) -> None:
        module = sys.modules[name]
        entries, written = pickle.loads(self._pickled[name]), set[str]()
        for code in _code_of(module):
            written |= names_in(code).shared
        differing = []
        for path, entry in entries.items():
            local = get(module, path)
            if entry.kind == "value" or any(path[:end] in differing for end in range(len(path))):
                continue
            if local is MISSING and not isinstance(get(module, path[:-1]), type):
                continue  # no code in this process can be using it
            if path[0] in written and (entry.kind != "code" or len(path) > 1):
                continue  # a cache or a registry, which each process fills for itself
            if not _matches(entry, local):
                differing.append(path)
        if differing:
            raise ValueError(
                f"The module {name} is not the same in the workers as in this program: "
                f"{', '.join(map(dotted, differing[:5]))} differs. Workers import the module "
                f"again, and are sent only its plain values, of up to {LARGEST >> 20} MB each. If "
                "you edited the file, restart this program, or reload the module and recreate the "
                "agent. If you replaced a function or an object at run time, do that inside the "
                "env function, or pass it as an argument of the environment or the agent."
            )


def _is_framework(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "gymnasium":
        return not name.startswith("gymnasium.envs.") or name.endswith(".registration")
    return package in ("__main__", "batchers", "torch")


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


class _ModuleRecord:
    """The entries of one module. They are cached between batchers until the module changes."""

    def __init__(self, module: types.ModuleType) -> None:
        self.module, self._seen = module, set[int]()
        self._live: list[Iterable[Any]] = []
        self._functions: list[types.FunctionType] = []
        self._values: list[tuple[Any, Any]] = []  # the plain values that can change in place
        self.pickled = pickle.dumps(dict(self._entries(module, ())))
        self._objects = self._current_objects()

    def _entries(self, container: Any, path: Path) -> Iterator[tuple[Path, Entry]]:
        self._seen.add(id(container))
        children = _members(container, self.module.__name__)
        if isinstance(container, types.ModuleType | type):
            self._live.append(vars(container).values())
        elif isinstance(container, types.FunctionType):
            self._functions.append(container)
            if container.__closure__:
                self._live.append(LazyIterable(lambda: closure_of(container).values()))
        elif children:
            self._live += live_views(container)
        for key, value in children.items():
            if isinstance(value, types.ModuleType):
                continue
            entry = _entry(value)
            yield (*path, key), entry
            if entry.kind in ("value", "large"):
                self._values += [] if type(value) in _SCALARS else [(value, entry.fingerprint)]
            elif id(value) not in self._seen and len(path) < 12:
                yield from self._entries(value, (*path, key))

    def _current_objects(self) -> list[Any]:
        parts = map(operator.attrgetter("__code__", "__defaults__"), self._functions)
        return list(itertools.chain(*self._live, *parts))

    def is_current(self) -> bool:
        objects = self._current_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and all(_fingerprint(value) == fingerprint for value, fingerprint in self._values)
        )


_records: dict[str, _ModuleRecord] = {}  # by the module's name


def _record_of(module: types.ModuleType) -> _ModuleRecord:
    record = _records.get(module.__name__)
    if record is None or record.module is not module or not record.is_current():
        record = _records[module.__name__] = _ModuleRecord(module)
    return record


def _entry(value: Any) -> Entry:
    if (fingerprint := _fingerprint(value)) is None:
        return Entry("code" if _is_code(value) else "object", _description(value))
    if fingerprint[1] > LARGEST:
        return Entry("large", fingerprint)
    sent = value.detach().cpu() if isinstance(value, Tensor) else value
    is_mutable = type(value).__hash__ is None
    return Entry("value", fingerprint, cloudpickle.dumps(sent), id(value) if is_mutable else 0)


def _members(value: Any, module: str) -> dict[Any, Any]:
    """The contents of `value`, unless it is a class or function of a module other than `module`."""
    if isinstance(value, types.ModuleType | type):
        if isinstance(value, type) and value.__module__ != module:
            return {}
        return {
            name: part
            for name, part in list(vars(value).items())
            if not (name.startswith("_") and name.endswith("_")) or inspect.isfunction(part)
        }
    if isinstance(value, types.FunctionType):
        if value.__module__ != module:
            return {}
        defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        return closure_of(value) | {name: part for name, part in defaults.items() if part}
    if isinstance(value, staticmethod | classmethod):
        return {"__func__": value.__func__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, (list, tuple, dict, nn.Module, *NAMESPACES)) or is_user_module(
        type(value).__module__
    ):
        return members(value) or {}
    return {}


def _is_code(value: Any) -> bool:
    wrapped = next(functions_in(value), None)
    return wrapped is not None or inspect.isroutine(value) or isinstance(value, type | np.ufunc)


def _description(value: Any) -> list[tuple[Any, str | None]]:
    """The name of each function or class that `value` is made of, with a hash of its code."""
    if functions := list(functions_in(value)):
        return [
            (
                f.__code__.co_qualname,
                _code_hash(f.__code__) if _has_original_bytecode(f.__globals__) else None,
            )
            for f in functions
        ]
    if isinstance(value, type):
        methods = sorted(name for name, part in vars(value).items() if inspect.isfunction(part))
        return [(([kind.__qualname__ for kind in value.__mro__], methods), None)]
    if isinstance(value, list | tuple):
        return [(len(value), None)]
    return [(getattr(value, "__name__", "") if _is_code(value) else type(value).__qualname__, None)]


def _same_kind(entry: Entry, local: Any) -> bool:
    """Whether `local` has the structure of the caller's object, so that values can be set in it."""
    return [name for name, _ in _description(local)] == [name for name, _ in entry.fingerprint]


def _matches(entry: Entry, local: Any) -> bool:
    if entry.kind == "large":
        return bool(_fingerprint(local) == entry.fingerprint)
    description = _description(local)
    return len(description) == len(entry.fingerprint) and all(
        name == other_name and (code == other_code or None in (code, other_code))
        for (name, code), (other_name, other_code) in zip(
            description, entry.fingerprint, strict=True
        )
    )


def _has_original_bytecode(namespace: dict[str, Any]) -> bool:
    """Whether a module was loaded normally. An import hook, such as pytest's, rewrites code."""
    return isinstance(namespace.get("__loader__"), SourceFileLoader | type | None)


@functools.lru_cache(4096)
def _code_hash(code: types.CodeType) -> str:
    constants = [
        _code_hash(part) if isinstance(part, types.CodeType) else _fingerprint(part)
        for part in code.co_consts
    ]
    text = repr((code.co_code, code.co_names, code.co_varnames, constants))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _initialisation_flags(module: types.ModuleType) -> Iterator[str]:
    """The names of flags as in `if not ready: start(); ready = True`.

    Such a flag describes its own process, so a worker must not get the caller's value.
    """
    for code in _code_of(module):
        if any(constant is True for constant in code.co_consts):
            names = names_in(code)
            flags = names.variables & names.shared
            yield from (name for name in flags if isinstance(vars(module).get(name), bool))


def _code_of(module: types.ModuleType) -> Iterator[types.CodeType]:
    """The code of each function and method that `module` defines."""
    for value in list(vars(module).values()):
        is_own_class = isinstance(value, type) and value.__module__ == module.__name__
        for part in list(vars(value).values()) if is_own_class else [value]:
            for function in functions_in(part):
                if function.__globals__ is vars(module):
                    yield function.__code__


def _is_existing_path(value: Any) -> bool:
    return isinstance(value, str | PurePath) and os.path.isabs(value) and os.path.exists(value)


def _fingerprint(value: Any) -> tuple[bytes, int] | None:
    """A hash that is the same in every process, and a size. `None` unless `value` is plain."""
    digest, size = hashlib.sha256(), 0
    try:
        for chunk in _byte_chunks(value, 0):
            digest.update(chunk)
            size += len(chunk)
    except TypeError:
        return None
    return digest.digest()[:16], size


def _byte_chunks(value: Any, depth: int) -> Iterator[Any]:
    """The bytes that identify a plain value. Raises `TypeError` for any other value."""
    simple = numbers.Number | np.generic | enum.Enum | PurePath | range | torch.dtype | torch.device
    if type(value) in _SCALARS or isinstance(value, simple | np.dtype):
        yield ascii(value).encode()
        return
    yield type(value).__qualname__.encode()
    parts: Iterable[Any]
    if is_array(value):
        yield f"{value.dtype}{value.shape}".encode()
        yield bytes_of(value)
        return
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, dict):
        parts = list(value), list(value.values())
    elif isinstance(value, gym.Space):
        parts = [{k: v for k, v in vars(value).items() if k != "_np_random"}]
    elif isinstance(value, NAMESPACES) or (
        dataclasses.is_dataclass(type(value)) and is_user_module(type(value).__module__)
    ):
        parts = [members(value)]
    else:
        raise TypeError
    if set(map(type, parts)) <= _SCALARS:
        yield ascii(list(parts)).encode()
    elif depth > 16:
        raise TypeError
    else:
        for part in parts:
            yield from _byte_chunks(part, depth + 1)
            yield b","
