"""A replay buffer of whole rows (sequences of steps), for training a recurrent agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.validation import whole_number
from ..data.arrays import Array
from ..data.temporal import TemporalDictTensor
from .frame_stack import Stacks, find_stacks
from .replay_buffer import ReplayBuffer


class SequenceBuffer:
    """A replay buffer whose items are rows, each with its `info` and so its stored hidden state.

    Args:
        capacity: the maximum number of rows. `len` gives the current number.
        alpha: the priority exponent, from 0 (uniform sampling) to 1.
        seed: seeds the buffer's own random number generator.
        min_steps: `capacity` grows whenever the rows would otherwise hold fewer steps than this.
            Use it when the lengths of the rows are not known in advance, as for a player's moves.
        frame_stack: the number of images in a stacked `frame`, each of which is then stored once,
            as in `ReplayBuffer`. Overlapping rows share their images too.
    """

    def __init__(
        self,
        capacity: int,
        alpha: float = 0.0,
        seed: int | None = None,
        *,
        min_steps: int = 0,
        frame_stack: int | None = None,
    ) -> None:
        self._rows = ReplayBuffer(capacity, alpha=alpha, seed=seed)
        self.alpha = self._rows.alpha
        self._min_steps = whole_number("min_steps", min_steps, 0)
        self._frame_stack = whole_number(
            "frame_stack", 1 if frame_stack is None else frame_stack, 1
        )
        self._stacks: dict[str, Stacks] = {}  # for these keys, the rows hold image ids
        self._n_timesteps = 0  # T of the longest batch so far, to which all rows are padded

    @property
    def capacity(self) -> int:
        """The maximum number of rows."""
        return self._rows.capacity

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, batch: TemporalDictTensor) -> None:
        """Copy in the rows of `batch` that are not empty. T may differ from call to call."""
        if not isinstance(batch, TemporalDictTensor):
            raise TypeError(
                f"add got a {type(batch).__name__}. Give it a [B, T] batch, or keep transitions "
                "in a ReplayBuffer."
            )
        if not (batch := batch[batch.lengths > 0]).n_elems():
            return
        for key in batch.info.keys() & {"index", "weight"}:
            raise ValueError(f'The batch\'s info has "{key}", which sample adds. Rename it.')
        if len(self) and batch.n_timesteps() > self._n_timesteps:
            self._rows._pad("steps/", batch.n_timesteps())
        self._n_timesteps = max(self._n_timesteps, batch.n_timesteps())
        self._keep_min_steps(batch.lengths)
        steps = {f"steps/{k}": self._padded(v) for k, v in self._store_images(batch).items()}
        self._rows.add({**steps, **batch.info.add_prefix("info/"), "lengths": batch.lengths})

    def sample(self, n: int, beta: float = 1.0) -> TemporalDictTensor:
        """Sample copies of n rows, `[n, T, ...]`, with `index` and `weight` `[n]` in `info`."""
        rows = self._rows.sample(n, beta)
        info = rows.strip_prefix("info/") | rows.select("index", "weight")
        batch = TemporalDictTensor(rows.strip_prefix("steps/"), rows["lengths"], info)
        for name, stacks in self._stacks.items():
            for key in batch.keys() & {name, f"_{name}"}:
                batch |= {key: _scattered(stacks.read(batch[key][batch.mask()].numpy()), batch)}
        return batch

    def update_priorities(self, index: Tensor, error: Tensor) -> None:
        """Set sampled rows' priorities from their errors `[n]`. Overwritten rows are skipped."""
        self._rows.update_priorities(index, error)

    def state_dict(self) -> dict[str, Any]:
        """The buffer's whole state, for `torch.save`. As for a module, the tensors are views."""
        state = self._rows.state_dict() | {"n_timesteps": self._n_timesteps}
        if self._min_steps or self._stacks:
            stacks = {name: each.state_dict() for name, each in self._stacks.items()}
            state |= {"version": 3, "capacity": self.capacity, "stacks": stacks}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the `state_dict()` of a buffer with equal settings, or a smaller capacity."""
        if "n_timesteps" not in state_dict:
            raise ValueError("This state is not a SequenceBuffer's. Load it into a ReplayBuffer.")
        if self._min_steps:  # the saved one may have grown
            self._rows.capacity = max(self.capacity, state_dict.get("capacity", 0))
        self._rows.load_state_dict({**state_dict, "stacks": {}})
        self._n_timesteps, self._stacks = state_dict["n_timesteps"], {}
        for name, state in state_dict.get("stacks", {}).items():
            size = state_dict["items"][f"steps/{name}"].shape[-1]
            self._stacks[name] = Stacks(name, state["like"].numpy(), size)
            self._stacks[name].load_state_dict(state)

    def _keep_min_steps(self, new: Tensor) -> None:
        """Grow the buffer if adding rows of the `new` lengths would leave too few steps in it."""
        rows = self._rows
        if not self._min_steps or len(rows) + len(new) <= self.capacity:
            return
        positions = rows._positions(np.arange(rows._added - len(rows), rows._added))
        held = rows._arrays["lengths"][positions] if len(rows) else positions
        newest_first = np.concatenate([held, new.numpy(force=True)])[::-1]
        needed = min(int((newest_first.cumsum() < self._min_steps).sum()) + 1, len(newest_first))
        if needed > self.capacity:
            # Grow by at least an eighth, because growing copies every row.
            capacity = max(needed, self.capacity * 9 // 8)
            rows._grow(capacity, capacity)

    def _store_images(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """Store the images of the stacked frames in `batch`, and replace them with their ids."""
        if self._frame_stack == 1 and not self._stacks:
            return batch
        steps = {key: tensor.numpy(force=True) for key, tensor in batch.valid_steps().items()}
        if not len(self):
            self._stacks = find_stacks(steps, self._frame_stack)
            # One new image per step, of which overlapping rows share half.
            row = sum(steps[name].nbytes for name in self._stacks) // batch.n_elems()
            self._rows._require_memory(self._rows._allocated, row // self._frame_stack // 2)
        added = self._rows._added + batch.n_elems()
        for name, stacks in self._stacks.items():
            keys = [key for key in (name, f"_{name}") if key in steps]
            images = stacks.split([steps[key] for key in keys])
            # No image that the buffer uses now is freed, because `add` may still reject these rows.
            ids = stacks.store(images, added - 1, self._rows._added - self.capacity)
            batch |= {key: _scattered(ids[:, i], batch) for i, key in enumerate(keys)}
        return batch

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = self._n_timesteps - tensor.shape[1]
        return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], 1)


def _scattered(values: Array, batch: TemporalDictTensor) -> Tensor:
    """Scatter one value per valid step, `[N, ...]`, into `[B, T, ...]` padded with zeros."""
    valid, mask = torch.from_numpy(values).to(batch.lengths.device), batch.mask()
    padded = valid.new_zeros(*mask.shape, *valid.shape[1:])
    padded[mask] = valid
    return padded
