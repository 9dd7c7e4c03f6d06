"""Named tensors that share a first dimension."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

if TYPE_CHECKING:
    from typing import Self

    Rows = int | slice | Tensor | np.ndarray[Any, Any] | list[int] | list[bool]

FORMAT_VERSION = 1  # of a pickled container


class DictTensor(Mapping[str, Tensor]):
    """A mapping of names to tensors `[B, ...]`.

    A string index gives a tensor; any other index gives rows. `len` counts the keys, as for any
    mapping, and `n_elems()` is B. Only `set` changes a container: other methods return a new one,
    which shares its tensors with the old one where it can.
    """

    __module__ = "batchers"  # pickles use the public path, so that this file can move

    def __init__(self, mapping: Mapping[str, Tensor] | None = None) -> None:
        self._tensors: dict[str, Tensor] = {}
        for key, tensor in (mapping or {}).items():
            self.set(key, tensor)

    def n_elems(self) -> int:
        """B, the number of rows; 0 if there are no keys."""
        for tensor in self._tensors.values():
            return tensor.shape[0]
        return 0

    def set(self, key: str, tensor: Tensor) -> None:
        """Add or replace one tensor `[B, ...]`, in place. `d[key] = tensor` does the same."""
        if not isinstance(key, str):
            raise TypeError(f"The key {key!r} is not a string. Name each tensor with a string.")
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f'"{key}" is a {type(tensor).__name__}, not a tensor. Convert it with '
                'torch.as_tensor, and give nested values flat keys such as "frame/goal".'
            )
        self._check_shape(key, tensor)
        self._tensors[key] = tensor

    __setitem__ = set

    def select(self, *keys: str | Iterable[str]) -> Self:
        """Keep only these keys: `select("a", "b")` or `select(["a", "b"])`."""
        names = [name for key in keys for name in ([key] if isinstance(key, str) else key)]
        return self._with_tensors({name: self[name] for name in names})

    def merge(self, other: Mapping[str, Tensor]) -> Self:
        """Combine the keys of both, also written `a | b`. Where both have a key, `other` wins."""
        merged = self._with_tensors(dict(self._tensors))
        for key, tensor in other.items():
            merged.set(key, tensor)
        return merged

    __or__ = merge

    def add_prefix(self, prefix: str) -> Self:
        """Put `prefix` in front of every key."""
        return self._with_tensors({prefix + key: tensor for key, tensor in self.items()})

    def strip_prefix(self, prefix: str) -> Self:
        """Keep only the keys that start with `prefix`, and remove the prefix from them."""
        return self._with_tensors(
            {k[len(prefix) :]: v for k, v in self.items() if k.startswith(prefix)}
        )

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> Self:
        """Move every tensor to `device`. On Apple's `mps`, float64 becomes float32."""
        if isinstance(device, torch.dtype):
            raise TypeError(
                f"to({device}) would also convert actions and flags. Give a device, or convert "
                f"one key: d.set(key, d[key].to({device}))."
            )
        return self._map(lambda tensor: on_device(tensor, device, non_blocking))

    def clone(self) -> Self:
        """A copy that shares no memory."""
        return self._map(Tensor.clone)

    def detach(self) -> Self:
        """The same values without gradients."""
        return self._map(Tensor.detach)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`, which must all have the same keys."""
        if parts and type(parts[0]) is not cls:
            return type(parts[0]).cat(parts)
        check_alike(parts, leading=1)
        return parts[0]._with_tensors(
            {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        )

    @overload
    def __getitem__(self, index: str) -> Tensor: ...
    @overload
    def __getitem__(self, index: Rows) -> Self: ...
    def __getitem__(self, index: str | Rows) -> Tensor | Self:
        """A tensor by name, or rows by int, slice, indices or boolean mask. An int keeps B = 1."""
        if isinstance(index, str):
            try:
                return self._tensors[index]
            except KeyError:
                raise KeyError(f"No key {index!r}. {self._missing_key_hint(index)}") from None
        rows = _row_index(index)
        if _can_index_select(rows):
            return self._map(lambda tensor: take_rows(tensor, rows))
        return self._map(lambda tensor: tensor[rows])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def __eq__(self, other: object) -> bool:
        """Whether both have the same keys, shapes and values."""
        if not isinstance(other, DictTensor) or type(other) is not type(self):
            return NotImplemented
        return self.keys() == other.keys() and all(v.equal(other[k]) for k, v in self.items())

    def __repr__(self) -> str:
        return "\n".join(["DictTensor(", *describe(self), ")"]) if self else "DictTensor()"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "tensors": {k: compact(v) for k, v in self.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This batch was saved in format {state['version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade batchers."
            )
        self._tensors = state["tensors"]

    def _missing_key_hint(self, missing: str) -> str:
        if not self:
            return (
                "The container has no keys. If this is agent_info, give it to execute or collect."
            )
        if any(key.startswith(f"{missing}/") for key in self):
            return f"It is nested: use strip_prefix('{missing}/'). The keys are {list(self)}."
        return f"The keys are {list(self)}."

    def _check_shape(self, key: str, tensor: Tensor) -> None:
        if tensor.ndim == 0:
            raise ValueError(f'"{key}" is a scalar. Give it one row per element: shape [B, ...].')
        if self._tensors and tensor.shape[0] != self.n_elems():
            raise ValueError(
                f'"{key}" has {tensor.shape[0]} rows, but "{next(iter(self))}" has '
                f"{self.n_elems()}. Give every tensor the same first dimension."
            )

    def _with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        """A container with the same rows that holds `tensors` instead. Shapes are not checked."""
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__, _tensors=tensors)
        return new

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to every tensor that has one entry per row."""
        return self._with_tensors({key: function(tensor) for key, tensor in self.items()})


def unchecked(tensors: dict[str, Tensor]) -> DictTensor:
    """Wrap `tensors` in a `DictTensor` without checking their shapes, for hot loops."""
    new = object.__new__(DictTensor)
    new._tensors = tensors
    return new


def on_device(tensor: Tensor, device: torch.device | str, non_blocking: bool = False) -> Tensor:
    """Move `tensor` to `device`, in a dtype that the device supports."""
    if device == "cpu" and tensor.is_cpu:  # the usual case, for which `to` is slow
        return tensor
    if tensor.dtype == torch.float64 and str(device).startswith("mps"):
        tensor = tensor.float()
    return tensor.to(device, non_blocking=non_blocking)


def take_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[index]`, for indices `[n]` that are not negative. It is three times as fast."""
    has_kernel = tensor.is_cpu and tensor.dtype not in (torch.uint16, torch.uint32, torch.uint64)
    return tensor.index_select(0, index) if has_kernel else tensor[index]


def compact(tensor: Tensor) -> Tensor:
    """Copy `tensor` if it is a view, because pickle would write a view's whole storage."""
    is_view = tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
    return tensor.detach().clone() if is_view else tensor


