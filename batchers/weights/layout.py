"""An agent's copy for the workers, and its weights as plain bytes."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.agent import Agent
from ..data.arrays import Array, Memory
from .closures import rebind_functions
from .extra_state import ChangeLoader
from .snapshot import Path, View, put

CHANGED = ".changed"  # no name in a state_dict starts with a dot


class WeightLayout:
    """Where each tensor of an agent's `state_dict` lies in a run of `size` bytes.

    After them come the bytes of `CHANGED`: what the caller has changed outside the `state_dict`.
    Their number varies, and is written at the start.
    """

    def __init__(self, agent: Agent, views_of_weights: dict[Path, View]) -> None:
        self.size, self.views_of_weights = 64, views_of_weights
        self._places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        tensors = agent.state_dict()
        self.names = set(tensors)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise TypeError(
                    f'"{name}" in the agent\'s state_dict is a {type(tensor).__name__}, which '
                    "update could not copy. Keep such values in buffers, and run lazy modules "
                    "once before making the batcher."
                )
            self._places[name] = (self.size, tensor.shape, tensor.dtype)
            self.size += -(-tensor.nbytes // 64) * 64

    def written(self, memory: Memory) -> Array:
        """All the bytes of the last update that was written to `memory`."""
        return memory.view(self.size + int(memory.view(8).view(np.int64)[0]))

    def views(self, memory: Array) -> dict[str, Tensor]:
        """A `state_dict` whose tensors are windows on `memory`, and the rest as `CHANGED`."""
        data = torch.from_numpy(memory)
        return {CHANGED: data[self.size :]} | {
            name: data[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, shape, dtype) in self._places.items()
        }

    def check(self, state_dict: Mapping[str, Tensor]) -> None:
        """Refuse weights that are not this agent's."""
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
            shape = self._places[name][1]
            if not isinstance(given, Tensor):
                raise TypeError(f'The weight "{name}" is a {type(given).__name__}. {fix}')
            if given.shape != shape:
                raise ValueError(
                    f'The weight "{name}" has shape {list(given.shape)}, but the agent\'s has '
                    f"{list(shape)}. {fix}"
                )


class WeightMemory:
    """One memory of a `layout`. The caller writes an update into it, and the workers read it."""

    def __init__(self, layout: WeightLayout, memory: Memory) -> None:
        self._layout, self._memory = layout, memory
        self._owner: object = None  # of the bytes that `_tensors` are windows on
        self._tensors: dict[str, Tensor] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy a `state_dict`, with `CHANGED`, into the memory."""
        self._memory.view(8).view(np.int64)[0] = len(tensors[CHANGED])
        places = self.read()
        for name, tensor in tensors.items():
            places[name].copy_(tensor)

    def read(self) -> dict[str, Tensor]:
        """What was written, as windows on the memory."""
        data = self._layout.written(self._memory)
        if data.base is not self._owner:  # the memory is new, or has grown
            self._owner, self._tensors = data.base, self._layout.views(data)
        elif len(self._tensors[CHANGED]) != len(data) - self._layout.size:
            self._tensors[CHANGED] = torch.from_numpy(data)[self._layout.size :]
        return self._tensors


class WeightLoader:
    """Loads checked weights into an agent.

    Attributes:
        in_place: whether that is a plain copy. If a module has its own way of loading, which may
            replace its tensors, this is false and `load_state_dict` is called.
    """

    def __init__(self, agent: Agent, layout: WeightLayout) -> None:
        self._agent, self._layout, names = agent, layout, agent.state_dict().keys()
        self._load_changes = ChangeLoader(agent)
        tensors = dict(agent.named_parameters()) | dict(agent.named_buffers())
        self.in_place = names <= tensors.keys() and not any(map(_loads_itself, agent.modules()))
        paths = {name: name.rpartition(".") for name in names if self.in_place}
        self._places = [
            (n, agent.get_submodule(owner), key) for n, (owner, _, key) in paths.items()
        ]

    def __call__(self, weights: Mapping[str, Tensor]) -> None:
        self._load_changes(weights[CHANGED])
        if not self.in_place:
            self._agent.load_state_dict(
                {k: v for k, v in weights.items() if k in self._layout.names}
            )
        # An agent may replace a buffer while it acts, so each tensor is looked up anew.
        for name, module, key in self._places:
            getattr(module, key).copy_(weights[name])
        for path, view in self._layout.views_of_weights.items():
            put(self._agent, path, view.of(weights).clone())


def _loads_itself(module: nn.Module) -> bool:
    if type(module).__module__.startswith("batchers."):
        return False  # our own hooks act only on older keys, which never reach a worker
    methods = ("load_state_dict", "_load_from_state_dict")
    overrides = any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return overrides or bool(hooks)


def copy_agent(agent: Agent) -> Agent:
    """A copy of `agent` for acting: on the CPU, in eval mode, and sharing nothing with it."""
    if not isinstance(agent, Agent):
        raise TypeError(
            f"agent is {agent!r}, which is no instance of batchers.Agent. Subclass Agent, and "
            "pass an instance: MyAgent(), not MyAgent."
        )
    try:
        with _PlainTensors():
            copies: dict[int, Any] = {}
            copied = copy.deepcopy(agent, copies)
            rebind_functions(copies)
    except TypeError as error:
        raise unsendable("agent", agent, copy.deepcopy, error) from error
    copied.cpu().eval()
    return copied


def unsendable(name: str, value: Any, send: Callable[[Any], Any], error: Exception) -> TypeError:
    """The error for a `value` that `send` failed on. It names the innermost attribute at fault."""

    def fails(part: Any) -> bool:
        try:
            send(part)
        except Exception as other:
            return str(other) == str(error)
        return False

    for _ in range(8):  # objects can refer to themselves
        parts = dict(getattr(value, "__dict__", {}))
        parts |= parts.pop("_modules", {})
        culprit = next((key for key, part in parts.items() if fails(part)), None)
        if culprit is None:
            break
        name, value = f"{name}.{culprit}", parts[culprit]
    return TypeError(
        f"{name}, a {type(value).__name__}, cannot be pickled for the workers: {error}. Open "
        "files, locks and connections where they are used: inside the env function, or on the "
        "agent's first step."
    )


class _PlainTensors(TorchFunctionMode):
    """Lets `deepcopy` pass a tensor with a history, such as a hidden state kept on the module."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not (args[0].is_leaf and args[0].is_cpu):
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))
