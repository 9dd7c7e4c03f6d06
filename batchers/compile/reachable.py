"""Finds the Python values that a function may have read: attributes, globals and closure variables.

While the function runs, `sys.settrace` reports which code is executed. The names in that code are
then looked up, starting from a root object and from the globals of the executed code. This may find
a value that was never read, if it has the same name as one that was.
"""

import contextlib
import dis
import functools
import gc
import itertools
import random
import signal
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
SAMPLE_SIZE = 4096  # only about this many elements of an array or container are compared

_LIBRARY = Path(__file__).parents[1]
_NON_USER_FOLDERS = [Path(torch.__file__).parent, Path(np.__file__).parent, _LIBRARY]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}
# The libraries whose objects hold values that a graph depends on, without our own machinery.
_WATCHED = ("torch.nn.", "torch.distributions.", "torch.optim.lr_", "torch.optim.swa", "batchers.")
_MACHINERY = ("batchers.compile.", "batchers.worker.")
_LOOKUPS_BY_STRING = {"getattr", "hasattr", "setattr", "vars", "attrgetter", "__dict__"}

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


class Reachable:
    """Iterates over the values that the code which has run so far can reach from `root`.

    Attributes:
        code: the executed code of the user and of the libraries that are watched, in order.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self.code: list[types.CodeType] = []
        # Code is keyed by its id, since hashing it is slow. Each comes with the name of its module.
        self._executed: dict[int, tuple[types.CodeType, str]] = {}
        self._globals: dict[tuple[int, str], Holder] = {}
        self._user_names: set[str] = set()  # the attributes that the user's code names
        self._library_names: set[str] = set()
        self._called = {"forward", "__call__", "__wrapped__"}  # attributes that are only called
        self._strings: set[str] = set()  # the strings that the code has used, which may be keys
        self._looking_up: set[int] = set()  # the code that uses `getattr` or the like
        self._takes_all_values = False  # whether the user's code may read a dict without its keys
        self._unnamed: set[Any] = set()  # the attributes that the last iteration passed over

    @contextlib.contextmanager
    def following(self, on_growth: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Add the code that runs in the block. `on_growth` runs before code that reaches more."""

        # A signal handler, such as a profiler's, may interrupt the block without being part of it.
        handlers = {
            id(getattr(signal.getsignal(n), "__code__", None)) for n in signal.valid_signals()
        }

        def on_call(frame: types.FrameType, *_: object) -> Any:
            is_new = id(frame.f_code) not in self._executed and not _is_aside(frame, handlers)
            if is_new and self._add(frame.f_code, frame.f_globals):
                on_growth()
            is_users = is_user_code(frame.f_code.co_filename) and id(frame.f_code) in self._executed
            return on_line if is_users else None

        def on_line(frame: types.FrameType, *_: object) -> Any:
            """A string in a variable may be a key, or an attribute if the code uses `getattr`."""
            strings = {value for value in frame.f_locals.values() if isinstance(value, str)}
            new = strings - self._strings
            self._strings |= strings
            if id(frame.f_code) in self._looking_up:
                new |= strings - self._user_names
                self._user_names |= strings
            if not self._unnamed.isdisjoint(new):
                on_growth()
            return on_line

        collects_garbage = gc.isenabled()
        gc.disable()  # since finalizers would interrupt it too
        try:
            with tracing(on_call):
                yield
        finally:
            if collects_garbage:
                gc.enable()

    def is_ready_made(self) -> bool:
        """Whether none of the user's own code has run, but only the built-in agents'."""
        modules = (name for code, name in self._executed.values() if is_user_code(code.co_filename))
        return all(name.startswith("batchers.") for name in modules)

    def has_executed(self, module: str) -> bool:
        """Whether any code of the module with this name has run."""
        return any(name == module for _, name in self._executed.values())

    def __iter__(self) -> Iterator[Member]:
        self._unnamed = set()
        queue = deque(self._children(self._root, ""))
        for (_, name), namespace in self._globals.items():
            queue.append((f"{namespace.get('__name__')}.{name}", _GlobalsView(namespace), name))
        seen: dict[int, Any] = {id(self._root): self._root}
        while queue:
            path, holder, key = queue.popleft()
            yield path, holder, key
            if id(value := holder.get(key)) not in seen:
                seen[id(value)] = value
                queue.extend(self._children(value, "self." if path == "__self__" else f"{path}."))

    def _add(self, code: types.CodeType, namespace: Holder) -> bool:
        """Collect the names in `code`. Returns whether they may reach further values."""
        is_user, module = is_user_code(code.co_filename), str(namespace.get("__name__"))
        self._executed[id(code)] = code, module
        if not (is_user or (module.startswith(_WATCHED) and not module.startswith(_MACHINERY))):
            return False
        self.code.append(code)
        strings = {constant for constant in code.co_consts if isinstance(constant, str)}
        self._strings |= strings
        has_grown = not self._unnamed.isdisjoint({*code.co_names, *strings})
        if is_user and _LOOKUPS_BY_STRING.intersection(code.co_names):
            self._looking_up.add(id(code))
            self._user_names |= strings
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr:
                self._called.add(name)
                self._takes_all_values |= is_user and name == "values"
            elif instruction.opname in ("DICT_MERGE", "DICT_UPDATE"):  # as in f(**options)
                self._takes_all_values |= is_user
            elif instruction.opname.endswith("_ATTR"):
                (self._user_names if is_user else self._library_names).add(name)
            elif is_user and instruction.opname.endswith("_GLOBAL"):
                is_new = (id(namespace), name) not in self._globals
                is_assigned = instruction.opname != "LOAD_GLOBAL"
                has_grown |= is_assigned or (is_new and _may_hold_state(namespace.get(name)))
                self._globals[id(namespace), name] = namespace
        return has_grown

    def _children(self, value: Any, prefix: str) -> Iterator[Member]:
        """The members of `value` that the executed code may have accessed."""
        for holder, keys in self._holders(value):
            yield from ((f"{prefix}{key}", holder, key) for key in keys)

    def _holders(self, value: Any) -> Iterator[tuple[Holder, list[Any]]]:
        if isinstance(value, (*PLAIN, *GENERATORS, Tensor, np.ndarray)):
            return
        if isinstance(value, dict):
            yield value, self._keys_of(value)
        elif isinstance(value, list | tuple | deque):
            items = enumerate(itertools.islice(value, SAMPLE_SIZE))
            indices = [i for i, item in items if not isinstance(item, PLAIN)]
            yield SequenceView(value), indices
        elif isinstance(value, types.FunctionType):
            if is_user_code(value.__code__.co_filename):
                yield _ClosureView(value), list(value.__code__.co_freevars)
                defaults = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
                yield defaults, [k for k, v in defaults.items() if not isinstance(v, PLAIN)]
            yield vars(value), list(vars(value).keys() & {"__wrapped__"})
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            parts = {"__self__": value.__self__, "__func__": getattr(value, "__func__", None)}
            yield parts, list(parts)
        elif isinstance(value, functools.partial):
            parts = {"func": value.func, "args": value.args, **value.keywords}
            yield parts, list(parts)
        elif isinstance(value, type):
            for kind in filter(_is_user_defined, value.__mro__):
                yield self._named(vars(kind), value)
        elif not isinstance(value, types.ModuleType) or _is_user_defined(value):
            yield from self._attributes_of(value)

    def _keys_of(self, items: dict[Any, Any]) -> list[Any]:
        """The keys that the code names. If it names none, or takes `values()`, all of them."""
        keys = list(itertools.islice(items, SAMPLE_SIZE))
        named = [key for key in keys if key in self._strings or not isinstance(key, str)]
        is_param_group = "params" in items and "lr" in items  # which its optimizer reads by itself
        if not is_param_group and (self._takes_all_values or not named):
            return keys or [None]
        self._unnamed.update(set(keys) - set(named))
        return named

    def _attributes_of(self, value: Any) -> Iterator[tuple[Holder, list[Any]]]:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        yield self._named(attributes, kind)
        if isinstance(value, nn.Module):
            hooks = value._forward_pre_hooks, value._forward_hooks
            for registered in (value._modules, value._parameters, value._buffers, *hooks):
                yield registered, [*registered, None]  # with `None`, an empty one is watched too
        if _is_user_defined(kind):
            yield {"__class__": kind}, ["__class__"]
            yield self._named(_SlotsView(value), kind)
            # Also watch for a new instance attribute that would shadow a class attribute.
            of_class = (self._named(vars(base), kind)[1] for base in kind.__mro__[:-1])
            names = {name for part in of_class for name in part}
            hidden = [name for name in names if isinstance(getattr(kind, name, ()), PLAIN)]
            yield attributes, [*sorted(hidden), None]

    def _named(self, attributes: Holder, kind: type) -> tuple[Holder, list[Any]]:
        """`attributes`, of an instance of `kind`, and those of their names that the code uses."""
        is_library_object = not all(map(_is_user_defined, kind.__mro__[:-1]))
        names = []
        for name in attributes:
            if name not in _MODULE_INTERNALS and (
                name in self._user_names
                or (is_library_object and name in self._library_names)
                or (name in self._called and callable(attributes[name]))
            ):
                names.append(name)
                if isinstance(attributes[name], str):  # as in `self.options[self.mode]`
                    self._strings.add(attributes[name])
            else:
                self._unnamed.add(name)
        return attributes, names


