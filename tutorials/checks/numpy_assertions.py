"""Calls an answer that is written in plain Python and NumPy, as those of lessons A to D are."""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .assertions import ON_PAPER, Answer, CheckFailed, Mistakes

# An episode's last (terminated, truncated). Both are true if the task ends just as time runs out.
TERMINATED, TRUNCATED, BOTH = (True, False), (False, True), (True, True)

NO_DISCOUNT = "The discount is missing."
REWARD_DISCOUNTED = "The step's own reward is discounted too. Only what follows it is."
OVERWRITTEN = "The old estimate is thrown away. Move it only a part of the way."
TARGET_AS_ERROR = (
    "You add a fraction of the target. Add a fraction of the error: target minus estimate."
)
WRONG_DIRECTION = (
    "The estimate moves away from its target. The error is the target minus the estimate."
)


class Case:
    """One call of an answer, which may write only into the arguments that are named in `changes`.

    The arguments are passed in order; their names are for messages.
    """

    def __init__(self, answer: Answer, changes: tuple[str, ...] = (), **arguments: Any) -> None:
        self._before, self._after = arguments, deepcopy(arguments)
        self._result = answer(*self._after.values())
        for name, old in arguments.items():
            if name not in changes and not np.array_equal(old, self._after[name]):
                raise CheckFailed(f"Your function changes `{name}`. It should only read it.")

    def expect(self, right: Any, mistakes: Mistakes = (), otherwise: str = ON_PAPER) -> None:
        """Fail unless the result is `right`. `otherwise` is the advice if no mistake matches."""
        compare(self._result, right, mistakes, f"{self}\nyou return", otherwise)

    def expect_argument(self, name: str, right: Any, mistakes: Mistakes = ()) -> None:
        """Fail unless the argument `name` has become `right`."""
        unchanged = f"`{name}` has not changed. Write into it, in place, even after a reward of 0."
        matching = [*mistakes, (self._before[name], unchanged)]
        compare(self._after[name], right, matching, f"{self}\n{name} becomes")

    def argument_equals(self, name: str, values: Any) -> bool:
        return _matches(self._after[name], values)

    def __str__(self) -> str:
        return "Given" + "".join(f"\n    {k} = {_text(v)}" for k, v in self._before.items())


def compare(
    result: Any, right: Any, mistakes: Mistakes, case: str, otherwise: str = ON_PAPER
) -> None:
    """Fail unless `result` is `right`. `case` is the text printed before the result."""
    got = numbers(result)
    if _matches(got, right):
        return
    matching = [message for wrong, message in mistakes if _matches(got, wrong)]
    if got.shape != np.shape(right):
        matching.append(f"The shape is {list(got.shape)}, but should be {list(np.shape(right))}.")
    raise failure(matching[0] if matching else otherwise, case, got, right)


def numbers(result: Any) -> NDArray[np.float64]:
    if result is None:
        raise CheckFailed("Your function returned None. End it with a return statement.")
    try:
        return np.asarray(result, dtype=np.float64)
    except (TypeError, ValueError):
        raise CheckFailed(
            f"The result is {result!r}. Return only the numbers that the docstring asks for."
        ) from None


def failure(advice: str, case: str, got: Any, right: Any) -> CheckFailed:
    return CheckFailed(f"{advice}\n\n{case}\n    {_text(got)}\nin place of\n    {_text(right)}")


def _matches(got: NDArray[np.float64], values: Any) -> bool:
    return got.shape == np.shape(values) and np.allclose(got, values, atol=1e-4)


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        gap = ",\n        " if value and isinstance(value[0], tuple) else ", "  # one step per line
        return f"[{gap.join(map(_text, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
