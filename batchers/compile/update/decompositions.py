"""What an update needs beyond an agent's decompositions: gradients, and some faster forms."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..decompositions import decomposition_table

aten = torch.ops.aten
_FOR_AGENTS = decomposition_table()


# ONNX has no gamma function, which the Beta distribution needs. These three shift x up by 6 with
# the recurrence of the gamma function, and then use Stirling's series. Below 0 they give NaN.


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """x, x + 1, ..., x + 5 in a last dimension, and x + 6, in float64."""
    x = x.double().masked_fill(x < 0, math.nan)
    return x[..., None] + torch.arange(6), x + 6


def _lgamma(x: Tensor) -> Tensor:
    steps, z = _shifted(x)
    series = (1 / 12 - (1 / 360 - 1 / (1260 * z**2)) / z**2) / z
    result = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - steps.log().sum(-1)
    return result.to(torch.result_type(x, 1.0))


def _digamma(x: Tensor) -> Tensor:
    steps, z = _shifted(x)
    series = (1 / 12 - (1 / 120 - 1 / (252 * z**2)) / z**2) / z**2
    return (z.log() - 0.5 / z - series - (1 / steps).sum(-1)).to(torch.result_type(x, 1.0))


def _polygamma(n: int, x: Tensor) -> Any:
    if n != 1:
        return NotImplemented
    steps, z = _shifted(x)
    series = (1 / 6 - (1 / 30 - 1 / (42 * z**2)) / z**2) / z**3
    return (1 / z + 0.5 / z**2 + series + (1 / steps**2).sum(-1)).to(torch.result_type(x, 1.0))


def _relu_gradient(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    """A product, since ONNX Runtime's Where is slow."""
    return grad * (x > threshold).to(grad.dtype)


def _bias_gradient(
    x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **dtype: Any
) -> Any:
    """A sum over rows as a matrix product, which is faster in ONNX Runtime."""
    if (
        x.ndim == 2
        and list(dims or ()) == [0]
        and x.dtype == torch.float32
        and not any(dtype.values())
    ):
        total = x.new_ones(1, len(x)) @ x
        return total if keepdim else total[0]
    return _FOR_AGENTS[aten.sum.dim_IntList](x, dims, keepdim, **dtype)


def _lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """Polyak averaging, without the choice of a formula for each element."""
    is_far = isinstance(weight, float | int) and weight >= 0.5
    return end - (end - start) * (1 - weight) if is_far else start + (end - start) * weight


DECOMPOSITIONS: dict[Any, Any] = {
    # The exporter is made for inference: it lacks many gradients, and it translates the batch norm
    # of training as that of evaluation.
    **{
        op: decomposition
        for op, decomposition in torch._decomp.decomposition_table.items()
        if op not in _FOR_AGENTS and re.search("_backward|batch_norm", str(op))
    },
    aten.lgamma.default: _lgamma,
    aten.digamma.default: _digamma,
    aten.polygamma.default: _polygamma,
    aten.threshold_backward.default: _relu_gradient,
    aten.sum.dim_IntList: _bias_gradient,
    aten.lerp.Scalar: _lerp,
    aten.lerp.Tensor: _lerp,
    aten.where.self: lambda *_: NotImplemented,  # one node instead of four, but -0.0 may become 0.0
}
