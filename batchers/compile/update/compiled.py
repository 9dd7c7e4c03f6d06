"""The function that `compile_update` returns. It finds or makes a plan for each call."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from ..._utils.interrupts import uninterrupted
from ...core.random_streams import is_compiling
from ...data.dict_tensor import DictTensor
from ...data.temporal import TemporalDictTensor
from .. import cache
from ..reachable import Reachable
from ..refusals import ONE_AT_A_TIME, Line, NotCompilable, explanation, summary
from .checking import check, outcome_of
from .plan import Graph, GraphFailed, GuardFailed, Plan
from .trace import Call, Trace, is_number, rehearse

MAX_GRAPHS = 8
FIRST_CHECKS = 3
CHECK_EVERY = 1009
_MAX_PLANS = 32  # several can share a graph, as when a gradient exists in one and not in another
_MAX_TRACES_IN_A_ROW = 24  # tracing takes longer than the eager function, which then runs instead


class CompiledUpdate:
    """Calls `function` through graphs, each of which is checked for as long as it runs.

    A graph's first `FIRST_CHECKS` calls, and one in `CHECK_EVERY` after those, are first rehearsed
    both ways and compared. The graph's result is always the one that is used, so neither the checks
    nor the cache ever change a bit of what is learned.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._reachable = function, Reachable(function)
        self._graphs: dict[str, Graph] = {}
        self._plans: list[tuple[Any, Plan]] = []  # with their signatures, the latest used first
        self._misses_in_a_row = 0  # the calls since the last one that an existing plan served

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():  # another compiled function is calling this one
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        signature = _flatten((*args, kwargs), leaves), torch.is_grad_enabled()

        def call(leaves: list[Any]) -> Any:
            *others, keywords = _pytree.tree_structure((*args, kwargs)).unflatten(leaves)
            return self._function(*others, **keywords)

        try:
            return self._call(call, leaves, signature)
        except NotCompilable as error:
            refusal = explanation(error, self._function, "compiled", "Or leave compile_update out.")
            raise refusal from error.__cause__

    def __get__(self, instance: Any, owner: Any = None) -> "CompiledUpdate":
        """As the decorator of a method, give each instance graphs of its own."""
        if instance is None or not hasattr(self._function, "__closure__"):
            return self
        name = f"compiled {self._function.__qualname__}"
        if name not in vars(instance):
            vars(instance)[name] = CompiledUpdate(self._function.__get__(instance))
        return vars(instance)[name]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledUpdate, (self._function,)  # a copy finds its own tensors

    def _call(self, call: Call, leaves: list[Any], signature: Any) -> Any:
        # `why` is what kept the most recent plan with this signature from being used.
        why: str | GuardFailed | None = None
        for i, (its_signature, plan) in enumerate(self._plans):
            if its_signature != signature or not plan.fits_gradients():
                continue
            if path := plan.outdated_by():
                why = why or path
                continue
            try:
                result = self._run(plan, call, leaves)
            except GuardFailed as failure:
                why = why or failure
                continue
            self._plans.insert(0, self._plans.pop(i))
            self._misses_in_a_row = 0
            return result

        self._misses_in_a_row += 1
        if self._misses_in_a_row > _MAX_TRACES_IN_A_ROW and self._misses_in_a_row % CHECK_EVERY:
            return _detached(call(leaves))
        with ONE_AT_A_TIME:
            trace, set_up = rehearse(call, leaves, self._reachable)
            if trace.key not in self._graphs:
                if len(self._graphs) == MAX_GRAPHS:
                    raise _miss(why, leaves, f"It may have up to {MAX_GRAPHS} graphs.")
                self._graphs[trace.key] = _graph_for(trace)
            del trace.recorder
        if self._misses_in_a_row == _MAX_TRACES_IN_A_ROW:
            slow = _miss(set_up or why, leaves, "Each call needs a trace, so it now runs eagerly.")
            warnings.warn(str(explanation(slow, self._function, "sped up", "")), RuntimeWarning, 3)
        if set_up:
            return _detached(call(leaves))
        plan = Plan(self._graphs[trace.key], trace, self._reachable)
        self._plans = [(signature, plan), *self._plans[: _MAX_PLANS - 1]]
        try:
            return self._run(plan, call, leaves)
        except GuardFailed as failure:
            cause = "the graph and the function disagree about a condition here."
            raise NotCompilable(
                failure.guard.line, cause, "Check it outside the function."
            ) from None

    def _run(self, plan: Plan, call: Call, leaves: list[Any]) -> Any:
        n_calls = plan.graph.n_calls
        try:
            if n_calls < FIRST_CHECKS or n_calls % CHECK_EVERY == 0:
                check(plan, call, leaves)
            result = plan.run(leaves)
        except GraphFailed as error:
            # This raises the function's own, clearer error, if it has one.
            outcome_of(plan.trace, call, leaves)
            raise NotCompilable(
                None, f"ONNX Runtime failed where PyTorch does not ({summary(error.args[0])}).",
                "Write it with more common operations, on float32 and int64 tensors.",
            ) from error.__cause__  # fmt: skip
        plan.graph.n_calls += 1
        return result


