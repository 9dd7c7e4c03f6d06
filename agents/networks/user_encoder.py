"""Wraps a user's encoder for a ready-made network, and preserves its layers' train/eval modes."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from batchers import DictTensor, TemporalDictTensor

from .collectives import all_gather_cat


class UserEncoder(nn.Module):
    """A user's encoder. It is called once on `example` observations to find its output `size`.

    Attributes:
        unregistered: the trainable weights that it uses, but that are not among its `parameters`.
    """

    def __init__(self, make: Callable[..., Any], space: Space[Any], example: DictTensor) -> None:
        super().__init__()
        name = getattr(make, "__name__", type(make).__name__)
        shapes = {key: ["n", *rows.shape[1:]] for key, rows in example.items()}
        self._keys = list(example)
        try:
            if isinstance(make, nn.Module):
                raise TypeError("it is an instance, but each network needs to make its own copy")
            self.module = make(space)
            self.modes = LayerModes(self.module)
            self.eval()
            with torch.no_grad(), UsedParameters() as used:
                features = self.module(example)
        except Exception as error:
            raise ValueError(
                f"The encoder {name} failed: {error!r}. Give a class or function that takes the "
                f"observation space and returns a module. The module is called with {shapes}."
            ) from error
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        if not isinstance(features, Tensor) or features.ndim != 2 or found[0] != example.n_elems():
            raise ValueError(
                f"The encoder {name} returned {found} for {example.n_elems()} observations. Return "
                "one row of features for each, [n, F]; flatten(1) may be missing."
            )
        self.size = features.shape[1]
        self.unregistered = used.outside(self.module)
        self.train()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.modes.apply(self.module, mode)
        return self

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        # Pass only the keys that the agent saw when it acted: a learner's batch also holds the
        # future. Pass copies, because the encoder may edit them in place and other networks read
        # the same batch.
        inputs = DictTensor({key: observation[key].clone() for key in self._keys})
        return self.module(inputs).float()

    def observe(self, batch: TemporalDictTensor) -> None:
        """For an `on_policy` encoder, update the running statistics of layers like BatchNorm."""
        if self.training and self.modes.on_policy:
            self.modes.update_statistics(
                self.module,
                lambda: self({key: all_gather_cat(batch[key][batch.mask()]) for key in self._keys}),
                batch,
            )


class LayerModes:
    """Records which layers of a user's module began in train mode. The rest stay in eval mode.

    Attributes:
        on_policy: whether the module stays in eval mode for learning, as it is when it acts. A
            probability ratio or a KL divergence would otherwise measure dropout's noise, or
            BatchNorm's batch statistics.
    """

    def __init__(self, module: nn.Module) -> None:
        self.on_policy = False
        self._in_train_mode = {name for name, layer in module.named_modules() if layer.training}

    def apply(self, module: nn.Module, training: bool) -> None:
        """Put each layer of `module` into its mode for learning, or into eval mode."""
        module.train(training and not self.on_policy)
        for name, layer in module.named_modules():
            layer.training &= name in self._in_train_mode

    @torch.no_grad()
    def update_statistics(
        self, module: nn.Module, forward: Callable[[], object], batch: TemporalDictTensor
    ) -> None:
        """Call `forward` on `batch` once, with the layers that have buffers in train mode."""
        module.train()
        for name, layer in module.named_modules():
            layer.training &= name in self._in_train_mode and any(
                True for _ in layer.buffers(False)
            )
        try:
            has_statistics = any(layer.training for layer in module.modules())
            # A single step has no variance.
            if has_statistics and all_gather_cat(batch.lengths).sum() > 1:
                forward()
        finally:
            self.apply(module, True)


def on_policy(encoder: Any) -> Any:
    """Keep a user's `encoder` in eval mode, so that it learns and acts as the same function."""
    if isinstance(encoder, UserEncoder):
        encoder.modes.on_policy = True
        encoder.train()
    return encoder


class UsedParameters(TorchFunctionMode):
    """Records every trainable parameter that an operation reads inside its block."""

    def __init__(self) -> None:
        super().__init__()
        self._used: set[nn.Parameter] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            parts = argument if isinstance(argument, list | tuple) else [argument]
            self._used.update(p for p in parts if isinstance(p, nn.Parameter) and p.requires_grad)
        return func(*args, **(kwargs or {}))

    def outside(self, module: nn.Module) -> list[nn.Parameter]:
        """The recorded parameters that are not among `module.parameters()`."""
        return list(self._used - set(module.parameters()))
