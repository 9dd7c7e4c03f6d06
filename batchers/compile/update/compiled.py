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

from ...core.random_streams import is_compiling
from ...data.dict_tensor import DictTensor
from ...data.temporal import TemporalDictTensor
from .. import cache
from ..comparison import find_difference
from ..reachable import Reachable
from ..refusals import ONE_AT_A_TIME, Line, NotCompilable, explanation, summary
from . import rewrites
from .plan import Graph, GraphFailed, GuardFailed, Plan
from .rehearsal import Rehearsal
from .trace import Call, Trace, is_number, rehearse

MAX_GRAPHS = 8
FIRST_CHECKS = 3
CHECK_EVERY = 1009
_MAX_PLANS = 32  # several can share a graph, as when a gradient exists in one and not in another
_MAX_TRACES_IN_A_ROW = 24  # tracing takes longer than the eager function, which then runs instead
_TOO_MANY = "It may have up to {} graphs."
_TOO_SLOW = "It has been traced again at every call, so it now runs eagerly."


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
                    raise NotCompilable(
                        *_cause_of_misses(why, leaves, _TOO_MANY.format(MAX_GRAPHS))
                    )
                self._graphs[trace.key] = _graph_for(trace)
            del trace.recorder
        if self._misses_in_a_row == _MAX_TRACES_IN_A_ROW:
            slow = NotCompilable(*_cause_of_misses(set_up or why, leaves, _TOO_SLOW))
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
                _check(plan, call, leaves)
            result = plan.run(leaves)
        except GraphFailed as error:
            _outcome(plan.trace, call, leaves)  # raises the function's clearer error, if it has one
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
    from . import staging

    entry = staging.export(trace.recorder)
    cache.store(trace.key, entry)
    return Graph(entry)


def _check(plan: Plan, call: Call, leaves: list[Any]) -> None:
    """Raise unless the graph gives the results, gradients and tensors that the function gives."""
    found = _outcome(plan.trace, plan.run, leaves)
    # The tolerance is meant for numbers of about 1, and gradients are often far smaller.
    sizes = [
        x.abs().nan_to_num(0, 0, 0).max() for k, x in found.items() if "gradient" in k and x.numel()
    ]
    scale = min(float(max(sizes, default=1)), 1) or 1

    def scaled(outcome: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x / scale if "gradient" in name else x for name, x in outcome.items()}

    arrays = {name: x.numpy() for name, x in scaled(found).items()}
    if difference := find_difference(arrays, lambda: scaled(_outcome(plan.trace, call, leaves))):
        name, values = difference
        raise NotCompilable(
            None, f"the graph and the function give different values for {name}: {values}.",
            "Make it depend only on its arguments and on tensors. If it already does, ONNX "
            "computes one of its operations differently.",
        )  # fmt: skip


def _outcome(trace: Trace, call: Call, leaves: list[Any]) -> dict[str, Tensor]:
    """Rehearse `call`, and return what is compared.

    The weights that an optimizer leaves are not compared. It is the same optimizer both ways, and
    Adam turns the rounding error of a vanishing gradient into a full step.
    """
    rehearsal = Rehearsal(keeps_gradients=True)
    with rehearsal.running(), rewrites.plain_kernels(), trace.modes_restored():
        # Recomputing the weights lets the noise of `find_difference` tip a ReLU of the first layer.
        for weight in trace.weights:
            weight.data.copy_(weight.data * 1)
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        results, _ = _pytree.tree_flatten_with_path(call(copies))
        outcome = {f"the result{_pytree.keystr(path)}": value for path, value in results}
        grads = [*rehearsal.step_gradients, *(weight.grad for weight in trace.weights)]
        outcome |= {f"gradient {i}": grad for i, grad in enumerate(grads)}
        tensors = trace.tensors | {name: copies[i] for name, i in trace.arguments.items()}
        optimizers = [stage.optimizer for stage in trace.stages if stage.optimizer]
        stepped = {w for each in optimizers for group in each.param_groups for w in group["params"]}
        for name in (name for stage in trace.stages for name in stage.writes.values()):
            if isinstance(x := tensors.get(name), Tensor) and x not in stepped:
                outcome[f"a tensor {list(x.shape)} that is changed in place ({name})"] = x
        return {
            name: torch.atleast_1d(torch.as_tensor(value).detach()).double().clone()
            for name, value in outcome.items()
            if isinstance(value, Tensor) or is_number(value)
        }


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


def _cause_of_misses(
    why: str | GuardFailed | None, leaves: list[Any], consequence: str
) -> tuple[Line | None, str, str]:
    """The line, the cause and the remedy, for a call that no plan has fitted."""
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
    return line, f"{cause} {consequence}", remedy


def _detached(result: Any) -> Any:
    return _pytree.tree_map_only(Tensor, Tensor.detach, result)
