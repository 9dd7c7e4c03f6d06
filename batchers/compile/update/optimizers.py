"""Steps an optimizer between two stages of a graph."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

_KEYS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"


class Stepper:
    """Calls `optimizer.step()`, or for plain Adam, torch's fused kernel directly.

    That kernel takes a twentieth of the time of the default `step`, and a fifth of that of a fused
    one, whose time goes into Python.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups: list[_Group] = []

    def __call__(self) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if hooks or type(optimizer) not in (Adam, AdamW):
            optimizer.step()
            return
        if len(groups) != len(self._groups) or not all(
            map(_Group.is_current, self._groups, groups)
        ):
            self._groups = [_Group(optimizer, settings) for settings in groups]
        if all(map(_Group.fits_kernel, self._groups)):
            for group in self._groups:
                group.step()
        else:
            optimizer.step()


class _Group:
    """The kernel's arguments for one of Adam's parameter groups."""

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any]) -> None:
        self._optimizer, self._settings = optimizer, settings
        self._objects = self._current_objects()
        self._weights = [weight for weight in settings["params"] if weight.grad is not None]
        states = [optimizer.state.get(weight, {}) for weight in self._weights]
        *self._moments, self._counts = ([s[key] for s in states if key in s] for key in _KEYS)
        self._count_arrays = [count.numpy() for count in self._counts]
        # The first step creates the state, and the kernel needs one memory layout for all tensors.
        tensors = itertools.chain(self._weights, *self._moments)
        self._is_ready = bool(states and all(states)) and all(map(Tensor.is_contiguous, tensors))

    def is_current(self, settings: dict[str, Any]) -> bool:
        """Whether the same weights have gradients, and their state is in the same tensors."""
        objects = self._current_objects()
        is_same = settings is self._settings and len(objects) == len(self._objects)
        return is_same and all(map(operator.is_, objects, self._objects))

    def fits_kernel(self) -> bool:
        settings = self._settings
        are_numbers = isinstance(settings["lr"], float) and isinstance(settings["betas"][0], float)
        return self._is_ready and are_numbers and settings["amsgrad"] == bool(self._moments[2])

    def step(self) -> None:
        settings, weights = self._settings, self._weights
        for count in self._count_arrays:
            count[()] += 1
        kernel = torch._fused_adamw_ if settings["decoupled_weight_decay"] else torch._fused_adam_
        grads: list[Any] = [weight.grad for weight in weights]
        means, squares, maxima = self._moments
        with torch.no_grad():
            kernel(
                weights, grads, means, squares, maxima, self._counts, lr=settings["lr"],
                beta1=settings["betas"][0], beta2=settings["betas"][1], eps=settings["eps"],
                weight_decay=settings["weight_decay"], amsgrad=settings["amsgrad"],
                maximize=settings["maximize"],
            )  # fmt: skip
        torch.autograd.graph.increment_version(weights)  # as any other in-place operation does

    def _current_objects(self) -> list[Any]:
        state = self._optimizer.state
        stepped = [weight for weight in self._settings["params"] if weight.grad is not None]
        return [*stepped, *state, *itertools.chain.from_iterable(map(dict.values, state.values()))]
