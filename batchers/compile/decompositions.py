"""Rewrites the operations whose default ONNX translation gives other results than torch.

The default translations use textbook formulas, which overflow or suffer from cancellation, and ONNX
Runtime's kernels treat NaN, negative indices and large integers differently from torch. Each
function here fixes a difference found by tests/compiling/test_operations.py, which compares every
common operation on edge values. Returning `NotImplemented` keeps the default.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from onnxscript import ir, opset18
from torch import Tensor

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])
Dims = int | Sequence[int] | None

# Layers that translate well as a whole, and would be slower if they were decomposed.
_NOT_DECOMPOSED = "linear matmul conv1d conv2d conv3d gru_cell lstm_cell gru lstm layer_norm"
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_ACTIVE: set[Callable[..., Any]] = set()


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """Torch's decompositions into core operations plus ours, for `run_decompositions`."""
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    kept = {getattr(aten, name) for name in _NOT_DECOMPOSED.split()}
    return {op: f for op, f in table.items() if op.overloadpacket not in kept} | _DECOMPOSITIONS


def translation_table() -> dict[Any, Callable[..., Any]]:
    """Overrides for `torch.onnx.export`, which would round every Python float to float32."""
    return {aten.scalar_tensor.default: _scalar}


def _scalar(
    s: float, dtype: int = ir.DataType.FLOAT, layout: str = "", device: str = "",
    pin_memory: bool = False,
) -> Any:  # fmt: skip
    value: Any = s
    if isinstance(s, float):
        value = ir.tensor(s, dtype=ir.DataType.DOUBLE)
        value = opset18.Constant(value=value)
    return opset18.Cast(value, to=ir.DataType.FLOAT if dtype == -1 else dtype)


def _replaces(*operations: Any) -> Callable[[Function], Function]:
    """Register a decomposition. Inside it, the same operations get their default translation."""

    def register(function: Function) -> Function:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            if function in _ACTIVE:
                return NotImplemented
            _ACTIVE.add(function)
            try:
                return function(*args, **kwargs)
            finally:
                _ACTIVE.remove(function)

        _DECOMPOSITIONS.update(dict.fromkeys(operations, decompose))
        return function

    return register


