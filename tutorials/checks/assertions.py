"""Calls an answer on small tensors, and turns a wrong result into a message."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from batchers import DictTensor

Answer = Callable[..., Any]
Mistakes = Sequence[tuple[Any, str]]  # (a wrong result, the message that explains it)

ON_PAPER = "Work through this small case on paper."
NO_MASK = "The mask is missing: the padding counts as if it were real steps."
PADDED_COUNT = "You divide by the number of all cells, padding included. Count only real steps."
SUMMED = "This is a sum, which grows with the batch. Take the mean over the real steps."
TRUNCATION_AS_TERMINATION = (
    "In your code, the bootstrap is cut at a time limit. The episode could have gone on, so the "
    "next state's value still counts: only a termination drops it."
)
BOOTSTRAP_AFTER_TERMINATION = (
    "In your code, the bootstrap goes on after a termination, where there is no future to value."
)
ZERO_AS_PADDING = "A real step can hold a 0, and is taken for padding here. Only the mask can tell."
ZERO_REWARD_AS_PADDING = (
    "A reward of 0 is taken for padding, but most real steps of many tasks pay nothing. Padding "
    "needs no special care here: its zeros add nothing to a sum."
)
_ALL_ZEROS = (
    "The result is all zeros. If you fill it in a loop, see that the loop writes into it, and that "
    "you return only after the loop."
)
_NOT_REPEATABLE = (
    "The same arguments give another result at each call. Your code draws random numbers of its "
    "own, or keeps something from an earlier call. Use only what it is given."
)


class CheckFailed(AssertionError):
    """An exercise has no answer, or a wrong one."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would only lead into the check."""
        return [f"✗ {self}"]


class Trial:
    """One call of an answer. The arguments are passed in order; their names are for messages."""

    def __init__(self, answer: Answer, **arguments: Any) -> None:
        self._answer, self._arguments = answer, arguments
        tensors = _tensors(arguments)
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        self.result = answer(*arguments.values())
        if self.result is None:
            raise CheckFailed("Your function returned None. End it with a return statement.")
        for name, old in before.items():
            if not old.allclose(tensors[name], equal_nan=True):
                raise CheckFailed(
                    f"Your function changes `{name}` in place, which would corrupt the caller's "
                    "batch. Write into a new tensor, or a clone."
                )

    def tensor(self, shape: Sequence[int]) -> Tensor:
        """The result, which must be a tensor of this shape."""
        if isinstance(self.result, torch.return_types.max | torch.return_types.min):
            raise CheckFailed(
                "Along an axis, `max` and `min` return both values and indices. For the values "
                "alone, use `amax` or `amin`, and for the indices, `argmax` or `argmin`."
            )
        if not isinstance(self.result, Tensor):
            raise CheckFailed(f"The result is a {type(self.result).__name__}. Return a tensor.")
        if self.result.shape != tuple(shape):
            raise CheckFailed(
                f"The result has shape {list(self.result.shape)}, but it should have "
                f"{list(shape)}.{self._format_arguments()}"
            )
        return self.result

    def expect(
        self,
        right: Any,
        mistakes: Mistakes = (),
        *,
        otherwise: str = ON_PAPER,
        note: str = "",
    ) -> None:
        """Fail unless the result is `right`, with the message of the mistake that it matches.

        `otherwise` is the message for any other wrong result. Use it when a case adds one
        difficulty to the earlier cases. `note` is printed last, to explain what the arguments do
        not show.
        """
        if matches(self.result, right):
            return
        matching = [message for wrong, message in mistakes if matches(self.result, wrong)]
        if isinstance(self.result, Tensor) and self.result.dim() > 1 and not self.result.any():
            otherwise = _ALL_ZEROS
        if self._is_nondeterministic():
            raise CheckFailed(_NOT_REPEATABLE)
        if not matching:
            self.tensor(torch.as_tensor(right).shape)
        advice = matching[0] if matching else otherwise
        results = f"you return\n    {_text(self.result)}\nin place of\n    {_text(right)}"
        raise CheckFailed(f"{advice}{self._format_arguments()}\n{results}\n{note}".rstrip())

    def gradient(self, name: str) -> Tensor:
        """The gradient of the result's sum with respect to an argument: zero if none gets there."""
        argument: Tensor = self._arguments[name]
        if not (isinstance(self.result, Tensor) and self.result.requires_grad):
            return torch.zeros_like(argument)
        (gradient,) = torch.autograd.grad(
            self.result.sum(), argument, retain_graph=True, materialize_grads=True
        )
        return gradient

    def expect_gradient(self, name: str, right: Any = None) -> None:
        """Fail unless a gradient reaches this argument, and is `right` if that is given."""
        gradient = self.gradient(name)
        if not gradient.any():
            raise CheckFailed(
                f"No gradient reaches `{name}`, so nothing would be learned. Do not detach it, "
                "and do not turn it into a Python number."
            )
        if right is not None and not matches(gradient, right):
            raise CheckFailed(
                f"The result is right, but its gradient is not. Detach no use of `{name}`."
            )

    def _is_nondeterministic(self) -> bool:
        """Whether further calls with the same arguments give another result."""
        first, *others = (self._answer(*self._arguments.values()) for _ in range(6))
        return isinstance(first, Tensor | float) and not all(matches(x, first) for x in others)

    def _format_arguments(self) -> str:
        lines = []
        for name, value in self._arguments.items():
            if isinstance(value, Mapping):
                lines += [f'{name}["{key}"] = {_text(part)}' for key, part in value.items()]
            elif not callable(value):
                lines.append(f"{name} = {_text(value)}")
        return "\n\nGiven" + "".join(f"\n    {line}" for line in lines)


def matches(result: Any, values: Any) -> bool:
    """Whether `result` has the shape of `values`, and the same numbers up to rounding."""
    if not isinstance(result, Tensor | float | int):
        return False
    got, wanted = torch.as_tensor(result).double(), torch.as_tensor(values).double()
    return got.shape == wanted.shape and got.allclose(wanted, atol=1e-4, equal_nan=True)


def step(agent: Any, state: Mapping[str, Tensor], frame: Tensor) -> tuple[Any, Any]:
    """Run one step of an agent, and fail unless a batcher would accept the result."""
    result = agent(DictTensor(state), DictTensor({"frame": frame}), DictTensor())
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not is_pair or not all(isinstance(part, Mapping) for part in result):
        raise CheckFailed("forward must return two things: a dict of outputs, and the next state.")
    output, next_state = result
    if not isinstance(output.get("action"), Tensor):
        raise CheckFailed(f'The outputs are {list(output)}. One must be a tensor named "action".')
    return output, next_state


def floats(values: Any, *, requires_grad: bool = False) -> Tensor:
    """A float32 tensor. With `requires_grad`, it stands in for a network's output."""
    return torch.tensor(values, dtype=torch.float32, requires_grad=requires_grad)


def flags(values: Any) -> Tensor:
    """A bool tensor, from ones and zeros."""
    return torch.tensor(values, dtype=torch.bool)


def _tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors among the arguments, and those inside a batch, by the names that code uses."""
    found = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            found |= {f'{name}["{key}"]': part for key, part in value.items()}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
