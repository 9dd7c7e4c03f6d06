"""Warnings of what would otherwise go wrong in silence, each given once per batcher."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ..data.temporal import TemporalDictTensor
from ..worker.messages import Ready, Reply


class Notices:
    """Passes on what the workers noticed, and watches the batches for more."""

    def __init__(self, keys: Sequence[str], ready: Ready) -> None:
        self._missing = set(keys)
        self._seen: set[str] = set()
        self._unreadable: set[str] = set()
        self._played = False
        self._given: set[str] = set()
        frames, self._actions = ready.spaces
        in_frame = isinstance(frames, spaces.Dict) and "action_mask" in frames.spaces
        self._mask_key = "action_mask" if "action_mask" in keys else "frame/action_mask" * in_frame
        self._pass_on(ready.notices)

    def watch(self, replies: Iterable[Reply], batch: TemporalDictTensor) -> None:
        """Take note of one batch."""
        for reply in replies:
            self._pass_on(reply.notices)
            if reply.info_keys is None or not batch.n_elems():
                continue
            seen, filled, unreadable = reply.info_keys
            self._played = True
            self._seen |= seen
            self._missing -= filled
            for key in sorted(unreadable - self._unreadable):
                self._unreadable.add(key)
                _warn(f'info["{key}"] held something other than numbers, which reads as zero.')
        if (
            self._missing and batch.n_elems() and batch["_done"].any()
        ):  # some keys come only when an episode ends
            self.report_missing()
        if self._mask_key in batch and isinstance(
            self._actions, spaces.Discrete | spaces.MultiDiscrete
        ):
            self._check_mask(batch, self._actions)

    def report_missing(self) -> None:
        """Warn of the keys that no info dict has held so far."""
        missing, self._missing = sorted(self._missing - self._unreadable), set()
        if missing and self._played:
            _warn(
                f"info_keys asks for {missing}, which no info dict has held so far, and which "
                f"reads as zero. The keys seen are {sorted(self._seen)}."
            )

    def _pass_on(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._given:
                self._given.add(notice)
                warnings.warn(notice, stacklevel=5)

    def _check_mask(self, batch: TemporalDictTensor, space: Any) -> None:
        key, counts = (
            self._mask_key,
            np.ravel(space.nvec if space.shape else space.n),
        )
        if batch[key].shape[2:] != (counts.sum(),):
            return
        steps = batch.select("action", key).valid_steps()
        offsets = np.cumsum(counts) - counts - np.ravel(space.start)
        places = steps["action"].long().reshape(-1, len(counts)) + torch.tensor(offsets.tolist())
        legal = (steps[key].gather(1, places.long()) != 0).all(1)
        if not legal.all():
            self._mask_key, step = "", steps[~legal]
            _warn(
                f'The agent took the illegal "action" {step["action"][0].tolist()} where '
                f'"{key}" was {step[key][0].tolist()}. Give the mask to its '
                f'distribution: Categorical(logits=..., action_mask=observation["{key}"]).'
            )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
