"""Keeps NaN and infinity out of a learner and its checkpoints."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from batchers import TemporalDictTensor

_MAX_MAGNITUDE = 1e18  # a loss squares its errors, and float32 overflows at 3e38


def require_learnable(batch: TemporalDictTensor, keys: Iterable[str], name: str, step: int) -> None:
    """Raise if one of `keys` in `batch` holds NaN or a huge number. `name` is the environment's."""
    for key in keys:
        values = batch[key]
        if not (values.is_floating_point() and values.numel()):
            continue
        array = values.numpy(force=True)
        if all(abs(float(end)) <= _MAX_MAGNITUDE for end in (array.min(), array.max())):
            continue
        invalid = ~(values.abs() <= _MAX_MAGNITUDE)
        if key.startswith("_frame"):  # nothing is learned from the frame after a termination
            invalid[batch["_terminated"]] = False
        if invalid.any():
            row, t, *_ = index = invalid.nonzero()[0].tolist()
            what = "the reward" if key == "_reward" else f'the observation "{key.lstrip("_")}"'
            env_index = batch.info["env_index"][row] if "env_index" in batch.info else row
            raise ValueError(
                f"In environment {env_index} of {name}, {what} is {values[tuple(index)]:g} at step "
                f"{batch['_episode_length'][row, t]} of an episode, after {step:,} steps of the "
                f"run. Nothing can be learned from NaN or from a number beyond {_MAX_MAGNITUDE:g}. "
                "Fix the environment, or clip in a wrapper. The last checkpoint is intact."
            )


def not_finite(state: Any, path: str = "") -> Iterator[str]:
    """The names of the tensors in a nested `state` that hold NaN or infinity."""
    if isinstance(state, Mapping):
        for key, part in state.items():
            yield from not_finite(part, f"{path}.{key}" if path else key)
    elif isinstance(state, Tensor) and state.is_floating_point() and not state.isfinite().all():
        yield path
