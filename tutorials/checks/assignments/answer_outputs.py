"""Reads values and a policy from what an answer returns, and fails if that is malformed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..assertions import CheckFailed

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Learned:
    """What was learned about N observations."""

    preferences: Array  # [N, A]: action values, or an actor's logits. The highest is played.
    values: Array  # [N]


Reader = Callable[[Any, Sequence[Any], int], Learned]  # (result, observations, n_actions)


def read_table(q: Any, states: Sequence[Any], n_actions: int) -> Learned:
    if not hasattr(q, "__getitem__") or isinstance(q, tuple):
        raise CheckFailed(f"It returned {_kind(q)}. Return the table `q`, and nothing else.")
    try:
        rows = [[float(q[state][action]) for action in range(n_actions)] for state in states]
    except (IndexError, KeyError, TypeError, ValueError):
        raise CheckFailed(
            "The table must hold one number `q[state][action]` for each state and each of the "
            f"{n_actions} actions. Take its size from `env.observation_space.n` and "
            "`env.action_space.n`, in that order."
        ) from None
    table = _finite(np.array(rows), "The table")
    return Learned(table, table.max(1))


def read_q_network(q: Any, frames: Sequence[Any], n_actions: int) -> Learned:
    if not callable(q):
        raise CheckFailed(f"It returned {_kind(q)}. Return the network `q`, and nothing else.")
    table = _call(q, "q", frames, [len(frames), n_actions])
    return Learned(table, table.max(1))


def read_actor_critic(pair: Any, frames: Sequence[Any], n_actions: int) -> Learned:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))):
        raise CheckFailed(
            f"It returned {_kind(pair)}. Return two networks or functions: `actor, critic`."
        )
    logits = _call(pair[0], "actor", frames, [len(frames), n_actions])
    if (logits >= 0).all() and np.allclose(logits.sum(1), 1, rtol=0, atol=1e-6):
        raise CheckFailed("`actor` returns probabilities. Return logits: leave out the softmax.")
    values = _call(pair[1], "critic", frames, [len(frames)], [len(frames), 1])
    return Learned(logits, values.reshape(-1))


def _call(function: Any, name: str, frames: Sequence[Any], *shapes: list[int]) -> Array:
    usage = f"`{name}(frames)` must take a tensor [N, frame_size], and return one"
    if hasattr(function, "initial_state"):
        raise CheckFailed(f"`{name}` is a whole Agent. {usage}: return the network inside it.")
    with torch.no_grad():
        result = function(torch.from_numpy(np.stack(frames)))
    if not isinstance(result, torch.Tensor | np.ndarray):
        raise CheckFailed(f"{usage}, but it returns {_kind(result)}.")
    if list(result.shape) not in shapes:
        raise CheckFailed(
            f"Given frames of shape {[len(frames), len(frames[0])]}, `{name}` returns the shape "
            f"{list(result.shape)}, but it should be {shapes[0]}. Take the sizes from the "
            "environment's spaces, and keep the first dimension even if it is 1."
        )
    return _finite(torch.as_tensor(result).double().numpy(force=True), f"The result of `{name}`")


def _finite(values: Array, what: str) -> Array:
    if not np.isfinite(values).all():
        raise CheckFailed(
            f"{what} holds NaN or infinity. Look for an update with the wrong sign, a step size "
            "that is too large, or a division by zero."
        )
    return values


def _kind(result: Any) -> str:
    return "None" if result is None else f"an object of type {type(result).__name__}"
