"""What a batcher checks in each batch: the info keys, and the action mask."""

import difflib
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from gymnasium import spaces

from ..data.schema import info_names
from ..data.temporal import TemporalDictTensor
from ..worker.messages import Ready, Reply

_PATIENCE = 10_000  # time steps, after which an info key that has never come is refused


class InfoKeyCheck:
    """Refuses an info key that never comes, since it would read as zero.

    Attributes:
        missing: the required keys that no info dict has held so far.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._names = set(info_names(keys))
        self.missing = {key for key in keys if not key.endswith("?")}
        self._n_timesteps = 0

    def check(self, replies: Iterable[Reply], batch: TemporalDictTensor) -> None:
        """Raise if `batch` shows that a key is misspelt. Some come only at an episode's end."""
        if not (self.missing and batch.n_elems()):
            return
        others: set[str] = set()
        for reply in replies:
            self.missing &= reply.missing_keys.keys if reply.missing_keys else set()
            others |= reply.missing_keys.others if reply.missing_keys else set()
        self._n_timesteps += batch.n_timesteps()
        for key in sorted(self.missing):
            similar = difflib.get_close_matches(key, sorted(others - self._names), 1, cutoff=0.75)
            if similar or batch["_done"].any() or self._n_timesteps >= _PATIENCE:
                hint = f' Did you mean "{similar[0]}"?' if similar else ""
                raise ValueError(
                    f'info_keys asks for "{key}", which no info dict has held, so it would read as '
                    f"zero. They have held {sorted(others)}.{hint} If the key is only rare, ask "
                    f'for "{key}?": a bool column of that name then says where it came.'
                )


class ActionMaskCheck:
    """Warns once if the agent takes an action that its mask forbids."""

    def __init__(self, keys: Sequence[str], ready: Ready) -> None:
        frames, self._space = ready.spaces
        in_frame = isinstance(frames, spaces.Dict) and "action_mask" in frames.spaces
        self._key = (
            "action_mask" if "action_mask" in info_names(keys) else "frame/action_mask" * in_frame
        )

    def check(self, batch: TemporalDictTensor) -> None:
        """Compare the actions of `batch` with its masks, if it has any."""
        key, space = self._key, self._space
        if key not in batch or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if batch[key].shape[2:] != (counts.sum(),):
            return
        steps = batch.select(k for k in ("action", key, f"{key}?") if k in batch).valid_steps()
        if f"{key}?" in steps:
            steps = steps[steps[f"{key}?"]]
        offsets = np.cumsum(counts) - counts - np.ravel(space.start)
        places = steps["action"].long().reshape(-1, len(counts)) + torch.tensor(offsets.tolist())
        legal = (steps[key].gather(1, places.long()) != 0).all(1)
        if not legal.all():
            self._key, step = "", steps[~legal]
            warnings.warn(
                f'The agent took the illegal "action" {step["action"][0].tolist()} where '
                f'"{key}" was {step[key][0].tolist()}. Give the mask to its '
                f'distribution: Categorical(logits=..., action_mask=observation["{key}"]).',
                stacklevel=3,
            )