def _graph_for(trace: Trace) -> Graph:
    if entry := cache.load(trace.key):
        with contextlib.suppress(Exception):  # a new export then replaces the entry
            return Graph(entry)
    with uninterrupted():  # an interrupted export corrupts torch's global state
        from . import staging

        entry = staging.export(trace.recorder)
    cache.store(trace.key, entry)
    return Graph(entry)


def _flatten(value: Any, leaves: list[Any]) -> Any:
    """Append the leaves of `value` in pytree order, which is several times faster than pytree.

    Returns:
        All that must be the same in two calls for one graph to serve both.
    """
    if isinstance(value, DictTensor):
        leaves += (tensors := value._tensors).values()
        kinds = [(key, x.shape, x.dtype, x.is_cpu, x.requires_grad) for key, x in tensors.items()]
        if isinstance(value, TemporalDictTensor):
            return kinds, _flatten((value.lengths, value.info), leaves)
        return kinds, None
    if type(value) is dict:
        return [(key, _flatten(part, leaves)) for key, part in value.items()]
    if isinstance(value, tuple | list) and type(value) is not torch.Size:
        return type(value), [_flatten(part, leaves) for part in value]
    leaves.append(value)
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.is_cpu, value.requires_grad
    if type(value) is float or is_number(value):
        return isinstance(value, int | np.integer)
    if value is None or isinstance(value, bool | np.bool_ | str):
        return repr(value)
    raise TypeError(
        f"An argument is a {type(value).__name__}, but a compiled update takes tensors, numbers "
        "and DictTensors. Convert an array with torch.as_tensor. Let the function find modules, "
        "optimizers and settings in its closure, or as attributes of self."
    )


def _miss(why: str | GuardFailed | None, leaves: list[Any], consequence: str) -> NotCompilable:
    """Explain why no plan has fitted a call."""
    line: Line | None = None
    if isinstance(why, str):
        cause = f'it may read "{why}", which keeps changing, and is a constant in a graph.'
        remedy = "Pass it as an argument, or keep it in a tensor that you change in place."
    elif why:
        line, cause = why.guard.line, "this line needs a Python number, which keeps changing."
        remedy = "Use the argument only in arithmetic with tensors, or keep it constant."
    else:
        shapes = list(dict.fromkeys(str(list(x.shape)) for x in leaves if isinstance(x, Tensor)))
        cause = f"its arguments have yet other shapes or flags now ({', '.join(shapes[:4])})."
        remedy = "Keep the shapes fixed: collect segments, or pad each batch to one size."
    return NotCompilable(line, f"{cause} {consequence}", remedy)


def _detached(result: Any) -> Any:
    return _pytree.tree_map_only(Tensor, Tensor.detach, result)
