"""Gives a deep copy of an agent its own closures, which `deepcopy` would share."""

import contextlib
import copy
import functools
import operator
import types
from typing import Any

from torch import Tensor, nn


def rebind_functions(copies: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so `lambda x: self.net(x)` would go on using the original.

    This gives the objects in `copies`, the memo of a `deepcopy`, functions of their own.
    """
    made: dict[int, Any] = {}

    def own(value: Any) -> Any:
        if not isinstance(value, types.FunctionType):
            holds_weights = isinstance(value, nn.Module | Tensor)
            return copy.deepcopy(value, copies) if holds_weights else copies.get(id(value), value)
        if id(value) not in made:
            cells = tuple(types.CellType() for _ in value.__closure__ or ())
            new = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
            made[id(value)] = made[id(new)] = new  # before its cells, which may refer to it
            changed = False
            for cell, old in zip(cells, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # an empty cell
                    cell.cell_contents = own(old.cell_contents)
                    changed |= cell.cell_contents is not old.cell_contents
            new.__defaults__ = tuple(map(own, value.__defaults__ or ())) or None
            changed |= any(map(operator.is_not, new.__defaults__ or (), value.__defaults__ or ()))
            new.__kwdefaults__ = value.__kwdefaults__
            made[id(value)] = functools.update_wrapper(new, value) if changed else value
            vars(new).pop("__wrapped__", None)
        return made[id(value)]

    done = {id(copies.get(id(copies)))}  # the memo's own list, which holds the originals
    while fresh := [part for part in copies.values() if id(part) not in done]:
        done.update(map(id, fresh))
        for part in fresh:
            holder: Any = vars(part) if isinstance(part, nn.Module) else part
            for key in () if isinstance(part, tuple) else _keys(holder):
                if isinstance(holder[key], types.FunctionType):
                    holder[key] = own(holder[key])


def _keys(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container)
    return list(range(len(container))) if isinstance(container, list | tuple) else []
