"""Finds the attributes and global variables that code reads and writes, from its bytecode.

The analysis matches names only. It runs none of the code, and needs no source file.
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


def is_user_module(name: str | None) -> bool:
    """Whether the module with this name is the user's: a script, a notebook or a local file."""
    if str(name).partition(".")[0] == "batchers":
        return False
    module = sys.modules.get(str(name))
    return module is None or name == "__main__" or is_local(module)


class Names(NamedTuple):
    """The names that a function uses, including those in its nested functions."""

    variables: set[str]  # the global variables that it loads
    read: set[str]  # attributes that it loads (except for `+=`), and its string constants
    written: set[str]  # the attributes and variables that it assigns, or changes in place
    shared: set[str]  # `written`, without attributes that it only sets as `self.name = ...`


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    """The names that `code` reads and writes."""
    names = Names(set(), set(), set(), set())
    # In `self.cache[key] = x`, the store instruction has no name. But it starts at the same source
    # position as the expression `self.cache`. So this maps each position to the last name that was
    # loaded by an expression starting there.
    targets: dict[tuple[Any, Any], str] = {}
    aliases: dict[str, str] = {}  # local names for attributes, as in `cache = self.cache`
    last, previous = "", None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        span = instruction.positions
        position = (span.lineno, span.col_offset) if span else (0, 0)
        loaded = ""
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if last and (name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))):
                names.shared.add(last)
            if not (previous and previous.opname == "COPY"):
                names.read.add(name)
            loaded = name
        elif operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.variables.add(loaded := name)
        elif operation.startswith("LOAD_FAST") and isinstance(name, str):
            loaded = aliases.get(name, "")
        elif operation == "STORE_FAST" and last:
            aliases[name] = last
        elif operation in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            loads = previous.argval if previous and operation == "STORE_ATTR" else None
            on_self = (loads[-1] if isinstance(loads, tuple) and loads else loads) == "self"
            (names.written if on_self else names.shared).add(name)
        elif operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") and position in targets:
            names.shared.add(targets[position])
        elif operation == "LOAD_CONST" and isinstance(name, str):
            is_set = last in ("register_buffer", "setattr") or "setattr" in names.variables
            (names.shared if is_set else names.read).add(name)
        if loaded:
            targets[position] = loaded
        last, previous = loaded, instruction
    names.written.update(names.shared)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for outer_names, inner_names in zip(names, names_in(inner), strict=True):
                outer_names.update(inner_names)
    return names


def functions_in(value: Any) -> Iterator[types.FunctionType]:
    """The functions that calling `value` runs: `value` itself, and any that it wraps."""
    for _ in range(16):  # bounded, because a mock object can be unwrapped forever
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
    """The names used by all code that is reachable from the methods `entries` of some `values`.

    The `values` are objects or classes.

    Attributes:
        read: the union of `Names.read` over all reachable functions.
        written: the union of `Names.written` over them.
        shared: the names in `written` that may refer to a global variable, or to a part of one.
        variables: a getter for each global variable, class attribute and closure variable that the
            functions read and do not write. The keys are dotted names, for error messages.
    """

    def __init__(self, values: Iterable[Any], entries: Iterable[str]) -> None:
        self.read: set[str] = {*entries, "__call__", "__getitem__", "__getattr__"}
        self.written: set[str] = set()
        self.shared: set[str] = set()
        self._variables: dict[str, tuple[str, Callable[[], Any]]] = {}
        self._namespaces: dict[str, Mapping[str, Any]] = {}  # of classes and modules
        self._followed: dict[int, Any] = {}
        values = list(values)
        self._root_ids = set(map(id, values))
        classes = [value if isinstance(value, type) else type(value) for value in values]
        self._classes = {kind.__qualname__ for cls in set(classes) for kind in cls.__mro__}
        for value in values:
            self._follow(value)
        count = -1  # follow names until a pass finds nothing new
        while count != (count := len(self._followed) + len(self._variables) + len(self.read)):
            for owner, namespace in list(self._namespaces.items()):
                for name in self.read.intersection(namespace):
                    self._add_variable(owner, name, functools.partial(namespace.get, name))
        self.variables = {
            label: getter
            for label, (name, getter) in sorted(self._variables.items())
            if name not in self.shared and not label.startswith("batchers.")
        }

    def _add_variable(self, owner: str, name: str, getter: Callable[[], Any]) -> None:
        self._variables[f"{owner}.{name}"] = name, getter
        value = getter()
        kinds = types.FunctionType | type
        if (
            not isinstance(value, kinds)
            or is_user_module(value.__module__)
            or owner in self._namespaces
        ):
            self._follow(value)

    def _follow(self, value: Any) -> None:
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        for function in functions_in(value):
            self._scan_function(function)
        if isinstance(value, types.ModuleType):
            if is_local(value) and is_user_module(value.__name__):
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

    def _scan_function(self, function: types.FunctionType) -> None:
        if str(function.__globals__.get("__name__")).startswith("torch."):
            return
        names, scope = names_in(function.__code__), function.__globals__
        self.read |= names.read
        self.written |= names.written
        is_own_method = function.__qualname__.rpartition(".")[0] in self._classes
        self.shared |= names.shared if is_own_method else names.written
        for name in names.variables.intersection(scope) - set(function.__code__.co_freevars):
            self._add_variable(str(scope.get("__name__")), name, functools.partial(scope.get, name))
        owner = f"{function.__module__}.{function.__qualname__}"
        for name, value in closure_of(function).items():
            is_part = id(function) in self._root_ids and isinstance(value, nn.Module | Tensor)
            if not is_part and id(value) not in self._root_ids and value is not MISSING:
                self._add_variable(owner, name, functools.partial(get, function, (name,)))
