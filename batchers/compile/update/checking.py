"""Compares one call of an update's graph with the eager function. Both are rehearsals."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ..comparison import find_difference
from ..refusals import NotCompilable
from . import rewrites
from .plan import Plan
from .rehearsal import Rehearsal
from .trace import Call, Trace, is_number


def check(plan: Plan, call: Call, leaves: list[Any]) -> None:
    """Raise unless the graph gives the results, gradients and tensors that the function gives."""
    found = outcome_of(plan.trace, plan.run, leaves)
    # The tolerance is meant for numbers of about 1, and gradients are often far smaller.
    sizes = [
        x.abs().nan_to_num(0, 0, 0).max() for k, x in found.items() if "gradient" in k and x.numel()
    ]
    scale = min(float(max(sizes, default=1)), 1) or 1

    def scaled(outcome: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x / scale if "gradient" in name else x for name, x in outcome.items()}

    arrays = {name: x.numpy() for name, x in scaled(found).items()}
    if difference := find_difference(arrays, lambda: scaled(outcome_of(plan.trace, call, leaves))):
        name, values = difference
        raise NotCompilable(
            None, f"the graph and the function give different values for {name}: {values}.",
            "Make it depend only on its arguments and on tensors. If it already does, ONNX "
            "computes one of its operations differently.",
        )  # fmt: skip


def outcome_of(trace: Trace, call: Call, leaves: list[Any]) -> dict[str, Tensor]:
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
