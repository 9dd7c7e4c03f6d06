"""Lays an agent's weights out as plain bytes in a `Memory`, and loads them in a worker."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ..core.agent import Agent
from ..data.arrays import Array, Memory
from .extra_state import ChangeLoader
from .snapshot import Path, View, put

# The key of the pickled changes from `extra_state.py`. No name in a `state_dict` starts with a dot.
EXTRA_STATE = ".changed"


class WeightLayout:
    """The position of each tensor of an agent's `state_dict` in a buffer.

    The buffer starts with a header of 64 bytes. The tensors follow, each aligned to 64 bytes, and
    end at `size`. After them comes `EXTRA_STATE`: what the caller has changed outside the
    `state_dict`. Its length varies, and is stored in the header as an int64.
    """

    def __init__(self, agent: Agent, views_of_weights: dict[Path, View]) -> None:
        self.size, self.views_of_weights = 64, views_of_weights
        self._entries: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        tensors = agent.state_dict()
        self.names = set(tensors)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise TypeError(
                    f'"{name}" in the agent\'s state_dict is a {type(tensor).__name__}, which '
                    "update could not copy. Keep such values in buffers, and run lazy modules "
                    "once before making the batcher."
                )
            self._entries[name] = (self.size, tensor.shape, tensor.dtype)
            self.size += -(-tensor.nbytes // 64) * 64

    def written(self, memory: Memory) -> Array:
        """All the bytes of the last update that was written to `memory`."""
        return memory.view(self.size + int(memory.view(8).view(np.int64)[0]))

    def views(self, memory: Array) -> dict[str, Tensor]:
        """A `state_dict` whose tensors are views of `memory`, plus `EXTRA_STATE`."""
        data = torch.from_numpy(memory)
        return {EXTRA_STATE: data[self.size :]} | {
            name: data[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, shape, dtype) in self._entries.items()
        }

    def check(self, state_dict: Mapping[str, Tensor]) -> None:
        """Raise unless `state_dict` has this agent's keys and shapes."""
        fix = "Give an agent built like the one that the batcher was given, or its state_dict()."
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"update got a {type(state_dict).__name__}. {fix}")
        if state_dict.keys() != self.names:
            missing = sorted(self.names - state_dict.keys())
            unexpected = [name for name in state_dict if name not in self.names]
            raise ValueError(
                f"The weights do not fit: missing {missing}, unexpected {unexpected}. {fix}"
            )
        for name, given in state_dict.items():
            shape = self._entries[name][1]
            if not isinstance(given, Tensor):
                raise TypeError(f'The weight "{name}" is a {type(given).__name__}. {fix}')
            if given.shape != shape:
                raise ValueError(
                    f'The weight "{name}" has shape {list(given.shape)}, but the agent\'s has '
                    f"{list(shape)}. {fix}"
                )


class WeightMemory:
    """One `Memory` with a `layout`. The caller writes an update into it; the workers read it."""

    def __init__(self, layout: WeightLayout, memory: Memory) -> None:
        self._layout, self._memory = layout, memory
        self._buffer: object = None  # the buffer that `_tensors` are views of
        self._tensors: dict[str, Tensor] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy a `state_dict` and its `EXTRA_STATE` into the memory."""
        self._memory.view(8).view(np.int64)[0] = len(tensors[EXTRA_STATE])
        targets = self.read()
        for name, tensor in tensors.items():
            targets[name].copy_(tensor)

    def read(self) -> dict[str, Tensor]:
        """The tensors that were written, as views of the memory."""
        data = self._layout.written(self._memory)
        if data.base is not self._buffer:  # the memory is new, or has grown
            self._buffer, self._tensors = data.base, self._layout.views(data)
        elif len(self._tensors[EXTRA_STATE]) != len(data) - self._layout.size:
            self._tensors[EXTRA_STATE] = torch.from_numpy(data)[self._layout.size :]
        return self._tensors


class WeightLoader:
    """Loads weights, which the caller has already checked, into a worker's agent.

    Attributes:
        in_place: whether the weights are simply copied into the existing tensors. It is false if a
            module customises loading, and so might replace its tensors. `load_state_dict` is called
            in that case.
    """

    def __init__(self, agent: Agent, layout: WeightLayout) -> None:
        self._agent, self._layout, names = agent, layout, agent.state_dict().keys()
        self._load_changes = ChangeLoader(agent)
        tensors = dict(agent.named_parameters()) | dict(agent.named_buffers())
        custom_loading = any(map(_has_custom_loading, agent.modules()))
        self.in_place = names <= tensors.keys() and not custom_loading
        paths = {name: name.rpartition(".") for name in names if self.in_place}
        self._targets = [
            (n, agent.get_submodule(owner), key) for n, (owner, _, key) in paths.items()
        ]

    def __call__(self, weights: Mapping[str, Tensor]) -> None:
        self._load_changes(weights[EXTRA_STATE])
        if not self.in_place:
            self._agent.load_state_dict(
                {k: v for k, v in weights.items() if k in self._layout.names}
            )
        # An agent may replace a buffer while it acts, so each tensor is looked up every time.
        for name, module, key in self._targets:
            getattr(module, key).copy_(weights[name])
        for path, view in self._layout.views_of_weights.items():
            put(self._agent, path, view.of(weights).clone())


def _has_custom_loading(module: nn.Module) -> bool:
    methods = ("load_state_dict", "_load_from_state_dict")
    overrides = any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return overrides or bool(hooks)
