"""The checks that a batcher runs on each batch: for missing info keys and illegal actions."""

import difflib
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from gymnasium import spaces

from ..data.schema import info_names
from ..data.temporal import TemporalDictTensor
from ..worker.messages import Ready, Reply

_PATIENCE = 10_000  # time steps, after which an info key that has never appeared is an error


class InfoKeyCheck:
    """Raises for a required info key that never appears, since it would silently read as zero.

    Attributes:
        missing: the required keys that no info dict has held so far.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._names = set(info_names(keys))
        self.missing = {key for key in keys if not key.endswith("?")}
        self._n_timesteps = 0

    def check(self, replies: Iterable[Reply], batch: TemporalDictTensor) -> None:
        """Raise if a key is still missing and there is reason to believe that it is misspelt.

        Some keys appear only when an episode ends, so this waits for an episode's end, for
        `_PATIENCE` time steps, or for a key with a similar name.
        """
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
                    f'for "{key}?": a bool column of that name then marks the steps that have it.'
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
        indices = steps["action"].long().reshape(-1, len(counts)) + torch.tensor(offsets.tolist())
        legal = (steps[key].gather(1, indices.long()) != 0).all(1)
        if not legal.all():
            self._key, step = "", steps[~legal]
            warnings.warn(
                f'The agent took the illegal "action" {step["action"][0].tolist()} where '
                f'"{key}" was {step[key][0].tolist()}. Give the mask to its '
                f'distribution: Categorical(logits=..., action_mask=observation["{key}"]).',
                stacklevel=3,
            )