def _is_aside(frame: types.FrameType | None, handlers: set[int]) -> bool:
    """Whether `frame` runs within an import, one of the signal `handlers` or an optimizer's step.

    None of these is part of a graph.
    """
    while frame:
        name = frame.f_code.co_name
        is_step = name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
        if is_step or name == "_find_and_load" or id(frame.f_code) in handlers:
            return True
        frame = frame.f_back
    return False


def _may_hold_state(value: Any) -> bool:
    """False for what most globals are: a library's module, or a function without a closure."""
    if isinstance(value, types.FunctionType):
        return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    if isinstance(value, type | types.ModuleType):
        return _is_user_defined(value)
    return not isinstance(value, PLAIN)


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


class _GlobalsView(_MappingView):
    """A module's globals. Unlike other dicts, they may gain entries without affecting a graph."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace
        self.get = namespace.get  # type: ignore[method-assign]

    def __getitem__(self, name: str) -> Any:
        return self._namespace[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._namespace[name] = value


class SequenceView(_MappingView):
    """The items of a list, a tuple or a deque."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __getitem__(self, index: int) -> Any:
        return self._items[index] if index < len(self._items) else None


class _SlotsView(_MappingView):
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        attributes = (item for base in type(self._owner).__mro__ for item in vars(base).items())
        return (name for name, part in attributes if isinstance(part, types.MemberDescriptorType))

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class _ClosureView(_MappingView):
    def __init__(self, function: types.FunctionType) -> None:
        names = function.__code__.co_freevars
        self._cells = dict(zip(names, function.__closure__ or (), strict=True))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # the variable has not been assigned yet
            return None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value