def _compute_in_float(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compute in a common floating-point dtype of at least 32 bits, as torch's kernels do."""

    @functools.wraps(function)
    def promoted(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        dtype = torch.result_type(tensors[0], tensors[-1])
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        wide = torch.promote_types(dtype, torch.float32)
        widened = [arg.to(wide) if isinstance(arg, Tensor) else arg for arg in args]
        return function(*widened, **kwargs).to(dtype)

    return promoted


def _promote(x: Tensor | float, y: Tensor | float) -> tuple[Tensor, Tensor]:
    """Convert both operands to tensors of their result's dtype."""
    dtype = torch.result_type(x, y)
    a, b = (
        v.to(dtype) if isinstance(v, Tensor) else torch.full((), v, dtype=dtype) for v in (x, y)
    )
    return a, b


# Exponentials and logarithms


@_replaces(aten.log1p.default)
@_compute_in_float
def _log1p(x: Tensor) -> Tensor:
    """The quotient cancels the error of rounding 1 + x (Goldberg, 1991)."""
    u = 1 + x
    return torch.where((u != 1) & (u != math.inf), u.log() * (x / (u - 1)), x)


@_replaces(aten.expm1.default)
@_compute_in_float
def _expm1(x: Tensor) -> Tensor:
    t = (x / 2).tanh()
    return torch.where(x.abs() > 0.5, x.exp() - 1, 2 * t / (1 - t))


@_replaces(aten.sigmoid.default)
@_compute_in_float
def _sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's sigmoid is exactly 0 below -18, where the log of torch's is still finite."""
    return 1 / (1 + (-x).exp())


@_replaces(aten.elu.default)
@_compute_in_float
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@_replaces(aten.softplus.default)
@_compute_in_float
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@_replaces(aten.pow.Tensor_Scalar)
def _pow(x: Tensor, exponent: float) -> Any:
    if isinstance(exponent, int) and 0 < exponent < 64 and not x.is_floating_point():
        return functools.reduce(torch.mul, [x] * exponent) * 1  # exact, unlike ONNX Runtime's
    # Torch computes these powers as square roots, which differ from `pow` at -inf.
    if exponent in (0.5, -0.5) and x.dtype != torch.float16:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return NotImplemented


@_replaces(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def _pow_of_tensor(x: Tensor, exponent: Tensor) -> Tensor:
    x, exponent = _promote(x, exponent)
    return x**exponent if x.is_floating_point() else (x.long() ** exponent.long()).to(x.dtype)


# Signs and angles


@_replaces(aten.where.self)
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Any:
    """ONNX Runtime turns -0.0 in `x` (but not in `y`) into 0.0, which can flip an atan2."""
    if len(_ACTIVE) > 1 or not x.is_floating_point() or x.ndim == 0:
        # Our other decompositions already allow for this, and a scalar `x` comes from masked_fill.
        return NotImplemented
    x, y = _promote(x, y)
    return x.masked_fill(~condition, 1) * y.masked_fill(condition, 1)


@_replaces(aten.trunc.default)
def _trunc(x: Tensor) -> Tensor:
    return torch.where(x > 0, x.floor(), x.ceil()) if x.is_floating_point() else x.clone()


@_replaces(aten.sign.default, aten.sgn.default)
def _sign(x: Tensor) -> Any:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@_replaces(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else x < 0


@_replaces(aten.copysign.Tensor, aten.copysign.Scalar)
@_compute_in_float
def _copysign(x: Tensor, sign: Tensor | float) -> Tensor:
    return x.abs() * (1 - 2 * _signbit(_promote(x, sign)[1]).to(x.dtype))


@_replaces(aten.atan2.default)
@_compute_in_float
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = (y.abs() / x.abs()).masked_fill(y.abs() == x.abs(), 1)  # also for two infinities
    angle = slope.masked_fill((y == 0) & (x == 0), 0).atan()
    return _copysign(torch.where(_signbit(x), math.pi - angle, angle), y)


@_replaces(aten.hypot.default)
@_compute_in_float
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    length = large * (1 + (small / large).masked_fill(large == 0, 0) ** 2).sqrt()
    return length.masked_fill((x.abs() == math.inf) | (y.abs() == math.inf), math.inf)


@_replaces(aten.fmax.default)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | (y != y), x, y)


@_replaces(aten.fmin.default)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | (y != y), x, y)


@_replaces(aten.relu.default)
def _relu(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x * (x > 0)


def _compare(operation: Any, x: Tensor, number: float) -> Any:
    """Torch rounds a Python number to float16 before comparing it with a float16 tensor."""
    return operation(x, float(np.float16(number))) if x.dtype == torch.float16 else NotImplemented


def _shift(operation: Any, x: Tensor, amount: Tensor | int) -> Any:
    """The default translation treats uint8 as int8."""
    return operation(x.long(), amount).byte() if x.dtype == torch.uint8 else NotImplemented


for _op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge):
    _replaces(_op.Scalar)(functools.partial(_compare, _op.Scalar))
for _op in (aten.__lshift__, aten.__rshift__):
    _replaces(_op.Scalar, _op.Tensor)(functools.partial(_shift, _op))


# Float64. For these operations, the default translation or the only kernel computes in float32.


def _for_float64(operation: Any, function: Callable[..., Any]) -> None:
    def decompose(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented

    _replaces(operation)(decompose)


@_replaces(aten.full.default)
def _full(size: Sequence[int], value: float, *, dtype: Any = None, **_: Any) -> Any:
    if dtype != torch.float64:
        return NotImplemented
    return torch.scalar_tensor(value, dtype=dtype).expand(size).clone()


@_replaces(aten.clamp.default)
def _clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Any:
    """In every dtype, ONNX Runtime replaces a missing bound with the largest finite number."""
    if not x.is_floating_point() or (x.dtype != torch.float64 and None not in (min, max)):
        return NotImplemented
    x = x if min is None else x.maximum(_promote(x, min)[1])
    return x if max is None else x.minimum(_promote(x, max)[1])


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return x / 2 * (1 + (x * math.sqrt(0.5)).erf())


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _asinh(x: Tensor) -> Tensor:
    large = x.sign() * (x.abs().log() + math.log(2))
    return torch.where(x.abs() > 1e30, large, x.asinh())


_for_float64(
    aten.full_like.default,
    lambda x, v, dtype=None, **_: torch.full(x.shape, v, dtype=dtype or x.dtype),
)
_for_float64(aten.hardtanh.default, lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val))
_for_float64(aten.gelu.default, _gelu)
_for_float64(aten._log_softmax.default, _log_softmax)
_for_float64(aten.leaky_relu.default, lambda x, slope=0.01: torch.where(x > 0, x, x * slope))
_for_float64(aten.isinf.default, lambda x: x.abs() == math.inf)
_for_float64(aten.tan.default, lambda x: x.sin() / x.cos())
_for_float64(aten.sinh.default, lambda x: (x.expm1() - (-x).expm1()) / 2)
_for_float64(aten.cosh.default, lambda x: (x.exp() + (-x).exp()) / 2)
_for_float64(aten.asinh.default, _asinh)
_for_float64(aten.acosh.default, lambda x: torch.where(x > 1e30, _asinh(x), x.acosh()))


# Division. The default translations round the quotient first, and divide integers as float32.


def _floor_differs(remainder: Tensor, y: Tensor) -> Tensor:
    """Where rounding a quotient down differs from rounding it towards zero."""
    return (remainder != 0) & ((remainder < 0) != (y < 0))


@_replaces(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(x: Tensor, y: Tensor) -> Tensor:
    x, y = _promote(x, y)
    if not x.is_floating_point():
        return x.remainder(y)
    remainder = x.fmod(y)
    return torch.where(_floor_differs(remainder, y), remainder + y, remainder)


@_replaces(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    x, y = _promote(x, y)
    if not x.is_floating_point():
        return x // y
    remainder = x.fmod(y)
    quotient = (x - remainder) / y - _floor_differs(remainder, y).to(x.dtype)
    return torch.where(y == 0, x / y, quotient.round())


@_replaces(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Tensor, y: Tensor, *, rounding_mode: str | None) -> Tensor:
    x, y = _promote(x, y)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // y
    if x.is_floating_point():
        return (x / y).trunc()
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0))).to(x.dtype)


# Reductions. ONNX Runtime's kernels skip some NaNs, and add and multiply integers as float64.


def _propagating_nan(reduce: Any, x: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    dims = _all_if_none(x, dim)
    result: Tensor = reduce(x, dims, keepdim)
    if not x.is_floating_point():
        return result
    return result.masked_fill(x.isnan().to(x.dtype).sum(dims, keepdim) > 0, math.nan)


def _all_if_none(x: Tensor, dim: Dims) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


@_replaces(aten.amax.default, aten.max.default)
def _amax(x: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _propagating_nan(torch.amax, x, dim, keepdim)


@_replaces(aten.amin.default, aten.min.default)
def _amin(x: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _propagating_nan(torch.amin, x, dim, keepdim)


@_replaces(aten.argmax.default)
def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if x.is_floating_point():
        x = x.clamp(max=torch.finfo(x.dtype).max).masked_fill(x.isnan(), math.inf)
    return x.argmax(dim, keepdim)


@_replaces(aten.argmin.default)
def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return (-x).argmax(dim, keepdim) if x.is_floating_point() else NotImplemented


@_replaces(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), (x.int() if x.dtype == torch.bool else x).argmax(dim, keepdim)


@_replaces(aten.min.dim)
def _min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), (x.int() if x.dtype == torch.bool else x).argmin(dim, keepdim)


@_replaces(aten.sum.dim_IntList)
def _sum(x: Tensor, dim: Dims, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dims = _all_if_none(x, dim)
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    if x.dtype != torch.int64 or dtype != torch.int64:
        return x.to(dtype).sum(dims, keepdim, dtype=dtype)
    high = x // 2**32  # each half's sum is exact in float64
    return high.sum(dims, keepdim) * 2**32 + (x - high * 2**32).sum(dims, keepdim)


@_replaces(aten.prod.dim_int)
def _prod(x: Tensor, dim: int, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if x.is_floating_point() or not isinstance(x.shape[dim], int):
        return x.prod(dim, keepdim)
    product = functools.reduce(torch.mul, x.unbind(dim))
    return product.unsqueeze(dim) if keepdim else product


@_replaces(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return torch.stack(list(itertools.accumulate(x.unbind(dim), torch.mul)), dim)


@_replaces(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    return x.sort(dim, descending)  # ONNX's sort is always stable


@_replaces(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = (part.narrow(dim, (x.shape[dim] - 1) // 2, 1) for part in x.sort(dim))
    if x.is_floating_point():
        values = values.masked_fill(x.isnan().any(dim, True), math.nan)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@_replaces(aten.linalg_vector_norm.default)
def _norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, **dtype: Any) -> Any:
    if not math.isinf(ord) or any(dtype.values()):
        return NotImplemented
    return (_amax if ord > 0 else _amin)(x.abs(), dim, keepdim)


@_replaces(aten.native_group_norm.default)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, channels: int, size: int,
    n_groups: int, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The default translation computes in float32, whatever the dtype."""
    groups = x.reshape(n, n_groups, -1).to(torch.promote_types(x.dtype, torch.float32))
    mean = groups.mean(2, keepdim=True)
    scale = ((groups - mean).square().mean(2, keepdim=True) + eps).rsqrt()
    y = ((groups - mean) * scale).reshape(n, channels, size)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape).to(x.dtype), mean[..., 0].to(x.dtype), scale[..., 0].to(x.dtype)


@_replaces(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


# Indexing. In torch these operations raise for a negative index, but ONNX counts from the end.


def _reject_negative(index: Tensor) -> Tensor:
    """`index`, with each negative entry replaced by one so large that ONNX Runtime raises."""
    return index.long().masked_fill(index < 0, 2**31 - 1)


def _crop_to_index(source: Tensor, index: Tensor) -> Tensor:
    """Torch lets the source of a scatter be larger than its index."""
    return source[tuple(slice(size) for size in index.shape)]


@_replaces(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The default translation does not broadcast the source."""
    return source.to(x.dtype).expand(x.shape).clone(memory_format=torch.contiguous_format)


@_replaces(aten.embedding.default)
def _embedding(weight: Tensor, index: Tensor, *args: Any) -> Any:
    return aten.embedding(weight, _reject_negative(index), *args)


@_replaces(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, _reject_negative(index))


@_replaces(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return x.gather(dim, _reject_negative(index))


@_replaces(aten.one_hot.default)
def _one_hot(index: Tensor, num_classes: int = -1) -> Any:
    if num_classes == -1:
        return NotImplemented
    classes = torch.arange(num_classes)
    inside = classes.index_select(0, index.reshape(-1)).view(index.shape)
    return (inside.unsqueeze(-1) == classes).long()


@_replaces(aten.scatter.src, aten.scatter.value)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    if isinstance(source, Tensor):
        return x.scatter(dim, _reject_negative(index), _crop_to_index(source, index))
    return x.scatter(dim, _reject_negative(index), source)


@_replaces(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_add(dim, _reject_negative(index), _crop_to_index(source, index))


@_replaces(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    index, source = _reject_negative(index), _crop_to_index(source, index)
    if reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    total = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
    mean = total.div(counts.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(counts == 0, x, mean)
