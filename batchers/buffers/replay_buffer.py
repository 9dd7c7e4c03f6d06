"""Keeps the newest transitions, and samples them uniformly or by priority."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.interrupts import uninterrupted
from .._utils.memory import require_memory
from .._utils.validation import fraction, whole_number
from ..data.arrays import Array, Arrays
from ..data.dict_tensor import DictTensor, unchecked
from ..data.temporal import TemporalDictTensor
from .frame_stack import Stacks, find_stacks
from .sum_tree import SumTree

# The format of `state_dict`, which is written in the lowest version that can hold it. Version 2
# added "stacks". Version 3 added "offset", and a `SequenceBuffer`'s "capacity" and "stacks".
FORMAT_VERSION = 3
_CHUNK = 2**24  # bytes of a saved buffer that are copied at a time


class ReplayBuffer:
    """A ring buffer in main memory, with each key in its own dtype. New items replace the oldest.

    With `alpha` above 0 it is prioritized (Schaul et al., 2016): item i is sampled with a
    probability P_i proportional to (|error_i| + 1e-6)^alpha. A new item gets the largest priority
    so far.

    Memory use grows as the buffer fills. The first `add` raises if the full buffer would not fit.

    Args:
        capacity: the maximum number of items. `len` gives the current number.
        alpha: the priority exponent, from 0 (uniform sampling) to 1. The usual value is 0.6.
        seed: the buffer's own random number generator, or its seed. No global generator is used.
        frame_stack: the number of images in a stacked `frame`, such as 4. Each image is then stored
            once, instead of once in every `frame` and `_frame` that contains it. Samples are
            unchanged.
    """

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.0,
        seed: int | np.random.Generator | None = None,
        frame_stack: int | None = None,
    ) -> None:
        self._frame_stack = (
            None if frame_stack is None else whole_number("frame_stack", frame_stack, 1)
        )
        self._stacks: dict[str, Stacks] = {}  # for these keys, the arrays hold image ids
        self.capacity = whole_number("capacity", capacity, 1)
        # The length of the arrays, which grow up to `capacity`. A capacity from `Task.capacity`
        # also says how many items the run expects, so that a short run needs less free memory.
        self._allocated = min(self.capacity, max(1, getattr(capacity, "expected", self.capacity)))
        self.alpha = fraction("alpha", alpha)
        self._rng = np.random.default_rng(seed)
        self._arrays: Arrays = {}
        self._like: Arrays = {}  # empty arrays with the shape and dtype of each added key
        self._added = 0  # the number of items ever added; items are indexed from 0 in that order
        self._offset = 0  # item i is at position (i - offset) % capacity
        self._tree: SumTree | None = None
        self._max_priority = 1.0

    def __len__(self) -> int:
        return min(self._added - self._offset, self.capacity)

    def add(self, items: Mapping[str, Tensor]) -> None:
        """Copy in `items` `[n, ...]`, which have the same keys, shapes and dtypes every time."""
        if isinstance(items, TemporalDictTensor):
            raise TypeError(
                "add got a [B, T] batch, whose padding would be stored too. Give it "
                "NStep(n, gamma).push(batch), or batch.valid_steps()."
            )
        items = DictTensor(items)
        if not (n := items.n_elems()):
            return
        arrays = {key: tensor.numpy(force=True) for key, tensor in items.items()}
        if not len(self):
            self._allocate(arrays)
        for key in arrays | self._like:
            if (given := _layout(arrays, key)) != (held := _layout(self._like, key)):
                raise ValueError(
                    f'For "{key}", the items have {given}, but the buffer has {held}. '
                    "Add the same keys, shapes and dtypes every time."
                )
        if (needed := min(len(self) + n, self.capacity)) > self._allocated:
            self._grow(min(max(needed, 2 * self._allocated), self.capacity), self.capacity)
        positions = self._positions(np.arange(self._added, self._added + n)[-self.capacity :])
        # Defer Ctrl-C, or the checkpoint that it triggers could hold half-written items.
        with uninterrupted():
            for key, array in self._store_images(arrays, self._added + n).items():
                self._arrays[key][positions] = array[-self.capacity :]
            if self._tree:
                self._tree.set(positions, np.full(len(positions), self._max_priority**self.alpha))
            self._added += n

    def sample(self, n: int, beta: float = 1.0) -> DictTensor:
        """Sample copies of n items with replacement, with two extra keys, each `[n]`.

        `index` identifies an item for `update_priorities`. `weight` is the importance-sampling
        weight (P_min / P_i)^beta. Weighting a loss by it removes all the bias of prioritized
        sampling at `beta=1`, and none of it at `beta=0`.
        """
        n, beta = whole_number("n", n, 1), fraction("beta", beta)
        if not len(self):
            raise RuntimeError("The replay buffer is empty. Add items before you sample.")
        if self._tree:  # stratified sampling: one point in each of n equal parts of the total mass
            positions = self._tree.find((np.arange(n) + self._rng.random(n)) * self._tree.total / n)
            weight = (self._tree.minimum / self._tree.masses[positions]) ** beta
        else:
            positions, weight = self._rng.integers(len(self), size=n), np.ones(n)
        items = {key: array.take(positions, 0) for key, array in self._arrays.items()}
        for name, stacks in self._stacks.items():
            items |= {key: stacks.read(items[key]) for key in (name, f"_{name}") if key in items}
        items["index"] = self._added - 1 - self._positions(self._added - 1 - positions)
        items["weight"] = weight.astype(np.float32)
        return unchecked({key: torch.from_numpy(array) for key, array in items.items()})

    def update_priorities(self, index: Tensor, error: Tensor) -> None:
        """Set sampled items' priorities from their errors `[n]`. Overwritten items are skipped."""
        indices, errors = index.numpy(force=True), error.detach().cpu().double().numpy()
        if errors.shape != indices.shape or indices.ndim != 1:
            raise ValueError(
                f"index has shape {list(indices.shape)} and error {list(errors.shape)}. "
                "Give one error per sampled item, before any mean."
            )
        if indices.dtype.kind != "i" or ((indices < 0) | (indices >= self._added)).any():
            raise ValueError(f'index is {index}. Give the "index" of a sample from this buffer.')
        if not np.isfinite(errors).all():
            raise ValueError(
                f"error holds {errors[~np.isfinite(errors)][0]}, which cannot be a priority. The "
                "loss has diverged: lower the learning rate, or look for NaN in the observations."
            )
        if self._tree:
            present = indices >= self._added - len(self)
            priorities = np.abs(errors[present]) + 1e-6
            self._max_priority = float(priorities.max(initial=self._max_priority))
            with uninterrupted():
                self._tree.set(self._positions(indices[present]), priorities**self.alpha)

    def state_dict(self) -> dict[str, Any]:
        """The buffer's whole state, for `torch.save`. As for a module, the tensors are views."""
        masses = self._tree.masses if self._tree else np.ones(len(self))
        stacks = {name: each.state_dict() for name, each in self._stacks.items()}
        return {
            "version": 3 if self._offset else 2 if stacks else 1,
            **({"offset": self._offset} if self._offset else {}),
            **({"stacks": stacks} if stacks else {}),
            "items": {k: torch.from_numpy(array[: len(self)]) for k, array in self._arrays.items()},
            "masses": torch.from_numpy(masses[: len(self) if self.alpha else 0]),
            "alpha": self.alpha,
            "added": self._added,
            "largest": self._max_priority,
            "random": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the `state_dict()` of a buffer with equal settings, or a smaller capacity."""
        if state_dict["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This buffer was saved in format {state_dict['version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade batchers."
            )
        size = DictTensor(state_dict["items"]).n_elems()
        if size > self.capacity or state_dict["alpha"] != self.alpha:
            raise ValueError(
                f"The saved buffer holds {size:,} items with alpha={state_dict['alpha']}, but this "
                f"one has capacity={self.capacity:,} and alpha={self.alpha}. Create it with the "
                "same alpha, and at least that capacity."
            )
        saved = state_dict.get("stacks", {})
        arrays = {key: tensor.numpy(force=True) for key, tensor in state_dict["items"].items()}
        if saved and (saved_stack := arrays[next(iter(saved))].shape[1]) != self._frame_stack:
            raise ValueError(
                f"The saved buffer has frame_stack={saved_stack}, and this one "
                f"{self._frame_stack}. Create it with the same frame_stack."
            )
        added, offset = state_dict["added"], state_dict.get("offset", 0)
        self._arrays, self._tree, self._stacks, self._added = {}, None, {}, 0
        self._offset, self._allocated = 0, max(self._allocated, size)
        if size:
            like = {k: saved.get(k.removeprefix("_"), {}).get("like") for k in arrays}
            self._allocate(arrays | {k: v.numpy() for k, v in like.items() if v is not None})
            for name, state in saved.items():
                self._stacks[name].load_state_dict(state)
            # When loading a smaller buffer, move its oldest item to the front, so that new items
            # follow its newest.
            shift = offset if size == self.capacity else added - size
            indices = np.arange(added - size, added)  # oldest first, as `_store_images` needs
            sources, positions = (indices - offset) % size, (indices - shift) % size
            n = max(1, _CHUNK * size // max(1, sum(array.nbytes for array in arrays.values())))
            for part in (slice(start, start + n) for start in range(0, size, n)):
                items = {key: array[sources[part]] for key, array in arrays.items()}
                items = items if saved else self._store_images(items, int(indices[part][-1]) + 1)
                for key, array in items.items():
                    self._arrays[key][positions[part]] = array
            if self._tree:
                self._tree.set(positions, state_dict["masses"].numpy(force=True)[sources])
            self._offset = shift
        self._added, self._max_priority = added, state_dict["largest"]
        self._rng.bit_generator.state = state_dict["random"]

    def _positions(self, indices: Array) -> Array:
        """The positions in the arrays of the items with these indices."""
        positions: Array = (indices - self._offset) % self.capacity
        return positions

    def _allocate(self, like: Arrays) -> None:
        for key in like.keys() & {"index", "weight"}:
            raise ValueError(f'The items have the key "{key}", which sample adds. Rename it.')
        stacks = find_stacks(like, self._frame_stack or 1)
        stored, item_bytes = dict(like), 17 if self.alpha else 0
        for name in stacks:
            item_bytes += like[name][0].nbytes // (self._frame_stack or 1)  # one new image per step
            ids = np.zeros((0, self._frame_stack or 1), np.int64)
            stored |= {key: ids for key in (name, f"_{name}") if key in like}
        item_bytes += sum(math.prod(array.shape[1:]) * array.itemsize for array in stored.values())
        self._require_memory(self._allocated, item_bytes)
        self._arrays = {  # the operating system commits their pages when they are first written
            k: np.empty((self._allocated, *v.shape[1:]), v.dtype) for k, v in stored.items()
        }
        self._like, self._stacks = {key: array[:0].copy() for key, array in like.items()}, stacks
        self._tree = SumTree(self._allocated) if self.alpha else None

    def _grow(self, allocated: int, capacity: int) -> None:
        """Move the items, oldest first, into arrays of length `allocated`, and set `capacity`."""
        self._require_memory(allocated, sum(array[:1].nbytes for array in self._arrays.values()))
        size = len(self)
        oldest = (self._added - size - self._offset) % self.capacity
        arrays = {k: np.empty((allocated, *v.shape[1:]), v.dtype) for k, v in self._arrays.items()}
        for key, old in self._arrays.items():
            np.concatenate([old[oldest:size], old[:oldest]], out=arrays[key][:size])
        tree = None
        if self._tree:
            tree = SumTree(allocated)
            tree.set(np.arange(size), np.roll(self._tree.masses[:size], -oldest))
        with uninterrupted():
            self._arrays, self._tree, self._offset = arrays, tree, self._added - size
            self._allocated, self.capacity = allocated, capacity

    def _store_images(self, items: Arrays, added: int) -> Arrays:
        """Store the images of `items` and replace them with ids. `added` includes these items."""
        keys = {name: [k for k in (name, f"_{name}") if k in items] for name in self._stacks}
        images = {name: self._stacks[name].split([items[k] for k in keys[name]]) for name in keys}
        for name, stacks in self._stacks.items():
            kept = images[name][-self.capacity :]
            ids = stacks.store(kept, newest=added - 1, oldest=added - self.capacity)
            items = items | {key: ids[:, i] for i, key in enumerate(keys[name])}
        return items

    def _pad(self, prefix: str, n_timesteps: int) -> None:
        """For `SequenceBuffer`: pad the items `[T, ...]` of the keys that start with `prefix`."""
        held = {key: array for key, array in self._arrays.items() if key.startswith(prefix)}
        step = sum(array[0, :1].nbytes for array in held.values())
        self._require_memory(self._allocated, n_timesteps * step)
        for key, old in held.items():
            new = np.zeros((self._allocated, n_timesteps, *old.shape[2:]), old.dtype)
            new[: len(self), : old.shape[1]] = old[: len(self)]
            self._arrays[key], self._like[key] = new, new[:0].copy()

    def _require_memory(self, n_items: int, item_bytes: int) -> None:
        require_memory(
            n_items * item_bytes,
            f"A replay buffer of {n_items:,} items of {item_bytes:,} bytes",
            "Lower its capacity (--buffer-size), store fewer keys, or use small uint8 images.",
        )


def _layout(arrays: Arrays, key: str) -> tuple[object, ...]:
    return (arrays[key].shape[1:], arrays[key].dtype) if key in arrays else ("no such key",)
