"""Deduplicates the images of stacked frames, so that a replay buffer stores each only once.

Transitions carry no information about their order, so an image is recognised by its bytes. A sample
is therefore correct whatever was added: across episode ends, for n-step transitions, and for any
number of environments.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._utils.memory import require_memory
from ..data.arrays import Array, Arrays
from ..data.schema import family

_BLOCK = 2**22  # images are allocated and freed in blocks of this many bytes
_RECENT = 4096  # the number of recent images to match against, if the buffer has that many items


class Stacks:
    """Stores the images of one key, such as `frame` and its `_frame`, under consecutive ids.

    Args:
        like: example stacks of that key, `[n, ...]`.
        size: the number of images per stack. They lie along its first axis, or else its last.
    """

    def __init__(self, key: str, like: Array, size: int) -> None:
        self._key, self._size = key, size
        self._axis = 1 if like.shape[1] == size else -1
        self._image = np.zeros(np.moveaxis(like, self._axis, 1).shape[2:], like.dtype)
        self._per_block = max(1, _BLOCK // self._image.nbytes)
        self._blocks: dict[int, Array] = {}
        self._last_use: dict[int, int] = {}  # by block: the newest item that has an image in it
        self._checksums: dict[int, int] = {}  # of full blocks, which never change
        self._count = 0
        self._recent: dict[int, int] = {}  # an image's id, by the hash of its bytes
        self._tails: dict[int, None] = {}  # hashes of recent stacks without their oldest image
        # Counts of all items so far, and of those that overlapped no other stack.
        self._n_checked = self._n_unstacked = 0

    def split(self, columns: list[Array]) -> list[list[list[bytes]]]:
        """Split the stacks into images, as bytes indexed by `[item][column][image]`.

        Raises if the columns do not look like stacked frames. No image is stored yet.
        """
        arrays = [np.moveaxis(column, self._axis, 1) for column in columns]
        if any(a.shape[2:] != self._image.shape or a.dtype != self._image.dtype for a in arrays):
            raise ValueError(
                f'The images in "{self._key}" differ from those in the buffer, which are '
                f"{self._image.dtype} {list(self._image.shape)}. Add the same kind every time."
            )
        distinct: dict[bytes, bytes] = {}  # so that all stacks share one copy of an image
        items = [
            [[distinct.setdefault(image := i.tobytes(), image) for i in stack] for stack in item]
            for item in zip(*arrays, strict=True)
        ]
        tails = dict.fromkeys(hash(tuple(stack[1:])) for item in items for stack in item)

        def continues(stack: list[bytes]) -> bool:
            head = hash(tuple(stack[:-1]))
            return head in tails or head in self._tails or len(set(stack[:-1])) < len(stack) - 1

        def overlaps(first: list[bytes], last: list[bytes]) -> bool:
            return any(first[h:] == last[:-h] for h in range(1, self._size))

        n_checked = self._n_checked + len(items)
        n_unstacked = self._n_unstacked
        n_unstacked += sum(
            not (continues(item[0]) or overlaps(item[0], item[-1])) for item in items
        )
        if n_checked >= 4 and n_unstacked > 0.75 * n_checked:
            raise ValueError(
                f'frame_stack is {self._size}, but "{self._key}" is not a stack: it does not '
                "shift by one image per step. Stack frames with "
                "gymnasium.wrappers.FrameStackObservation as the outermost wrapper, or leave "
                "frame_stack out."
            )
        self._n_checked, self._n_unstacked = n_checked, n_unstacked
        self._tails |= tails
        _forget_oldest(self._tails, _RECENT + 2 * len(tails))
        return items

    def store(self, items: list[list[list[bytes]]], newest: int, oldest: int) -> Array:
        """Store the images that `split` returned, and return their ids `[n, columns, size]`.

        `newest` is the index of the last of `items`. Images that are used only by items before the
        index `oldest` are freed.
        """
        # An image older than this window is stored again. Otherwise every image that recurs would
        # keep its whole block alive.
        window = min(_RECENT, newest + 1 - oldest) + 2 * len(items)
        distinct = dict.fromkeys(image for item in items for stack in item for image in stack)
        since = self._count - window
        id_of = {image: self._id_for(image, since) for image in distinct}
        ids = np.array([[[id_of[i] for i in stack] for stack in item] for item in items])
        self._last_use |= dict.fromkeys(np.unique(ids // self._per_block).tolist(), newest)
        _forget_oldest(self._recent, window + len(distinct))
        filling = self._count // self._per_block
        for block, last_use in list(self._last_use.items()):
            if last_use < oldest and block != filling:
                del self._blocks[block], self._last_use[block]
                self._checksums.pop(block, None)
        return ids

    def read(self, ids: Array) -> Array:
        """Rebuild the stacks `[n, ...]` from their image `ids` `[n, size]`."""
        blocks, positions = (part.ravel().tolist() for part in np.divmod(ids, self._per_block))
        images = np.array(
            [self._blocks[b][position] for b, position in zip(blocks, positions, strict=True)]
        )
        stacks = images.reshape(*ids.shape, *self._image.shape)
        return np.ascontiguousarray(np.moveaxis(stacks, 1, self._axis))

    def state_dict(self) -> dict[str, Any]:
        """The stored images, as views of the blocks, with a checksum for each block."""
        for block in self._blocks.keys() - self._checksums.keys():
            if block < self._count // self._per_block:
                self._checksums[block] = zlib.crc32(self._blocks[block].data)
        checksums = {
            block: self._checksums.get(block) or zlib.crc32(images.data)
            for block, images in self._blocks.items()
        }
        stack = np.moveaxis(np.stack([self._image] * self._size)[None], 1, self._axis)
        return {
            "like": torch.from_numpy(stack.copy()),
            "blocks": {block: torch.from_numpy(images) for block, images in self._blocks.items()},
            "checksums": checksums,
            "last_use": dict(self._last_use),
            "counts": [self._count, self._per_block, self._n_checked, self._n_unstacked],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`. Checksums are verified while copying, so a file is read only once."""
        self._count, self._per_block, self._n_checked, self._n_unstacked = state["counts"]
        self._last_use = dict(state["last_use"])
        for block, images in state["blocks"].items():
            self._blocks[block] = images.numpy(force=True).copy()
            if zlib.crc32(self._blocks[block].data) != state["checksums"][block]:
                raise ValueError("The saved replay buffer is damaged. Restore it from a copy.")

    def _id_for(self, image: bytes, since: int) -> int:
        """The id of `image`, which is stored first unless it already has an id from `since` on."""
        image_id = self._recent.get(hash(image), -1)
        block, position = divmod(image_id, self._per_block)
        is_held = image_id >= since and block in self._blocks
        if is_held and self._blocks[block][position].tobytes() == image:  # hashes may collide
            return image_id
        block, position = divmod(self._count, self._per_block)
        if block not in self._blocks:
            require_memory(_BLOCK, "A replay buffer's next images", "Lower its capacity.")
            self._blocks[block] = np.zeros((self._per_block, *self._image.shape), self._image.dtype)
        self._blocks[block][position].reshape(-1)[:] = np.frombuffer(image, self._image.dtype)
        self._recent.pop(hash(image), None)  # so that it is the last to be forgotten
        self._recent[hash(image)] = self._count
        self._count += 1
        return self._count - 1


def find_stacks(like: Arrays, size: int) -> dict[str, Stacks]:
    """Make a `Stacks` for each frame key of `like` `[n, ...]` that stacks `size` images."""
    if size == 1:
        return {}
    frames = {key: array for key, array in like.items() if family(key) == "frame"}
    names = [k for k, v in frames.items() if v.ndim > 2 and size in (v.shape[1], v.shape[-1])]
    if not names:
        shapes = {key: list(array.shape[1:]) for key, array in frames.items()}
        raise ValueError(
            f"frame_stack is {size}, but the items' frames have the shapes {shapes}. Give the "
            "size of a stack's first or last axis, or leave frame_stack out."
        )
    return {name: Stacks(name, frames[name], size) for name in names}


def _forget_oldest(table: dict[Any, Any], keep: int) -> None:
    if len(table) > 2 * keep:  # prune rarely, because it visits every key
        for key in list(table)[:-keep]:
            del table[key]
