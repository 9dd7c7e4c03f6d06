"""Picks the statements that an answer needs. The others, training among them, are never run."""

import builtins
from collections.abc import Iterator
from dataclasses import dataclass

from .statements import Statement


@dataclass(frozen=True)
class Attempt:
    """One way to build an answer: run `statements`, and take `name` from `definition`."""

    name: str
    definition: Statement
    statements: list[Statement]


def attempts(statements: list[Statement], name: str) -> Iterator[Attempt]:
    """Yield an attempt for each definition of `name`, starting with the last `def` or `class`.

    Each definition is tried with its helpers as they are at the end of its cell. If the helpers are
    different at the end of the notebook, it is tried with those too. An import of `name` does not
    count as a definition.
    """
    indices = [i for i, s in enumerate(statements) if name in s.binds and not s.is_import]
    for index in sorted(indices, key=lambda i: (statements[i].is_definition, i), reverse=True):
        definition = statements[index]
        cell_end = sum(s.cell <= definition.cell for s in statements)
        early, late = (_needed(statements, index, name, end) for end in (cell_end, len(statements)))
        for needed in [early] if early == late else [early, late]:
            yield Attempt(name, definition, [statements[i] for i in needed])


def _needed(statements: list[Statement], index: int, name: str, end: int) -> list[int]:
    """The indices of the statements that the one at `index` needs, if it is called at `end`."""

    def writers(read: str, before: int) -> list[int]:
        """Skip statements that only try the answer out, even if they mutate a global it reads."""
        return [
            j
            for j in _writers(statements, read, before)
            if j <= index or name not in statements[j].reads or read in statements[j].binds
        ]

    stack = [(index, end)]  # (a statement's index, the index at which its functions may be called)
    for i in range(index + 1, end):
        if name in statements[i].binds:
            break
        if name in statements[i].mutates:
            stack.append((i, end))
    seen = set()
    while stack:
        i, called = pair = stack.pop()
        if pair in seen:
            continue
        seen.add(pair)
        for read in statements[i].reads:
            stack += [(j, at) for j in writers(read, i) for at in (i, called)]
        for read in statements[i].reads_later:
            stack += [(j, called) for j in writers(read, called)]
    return sorted({i for i, _ in seen})


def _writers(statements: list[Statement], name: str, before: int) -> list[int]:
    """The indices of the statements that give `name` the value that it has at `before`."""
    found = []
    for i in reversed(range(before)):
        statement = statements[i]
        if {name, "*"} & statement.binds or name in statement.mutates:
            found.append(i)
        if name in statement.binds and statement.always_binds:
            break
    if hasattr(builtins, name) or any(name in statements[i].binds for i in found):
        return found
    below = (i for i in range(before, len(statements)) if {name, "*"} & statements[i].binds)
    return [*found, *list(below)[:1]]  # students run cells in any order
