"""Warnings about `info_keys`, each given once per batcher."""

import warnings
from collections.abc import Iterable, Sequence

from gymnasium import Space, spaces

from ..data.temporal import TemporalDictTensor
from ..worker.messages import Reply


class Notices:
    """Watches the batches for requested keys that never come, and for an ignored action mask."""

    def __init__(self, keys: Sequence[str], action_space: Space[object]) -> None:
        self._missing = set(keys)
        self._seen: set[str] = set()
        self._unreadable: set[str] = set()
        self._played = False
        masked = "action_mask" in keys and isinstance(action_space, spaces.Discrete)
        self._masked_space = action_space if masked else None

    def watch(self, replies: Iterable[Reply], batch: TemporalDictTensor) -> None:
        """Take note of one batch."""
        for reply in replies:
            if reply.info_keys is None or not batch.n_elems():
                return
            seen, filled, unreadable = reply.info_keys
            self._played = True
            self._seen |= seen
            self._missing -= filled
            for key in sorted(unreadable - self._unreadable):
                self._unreadable.add(key)
                _warn(f'info["{key}"] held something other than numbers, which reads as zero.')
        if self._missing and batch["_done"].any():  # some keys come only when an episode ends
            self.report_missing()
        if isinstance(self._masked_space, spaces.Discrete):
            self._check_mask(batch, self._masked_space.n, int(self._masked_space.start))

    def report_missing(self) -> None:
        """Warn of the keys that no info dict has held so far."""
        missing, self._missing = sorted(self._missing - self._unreadable), set()
        if missing and self._played:
            _warn(
                f"info_keys asks for {missing}, which no info dict has held so far, and which "
                f"reads as zero. The keys seen are {sorted(self._seen)}."
            )

    def _check_mask(self, batch: TemporalDictTensor, n_actions: object, start: int) -> None:
        if batch["action_mask"].shape[2:] != (n_actions,):
            return
        steps = batch.select("action", "action_mask").valid_steps()
        legal = steps["action_mask"].gather(1, steps["action"].long()[:, None] - start)[:, 0] != 0
        if not legal.all():
            self._masked_space = None
            step = steps[~legal]
            _warn(
                f'The agent took the illegal "action" {step["action"][0].item()} where '
                f'"action_mask" was {step["action_mask"][0].tolist()}. Give the mask to its '
                'distribution: Categorical(logits=..., action_mask=observation["action_mask"]).'
            )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
