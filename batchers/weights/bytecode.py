"""Reads from bytecode which attributes and global variables some code reads, and which it writes.

It goes by names alone, so it runs nothing, and needs no source file.
"""

import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .snapshot import MISSING, closure_of, get

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert"),
    *("move_to_end", "pop", "popitem", "popleft", "remove", "setdefault", "sort", "update"),
}


def is_local(module: types.ModuleType) -> bool:
    """Whether `module` is a Python file outside the standard library and the installed packages."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY):
        return False
    return "site-packages" not in file and "dist-packages" not in file


def is_users(name: str | None) -> bool:
    """Whether the module of this name is a script, a notebook or a file of the user's."""
    if str(name).partition(".")[0] == "batchers":
        return False
    module = sys.modules.get(str(name))
    return module is None or name == "__main__" or is_local(module)


class Names(NamedTuple):
    """The names in one function, and in the functions inside it."""

    variables: set[str]  # the global variables that it loads
    read: set[str]  # the attributes that it loads other than for `+=`, and its constant strings
    written: set[str]  # the attributes and variables that it assigns, or changes in place
    shared: set[str]  # the same without the attributes that it only sets as `self.name = ...`


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    """What `code` names."""
    names = Names(set(), set(), set(), set())
    # In `self.cache[key] = x` and `self.cache.append(x)`, the target is the expression that starts
    # at the same place in the source. This holds the last name in each such expression.
    targets: dict[tuple[Any, Any], str] = {}
    aliases: dict[str, str] = {}  # `cache = self.cache`
    last, before = "", None
    for step in dis.get_instructions(code):
        operation, name = step.opname, step.argval
        place = (step.positions.lineno, step.positions.col_offset) if step.positions else (0, 0)
        loaded = ""
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if last and (name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))):
                names.shared.add(last)
            if not (before and before.opname == "COPY"):
                names.read.add(name)
            loaded = name
        elif operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.variables.add(loaded := name)
        elif operation.startswith("LOAD_FAST") and isinstance(name, str):
            loaded = aliases.get(name, "")
        elif operation == "STORE_FAST" and last:
            aliases[name] = last
        elif operation in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            loads = before.argval if before and operation == "STORE_ATTR" else None
            on_self = (loads[-1] if isinstance(loads, tuple) and loads else loads) == "self"
            (names.written if on_self else names.shared).add(name)
        elif operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") and place in targets:
            names.shared.add(targets[place])
        elif operation == "LOAD_CONST" and isinstance(name, str):
            is_set = last in ("register_buffer", "setattr") or "setattr" in names.variables
            (names.shared if is_set else names.read).add(name)
        if loaded:
            targets[place] = loaded
        last, before = loaded, step
    names.written.update(names.shared)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for ours, theirs in zip(names, names_in(inner), strict=True):
                ours.update(theirs)
    return names


def functions_in(value: Any) -> Iterator[types.FunctionType]:
    """The functions that a call of `value` runs: itself, or those that it wraps."""
    for _ in range(16):  # a mock wraps itself for ever
        if isinstance(value, types.FunctionType):
            yield value
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, functools.partial | functools.cached_property):
            value = value.func
        elif isinstance(value, property):
            value = value.fget
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            value = value.__wrapped__
        else:
            return


class Usage:
    """What the methods `entries` of some objects or classes can reach.

    Attributes:
        read: as in `Names`, over all the functions that can be reached.
        written: likewise.
        shared: those of `written` that may be a global variable or a part of one.
        variables: by a name for messages, a getter for each global variable, class attribute and
            variable of an enclosing function that they read, and do not write.
    """

    def __init__(self, values: Iterable[Any], entries: Iterable[str]) -> None:
        self.read: set[str] = {*entries, "__call__", "__getitem__", "__getattr__"}
        self.written: set[str] = set()
        self.shared: set[str] = set()
        self._variables: dict[str, tuple[str, Callable[[], Any]]] = {}
        self._namespaces: dict[str, Mapping[str, Any]] = {}  # of classes and modules
        self._followed: dict[int, Any] = {}
        values = list(values)
        self._own = set(map(id, values))
        classes = [value if isinstance(value, type) else type(value) for value in values]
        self._classes = {kind.__qualname__ for each in set(classes) for kind in each.__mro__}
        for value in values:
            self._follow(value)
        count = -1
        while count != (count := len(self._followed) + len(self._variables) + len(self.read)):
            for owner, namespace in list(self._namespaces.items()):
                for name in self.read.intersection(namespace):
                    self._note(owner, name, functools.partial(namespace.get, name))
        self.variables = {
            label: look
            for label, (name, look) in sorted(self._variables.items())
            if name not in self.shared and not label.startswith("batchers.")
        }

    def _note(self, owner: str, name: str, look: Callable[[], Any]) -> None:
        self._variables[f"{owner}.{name}"] = name, look
        value = look()
        kinds = types.FunctionType | type
        if not isinstance(value, kinds) or is_users(value.__module__) or owner in self._namespaces:
            self._follow(value)

    def _follow(self, value: Any) -> None:
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        for function in functions_in(value):
            self._read(function)
        if isinstance(value, types.ModuleType):
            if is_local(value) and is_users(value.__name__):
                self._namespaces[value.__name__] = vars(value)
            return
        if isinstance(value, nn.Module):
            hooks = *value._forward_pre_hooks.values(), *value._forward_hooks.values()
            for part in (*value.children(), *hooks):
                self._follow(part)
        for kind in (value if isinstance(value, type) else type(value)).__mro__:
            package = str(kind.__module__).partition(".")[0]
            if package not in ("torch", "numpy") and package not in sys.stdlib_module_names:
                self._namespaces[f"{kind.__module__}.{kind.__qualname__}"] = vars(kind)

    def _read(self, function: types.FunctionType) -> None:
        if str(function.__globals__.get("__name__")).startswith("torch."):
            return
        names, scope = names_in(function.__code__), function.__globals__
        self.read |= names.read
        self.written |= names.written
        is_own_method = function.__qualname__.rpartition(".")[0] in self._classes
        self.shared |= names.shared if is_own_method else names.written
        for name in names.variables.intersection(scope) - set(function.__code__.co_freevars):
            self._note(str(scope.get("__name__")), name, functools.partial(scope.get, name))
        owner = f"{function.__module__}.{function.__qualname__}"
        for name, value in closure_of(function).items():
            is_part = id(function) in self._own and isinstance(value, nn.Module | Tensor)
            if not is_part and id(value) not in self._own and value is not MISSING:
                self._note(owner, name, functools.partial(get, function, (name,)))
