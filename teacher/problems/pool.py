"""What a problem is, and how its numbers are drawn."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

Numbers = Sequence[float]
Draw = Callable[[Random], Any]


class Part(NamedTuple):
    question: str
    method: str  # what earns the first mark
    result: float | Numbers | str  # and the second


Text = tuple[str, list[Part]]  # a problem's setting, and its parts


class Instance(NamedTuple):
    title: str
    setting: str
    parts: list[Part]


class Problem(NamedTuple):
    week: int
    title: str
    write: Callable[..., Text]
    draws: dict[str, Draw]  # for each argument of `write`

    def draw(self, rng: Random) -> Instance:
        """An instance in which no two parts have the same result, so that they show a contrast."""
        while True:
            setting, parts = self.write(**{name: draw(rng) for name, draw in self.draws.items()})
            if len({show(part.result) for part in parts}) == len(parts):
                return Instance(self.title, setting, parts)


POOL: list[Problem] = []


def problem(week: int, title: str, **draws: Draw) -> Callable[[Callable[..., Text]], None]:
    """Add a function to the pool. It writes the problem and its answers for the drawn numbers."""
    return lambda write: POOL.append(Problem(week, title, write, draws))


def one_of(*choices: float) -> Draw:
    return lambda rng: rng.choice(choices)


def integer(low: int, high: int) -> Draw:
    return lambda rng: rng.randint(low, high)


def distinct(n: int, low: int, high: int) -> Draw:
    """A list of n different integers from `low` to `high`."""
    return lambda rng: rng.sample(range(low, high + 1), n)


DISCOUNT, STEP_SIZE = one_of(0.5, 0.8, 0.9), one_of(0.1, 0.2, 0.25, 0.5)


def show(value: float | Numbers | str) -> str:
    """A number with four significant digits or more, or a list of them, or text as it is."""
    if isinstance(value, str):
        return value
    if isinstance(value, Sequence):
        return ", ".join(map(show, value))
    value = round(value, 12) * (1 + 1e-12)  # so that a tie is always rounded away from 0
    rounded = round(value) if abs(value) >= 1000 else float(f"{value:.4g}")
    return np.format_float_positional(rounded + 0.0, trim="-")  # adding 0 turns -0 into 0


def term(value: float) -> str:
    """A number inside a formula, in parentheses if it is negative."""
    return f"({show(value)})" if value < 0 else show(value)


def best(names: Sequence[str], values: Numbers) -> str:
    """The name with the highest value, or all those that tie for it."""
    winners = [name for name, x in zip(names, values, strict=True) if x > max(values) - 1e-9]
    return winners[0] if len(winners) == 1 else "a tie between " + " and ".join(winners)


def discounted(rewards: Numbers, gamma: float, last: float = 0) -> list[float]:
    """The return from each step, where the value `last` follows the last reward."""
    returns = []
    for reward in reversed(rewards):
        last = reward + gamma * last
        returns.append(last)
    return returns[::-1]
