"""Turns a stream of `[B, T]` batches into n-step transitions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._utils.validation import fraction, whole_number
from ..data.dict_tensor import DictTensor, take_rows, unchecked
from ..data.schema import is_produced
from ..data.temporal import TemporalDictTensor, streams_of

_NEEDED = ("episode_start", "_reward", "_terminated", "_truncated")


class NStep:
    """Makes one n-step transition from each step, wherever the boundaries between batches fall.

    A transition spans h = n steps, or fewer if its episode ends first:

    - a key without a leading underscore, such as `frame` or `action`, comes from its first step;
    - a key with one, such as `_frame` or `_action_mask`, comes from its last step;
    - `_reward` is r_0 + gamma r_1 + ... + gamma^(h-1) r_(h-1);
    - `_discount` is gamma^h, or 0 if the last step terminated the episode.

    Its TD target is therefore `_reward + _discount * V(_frame)`, which `returns.td_target`
    computes. A row continues the earlier row with the same `info["env_index"]` and `info["player"]`
    or, without those keys, the row with the same index. Use one `NStep` per batcher, and push every
    batch.

    To use a different reward, push `batch | {"_reward": reward}`. The batch's `info` is dropped: to
    keep an entry of `agent_info`, such as a goal, have the agent output it.
    """

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma = whole_number("n", n, 1), fraction("gamma", gamma)
        self._pending = DictTensor()  # steps whose transitions are incomplete, with their "_stream"

    def push(self, batch: TemporalDictTensor, /) -> DictTensor:
        """Return the transitions `[N, ...]` that `batch` completes.

        Up to n - 1 steps per row stay pending until a later batch brings their successors.
        """
        if not isinstance(batch, TemporalDictTensor) or not all(key in batch for key in _NEEDED):
            raise ValueError(
                f"push got a {type(batch).__name__}, but needs a batcher's TemporalDictTensor "
                f"with the keys {list(_NEEDED)}. Drop keys from the transitions, not before."
            )
        streams = streams_of(batch).repeat_interleave(batch.lengths)
        steps = batch.valid_steps() | {"_stream": streams}
        if self._pending.n_elems():
            steps = DictTensor.cat([self._pending, steps])
            steps = steps[steps["_stream"].argsort(stable=True)]
        return self._emit(steps, flush_all=False)

    def flush(self) -> DictTensor:
        """Return the pending steps as shorter transitions. Call this after the last batch."""
        return self._emit(self._pending, flush_all=True) if self._pending else DictTensor()

    def state_dict(self) -> dict[str, Tensor]:
        """The pending steps. Save them together with the batcher's state."""
        return dict(self._pending)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the result of `state_dict`."""
        self._pending = DictTensor(state).clone()

    def _emit(self, steps: DictTensor, flush_all: bool) -> DictTensor:
        """Build transitions from `steps`, which are sorted by stream and then by time."""
        continues, closed = _links(steps)
        reward, last = steps["_reward"], torch.arange(steps.n_elems(), device=continues.device)
        total = reward.to(torch.promote_types(reward.dtype, torch.float32))
        horizon = torch.ones_like(last)
        for h in range(1, self.n):
            extends = continues[last]
            last, horizon = last + extends, horizon + extends
            total = total + torch.where(extends, self.gamma**h * reward[last], 0)

        ready = (horizon == self.n) | closed[last] | flush_all
        first, last = ready.nonzero()[:, 0], last[ready]
        result = {k: take_rows(v, last if is_produced(k) else first) for k, v in steps.items()}
        del result["_stream"]
        result["_reward"] = total[first]
        discount = self.gamma ** horizon[first].to(total.dtype)
        result["_discount"] = discount.masked_fill(result["_terminated"].bool(), 0)
        self._pending = steps[(~ready).nonzero()[:, 0]]
        return unchecked(result)


def _links(steps: DictTensor) -> tuple[Tensor, Tensor]:
    """Two bools `[N]`: whether the next entry is a step's successor, and whether none will come."""
    has_next = steps["_stream"].roll(-1) == steps["_stream"]
    has_next[-1:] = False
    # An episode can also be abandoned without ending: at a reset, or when a worker is replaced.
    broken = steps["episode_start"].bool().roll(-1)
    if "_episode_length" in steps:  # or a batch was skipped
        broken = broken | (steps["_episode_length"].roll(-1) != steps["_episode_length"] + 1)
    closed = steps["_terminated"].bool() | steps["_truncated"].bool() | (has_next & broken)
    return has_next & ~closed, closed