def describe(tensors: Mapping[str, Tensor], indent: str = "    ") -> list[str]:
    """One aligned line per key, with its shape and dtype."""
    width = max(map(len, tensors), default=0) + 1
    return [
        f"{indent}{key + ':':<{width}} {list(tensor.shape)} "
        + str(tensor.dtype).removeprefix("torch.")
        + ("" if tensor.device.type == "cpu" else f" on {tensor.device}")
        for key, tensor in tensors.items()
    ]


def check_alike(parts: Sequence[DictTensor], leading: int) -> None:
    """Raise if `parts` differ in their keys, or in shape after the `leading` dimensions."""
    if not parts:
        raise ValueError("cat got nothing to join. Give it at least one container.")
    first = parts[0]
    for i, part in enumerate(parts):
        if type(part) is not type(first):
            raise TypeError(
                f"Part 0 is a {type(first).__name__} and part {i} a {type(part).__name__}. "
                "Join containers of one kind; valid_steps() removes the time dimension."
            )
        if part.keys() != first.keys():
            raise ValueError(
                f"Parts 0 and {i} do not both have the keys {sorted(first.keys() ^ part.keys())}. "
                "Use select to keep the keys that they share."
            )
        for key, tensor in part.items():
            if tensor.shape[leading:] != first[key].shape[leading:]:
                raise ValueError(
                    f'"{key}" has shape {list(first[key].shape)} in part 0 and '
                    f"{list(tensor.shape)} in part {i}. Join parts whose values have one shape."
                )


def _can_index_select(rows: slice | Tensor) -> TypeGuard[Tensor]:
    """Whether `rows` are indices on the CPU, none of them negative, and no graph is recorded."""
    if type(rows) is not Tensor or torch.overrides.has_torch_function_unary(rows):
        return False
    is_plain = rows.dtype == torch.int64 and rows.is_cpu and not torch.compiler.is_compiling()
    return is_plain and len(rows) > 0 and rows.min().item() >= 0


def _row_index(index: Rows) -> slice | Tensor:
    if isinstance(index, slice):
        return index
    if not isinstance(index, tuple | bool):
        rows = torch.as_tensor(index.copy() if isinstance(index, np.ndarray) else index)
        if rows.ndim <= 1 and not (rows.is_floating_point() and rows.numel()):
            return rows.reshape(-1) if rows.dtype == torch.bool else rows.reshape(-1).long()
    raise IndexError(
        f"{index!r} does not select rows. Give an int, a slice, or one dimension of indices or "
        "booleans. For time, use step, time_slice or valid_steps."
    )


_pytree.register_pytree_node(
    DictTensor,
    lambda d: (list(d.values()), list(d)),
    lambda tensors, keys: unchecked(dict(zip(keys, tensors, strict=True))),
    serialized_type_name="batchers.DictTensor",
)
torch.serialization.add_safe_globals([DictTensor])
