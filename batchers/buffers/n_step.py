"""Turns a stream of `[B, T]` batches into n-step transitions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._utils.validation import fraction, whole_number
from ..data.dict_tensor import DictTensor, unchecked
from ..data.schema import is_produced
from ..data.temporal import TemporalDictTensor, streams_of

_NEEDED = ("episode_start", "_reward", "_terminated", "_truncated")


class NStep:
    """Gives each step exactly once as the start of a transition, however the stream is cut.

    A transition looks h = n steps ahead, or as far as its episode goes:

    - a key without an underscore, such as `frame` or `action`, is that of its first step;
    - a key with one, such as `_frame` or `_action_mask`, is that of its last step;
    - `_reward` is r_0 + gamma r_1 + ... + gamma^(h-1) r_(h-1);
    - `_discount` is gamma^h, or 0 if the last step terminated the episode.

    So its target is `_reward + _discount * V(_frame)`, which `returns.td_target` computes.
    A row goes on from the earlier row with the same `info["env_index"]` and `info["player"]`, or
    without those, from the row in the same place. Use one per batcher, and give it every batch.

    For another reward, push `batch | {"_reward": reward}`. The batch's `info` is left behind: to
    keep an entry of `agent_info`, such as a goal, have the agent output it.
    """

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma = whole_number("n", n, 1), fraction("gamma", gamma)
        self._waiting = DictTensor()  # steps whose future is still to come, with their "_stream"

    def push(self, batch: TemporalDictTensor, /) -> DictTensor:
        """The transitions `[N, ...]` that `batch` completes. Up to n - 1 per row have to wait."""
        if not isinstance(batch, TemporalDictTensor) or not all(key in batch for key in _NEEDED):
            raise ValueError(
                f"push got a {type(batch).__name__}, but needs a batcher's TemporalDictTensor "
                f"with the keys {list(_NEEDED)}. Drop keys from the transitions, not before."
            )
        streams = streams_of(batch).repeat_interleave(batch.lengths)
        steps = batch.valid_steps() | {"_stream": streams}
        if self._waiting.n_elems():
            steps = DictTensor.cat([self._waiting, steps])
            steps = steps[steps["_stream"].argsort(stable=True)]
        return self._emit(steps, everything=False)

    def flush(self) -> DictTensor:
        """The transitions that still wait, with the steps that they have: for a stream's end."""
        return self._emit(self._waiting, everything=True) if self._waiting else DictTensor()

    def state_dict(self) -> dict[str, Tensor]:
        """The steps that still wait: to be saved along with a batcher's state."""
        return dict(self._waiting)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from what `state_dict` gave."""
        self._waiting = DictTensor(state).clone()

    def _emit(self, steps: DictTensor, everything: bool) -> DictTensor:
        """`steps` holds each stream's steps in order, one stream after another."""
        goes_on, closed = _links(steps)
        reward, last = steps["_reward"], torch.arange(steps.n_elems(), device=goes_on.device)
        total = reward.to(torch.promote_types(reward.dtype, torch.float32))
        horizon = torch.ones_like(last)
        for h in range(1, self.n):
            further = goes_on[last]
            last, horizon = last + further, horizon + further
            total = total + torch.where(further, self.gamma**h * reward[last], 0)

        ready = (horizon == self.n) | closed[last] | everything
        first, last = ready.nonzero()[:, 0], last[ready]
        result = {k: v[last if is_produced(k) else first] for k, v in steps.items()}
        del result["_stream"]
        result["_reward"] = total[first]
        discount = self.gamma ** horizon[first].to(total.dtype)
        result["_discount"] = discount.masked_fill(result["_terminated"].bool(), 0)
        self._waiting = steps[~ready]
        return unchecked(result)


def _links(steps: DictTensor) -> tuple[Tensor, Tensor]:
    """Whether the next entry is a step's successor, and whether it never will have one; `[N]`."""
    has_next = steps["_stream"].roll(-1) == steps["_stream"]
    has_next[-1:] = False
    # An episode also breaks off without ending: at a reset, or when a worker is replaced.
    broken = steps["episode_start"].bool().roll(-1)
    if "_episode_length" in steps:  # or a batch was skipped
        broken = broken | (steps["_episode_length"].roll(-1) != steps["_episode_length"] + 1)
    closed = steps["_terminated"].bool() | steps["_truncated"].bool() | (has_next & broken)
    return has_next & ~closed, closed
