"""Rows of unequal length in padded `[B, T, ...]` tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from .dict_tensor import DictTensor, check_alike, compact, describe, unchecked

if TYPE_CHECKING:
    from typing import Self

    import pandas as pd


class TemporalDictTensor(DictTensor):
    """A mapping of names to tensors `[B, T, ...]`, in which row i has `lengths[i]` valid steps.

    Attributes:
        lengths: int64 `[B]`. T for every row unless given.
        info: a `DictTensor` with one value per row, `[B, ...]`.
    """

    __module__ = "batchers"

    def __init__(
        self,
        mapping: Mapping[str, Tensor],
        lengths: Tensor | Sequence[int] | None = None,
        info: Mapping[str, Tensor] | None = None,
    ) -> None:
        first = next(iter(mapping.values()), None)
        size: tuple[int, ...]
        if first is None:
            given = torch.as_tensor([] if lengths is None else lengths)
            size = (given.numel(), int(given.max()) if given.numel() else 0)
        else:
            size = (*getattr(first, "shape", ()), 0, 0)[:2]  # `set` raises for a bad value
        self._n_timesteps = size[1]
        self.lengths = torch.full(size[:1], size[1], device=getattr(first, "device", None))
        super().__init__(mapping)
        if lengths is not None:
            self.lengths = self._checked_lengths(torch.as_tensor(lengths))
        self.info = DictTensor(info)
        if self.info and self.info.n_elems() != size[0]:
            raise ValueError(
                f"info has {self.info.n_elems()} rows, but the batch has {size[0]}. "
                "Give one value per row."
            )

    def n_elems(self) -> int:
        """B, the number of rows."""
        return self.lengths.shape[0]

    def n_timesteps(self) -> int:
        """T, the number of steps per row, padding included."""
        return self._n_timesteps

    def mask(self) -> Tensor:
        """Bool `[B, T]`: true at valid steps, false in the padding."""
        return torch.arange(self._n_timesteps, device=self.lengths.device) < self.lengths[:, None]

    def step(self, t: int) -> DictTensor:
        """Step `t` of every row, `[B, ...]`. A row that is too short gives its padding."""
        if not -self._n_timesteps <= t < self._n_timesteps:
            raise IndexError(f"There is no step {t} in a batch of {self._n_timesteps} steps.")
        return unchecked({key: tensor[:, t] for key, tensor in self.items()})

    def time_slice(self, start: int | None = None, stop: int | None = None) -> Self:
        """Steps `start:stop` of every row, `[B, stop - start, ...]`.

        A slice that starts after step 0 drops `agent_state/*` from `info`: it would be stale.
        """
        start, stop, _ = slice(start, stop).indices(self._n_timesteps)
        part = self._with_tensors({key: tensor[:, start:stop] for key, tensor in self.items()})
        part._n_timesteps = max(stop - start, 0)
        part.lengths = (self.lengths - start).clamp(0, part._n_timesteps)
        if start > 0:
            part.info = self.info.select(k for k in self.info if not k.startswith("agent_state/"))
        return part

    def last_step(self) -> DictTensor:
        """The last valid step of every row, `[B, ...]`."""
        if (self.lengths == 0).any():
            raise ValueError(
                f"Rows {(self.lengths == 0).nonzero()[:, 0].tolist()} have no step. "
                "Leave them out first: batch[batch.lengths > 0]."
            )
        rows = torch.arange(self.n_elems(), device=self.lengths.device)
        return unchecked({key: tensor[rows, self.lengths - 1] for key, tensor in self.items()})

    def valid_steps(self) -> DictTensor:
        """All valid steps, row after row, `[lengths.sum(), ...]`."""
        index = self.mask().flatten().nonzero()[:, 0]
        return unchecked({key: tensor.flatten(0, 1) for key, tensor in self.items()})[index]

    def to_pandas(self) -> pd.DataFrame:
        """A DataFrame with one line per valid step: `row`, `t`, every key, and every key of `info`.

        A vector of up to 32 numbers is spread over columns `key[0]`, `key[1]`, ...; anything larger
        stays an array in one cell. A column name that is already taken gets `_` appended.
        """
        import pandas as pd

        row, t = self.mask().nonzero(as_tuple=True)
        columns: dict[str, Any] = {}
        for key, tensor in [*self.valid_steps().items(), *self.info[row].items()]:
            while key in columns or key in ("row", "t"):
                key += "_"
            array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
            if array.ndim == 2 and array.shape[1] <= 32:
                columns |= {f"{key}[{i}]": array[:, i] for i in np.arange(array.shape[1])}
            else:
                columns[key] = array if array.ndim == 1 else list(array)
        return pd.DataFrame({"row": row.numpy(force=True), "t": t.numpy(force=True), **columns})

    def merge(self, other: Mapping[str, Tensor]) -> Self:
        """Combine the keys and the `info` of both. Where both have a key, `other` wins."""
        merged = super().merge(other)
        if isinstance(other, TemporalDictTensor):
            if not other.lengths.equal(self.lengths):
                raise ValueError(
                    f"The lengths differ: {self.lengths} and {other.lengths}. Merge batches that "
                    "describe the same steps, or use cat to add rows."
                )
            merged.info = self.info | other.info
        return merged

    __or__ = merge

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`, padding them with zeros to the largest T."""
        check_alike(parts, leading=2)
        n_timesteps = max(part._n_timesteps for part in parts)

        def pad(x: Tensor) -> Tensor:
            return torch.cat([x, x.new_zeros(len(x), n_timesteps - x.shape[1], *x.shape[2:])], 1)

        return cls(
            {key: torch.cat([pad(part[key]) for part in parts]) for key in parts[0]},
            torch.cat([part.lengths for part in parts]),
            DictTensor.cat([part.info for part in parts]),
        )

    def __eq__(self, other: object) -> bool:
        """Whether both have the same keys, values (padding included), lengths and `info`."""
        if not isinstance(other, TemporalDictTensor):
            return NotImplemented
        same_rows = self.lengths.equal(other.lengths) and self.info == other.info
        return same_rows and super().__eq__(other)

    def __repr__(self) -> str:
        lengths = ", ".join(map(str, self.lengths[:16].tolist()))
        lines = [*describe(self), f"    lengths: [{lengths}{', ...' * (self.n_elems() > 16)}]"]
        if self.info:
            lines += ["    info:", *describe(self.info, indent=" " * 8)]
        return "\n".join(["TemporalDictTensor(", *lines, ")"])

    def __getstate__(self) -> dict[str, Any]:
        rows = {"lengths": compact(self.lengths), "info": self.info}
        return super().__getstate__() | rows | {"n_timesteps": self._n_timesteps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.lengths, self.info = state["lengths"], state["info"]
        self._n_timesteps = state["n_timesteps"]

    def _missing_key_hint(self, missing: str) -> str:
        return (
            "It is in the batch's info."
            if missing in self.info
            else super()._missing_key_hint(missing)
        )

    def _check_shape(self, key: str, tensor: Tensor) -> None:
        size = (self.n_elems(), self._n_timesteps)
        if tensor.shape[:2] != size:
            expected = f" = [{size[0]}, {size[1]}, ...]" if self else ""
            raise ValueError(
                f'"{key}" has shape {list(tensor.shape)}, not [B, T, ...]{expected}. '
                "Give one value per step, or put one value per row in info."
            )

    def _checked_lengths(self, lengths: Tensor) -> Tensor:
        are_integers = not lengths.is_floating_point() or lengths.numel() == 0
        in_range = ((lengths >= 0) & (lengths <= self._n_timesteps)).all()
        if not (are_integers and in_range and lengths.shape == self.lengths.shape):
            raise ValueError(
                f"lengths is {lengths}. Give {self.n_elems()} integers, one per row, "
                f"from 0 to T = {self._n_timesteps}."
            )
        return lengths.to(self.lengths)

    def _with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        new = super()._with_tensors(tensors)
        new.info = unchecked(dict(self.info.items()))  # so that `set` does not affect the original
        return new

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        new = super()._map(function)
        new.lengths, new.info = function(self.lengths), self.info._map(function)
        return new


def streams_of(batch: TemporalDictTensor) -> Tensor:
    """An id `[B]` for each row's environment and player, which is the same in later batches."""
    if "env_index" not in batch.info:
        return torch.arange(batch.n_elems(), device=batch.lengths.device)
    return batch.info["env_index"] + 2**32 * batch.info.get("player", 0)


def unchecked_batch(
    tensors: dict[str, Tensor], lengths: Tensor, info: dict[str, Tensor], n_timesteps: int
) -> TemporalDictTensor:
    """Build a `TemporalDictTensor` without checking that the shapes agree."""
    return _unflatten([*tensors.values(), lengths, unchecked(info)], (list(tensors), n_timesteps))


def _unflatten(children: Iterable[Any], context: tuple[list[str], int]) -> TemporalDictTensor:
    new = object.__new__(TemporalDictTensor)  # unchecked: pytree leaves need not be tensors
    *tensors, new.lengths, new.info = children
    keys, new._n_timesteps = context
    new._tensors = dict(zip(keys, tensors, strict=True))
    return new


_pytree.register_pytree_node(
    TemporalDictTensor,
    lambda d: ([*d.values(), d.lengths, d.info], (list(d), d.n_timesteps())),
    _unflatten,
    serialized_type_name="batchers.TemporalDictTensor",
)
torch.serialization.add_safe_globals([TemporalDictTensor])
