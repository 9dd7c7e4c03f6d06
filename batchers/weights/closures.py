"""Gives a deep copy of an agent its own closures, which `deepcopy` shares with the original."""

import contextlib
import copy
import functools
import operator
import types
from typing import Any

from torch import Tensor, nn


def rebind_functions(memo: dict[int, Any]) -> None:
    """Make the functions in a deep copy refer to the copy. `memo` is the memo of the `deepcopy`.

    `deepcopy` does not copy functions, so in a copied agent `lambda x: self.net(x)` would still use
    the original's network. This rebuilds such functions with new closures and default arguments.
    """
    rebound: dict[int, Any] = {}

    def rebind(value: Any) -> Any:
        if not isinstance(value, types.FunctionType):
            holds_weights = isinstance(value, nn.Module | Tensor)
            return copy.deepcopy(value, memo) if holds_weights else memo.get(id(value), value)
        if id(value) not in rebound:
            cells = tuple(types.CellType() for _ in value.__closure__ or ())
            new = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
            # Register the new function before filling its cells, which may refer back to it.
            rebound[id(value)] = rebound[id(new)] = new
            changed = False
            for cell, old in zip(cells, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # an empty cell
                    cell.cell_contents = rebind(old.cell_contents)
                    changed |= cell.cell_contents is not old.cell_contents
            new.__defaults__ = tuple(map(rebind, value.__defaults__ or ())) or None
            changed |= any(map(operator.is_not, new.__defaults__ or (), value.__defaults__ or ()))
            new.__kwdefaults__ = value.__kwdefaults__
            rebound[id(value)] = functools.update_wrapper(new, value) if changed else value
            vars(new).pop("__wrapped__", None)
        return rebound[id(value)]

    done = {id(memo.get(id(memo)))}  # skip the list in which `deepcopy` keeps the originals alive
    while unvisited := [part for part in memo.values() if id(part) not in done]:
        done.update(map(id, unvisited))
        for part in unvisited:
            holder: Any = vars(part) if isinstance(part, nn.Module) else part
            for key in () if isinstance(part, tuple) else _keys(holder):
                if isinstance(holder[key], types.FunctionType):
                    holder[key] = rebind(holder[key])


def _keys(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container)
    return list(range(len(container))) if isinstance(container, list | tuple) else []
