"""Runs an update for real, and then undoes it, in order to record it or to check a graph."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from ..recording import (
    Arguments,
    DispatchMode,
    Keywords,
    storage_of,
    tensors_in,
    view_of,
    written_by,
)
from ..refusals import refuse_here


class StepListener(Protocol):
    """Is told when an optimizer's `step` begins and when it has ended."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


_listeners: ContextVar[tuple[StepListener, ...]] = ContextVar("step_listeners", default=())


@contextlib.contextmanager
def listening(listener: StepListener) -> Iterator[None]:
    """Tell `listener` about this thread's optimizer steps within the block."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def is_rehearsing() -> bool:
    """Whether this thread is inside a `Rehearsal`."""
    return bool(_listeners.get())


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for listener in _listeners.get():
        listener.before_step(optimizer, any(map(callable, [*args[1:], *kwargs.values()])))


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for listener in _listeners.get():
        listener.after_step(optimizer)


# These hooks stay, since removing one would disturb a step in another thread.
register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)


class FunctionMode(TorchFunctionMode):
    """Inside a `with` block, every call of torch's Python API goes through `handler`."""

    def __init__(self, handler: Callable[[Any, Arguments, Keywords], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class Before(NamedTuple):
    """A weight's gradient and flag when a rehearsal began."""

    grad: Tensor | None
    requires_grad: bool


class Rehearsal(DispatchMode):
    """A block after which tensors, gradients, optimizers and torch's generator are restored.

    Tensors that the block created and then changed in place are restored too, so copy its results
    before it ends.

    Attributes:
        weights: the parameters, and other tensors that can have a `grad`, that the block has used.
        step_gradients: with `keeps_gradients`, copies of those that each optimizer step was given.
    """

    def __init__(self, keeps_gradients: bool = False) -> None:
        super().__init__()
        self._keeps_gradients = keeps_gradients
        self.weights: dict[Tensor, Before] = {}
        self.step_gradients: list[Tensor] = []
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._optimizers: dict[Optimizer, Any] = {}

    @contextlib.contextmanager
    def running(self, undo: bool = True) -> Iterator[None]:
        """The block. Without `undo`, that is left to an enclosing rehearsal."""
        random_state = torch.get_rng_state()
        try:
            with listening(self), FunctionMode(self._call), self:
                yield
        finally:
            if undo:
                torch.set_rng_state(random_state)
                self._undo()

    def run(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        for tensor in written_by(op, args, kwargs):
            if storage_of(tensor) not in self._storages:
                storage = tensor.untyped_storage()
                self._storages[storage_of(tensor)] = storage, storage.clone()
        return op(*args, **kwargs)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        state = {weight: dict(entries) for weight, entries in optimizer.state.items()}
        groups = list(map(dict, optimizer.param_groups))
        self._optimizers.setdefault(optimizer, (dict(vars(optimizer)), state, groups))
        grads = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        if self._keeps_gradients:
            self.step_gradients += [grad.clone() for grad in grads if grad is not None]

    def after_step(self, optimizer: Optimizer) -> None:
        pass

    def _call(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if view_of(args[0]) == view_of(args[1]):  # as after `weight.data += x`
                return None
            refuse_here(
                "it assigns to a tensor's data, which moves the tensor to other memory.",
                "Write in place, with tensor.data.copy_(...).",
            )
        for tensor in tensors_in((args, kwargs)):
            if nn.parameter.is_lazy(tensor):
                refuse_here("a lazy layer has no weights yet.", "Call the network once beforehand.")
            is_weight = isinstance(tensor, nn.Parameter) or (
                tensor.requires_grad and tensor.is_leaf
            )
            if is_weight and tensor not in self.weights:
                self.weights[tensor] = Before(tensor.grad, tensor.requires_grad)
        return func(*args, **kwargs)

    def _undo(self) -> None:
        for storage, contents in self._storages.values():
            if storage.nbytes() == contents.nbytes():  # an `out=` argument may have been resized
                storage.copy_(contents)
        for weight, before in self.weights.items():
            if weight.is_leaf:
                weight.grad, weight.requires_grad = before
        for optimizer, (attributes, state, groups) in self._optimizers.items():
            vars(optimizer).update(attributes)
            for weight in optimizer.state.keys() - state.keys():
                del optimizer.state[weight]
            pairs = [(optimizer.state[weight], entries) for weight, entries in state.items()]
            for current, saved in [*pairs, *zip(optimizer.param_groups, groups, strict=False)]:
                current.clear()
                current.update(saved)
