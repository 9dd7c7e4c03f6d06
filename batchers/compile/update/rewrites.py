"""Equivalents for the calls and operations that cannot be recorded as torch runs them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.random_streams import GivenNoise, Kind, torch_noise
from ..recording import Arguments, Keywords, tensors_in
from ..refusals import refuse_here

aten = torch.ops.aten
Draw = Callable[[Callable[[], Tensor]], Tensor]

_LEAVING_TORCH = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
_SCALED_BY_ALPHA = (torch.add, torch.sub, Tensor.add, Tensor.add_, Tensor.sub, Tensor.sub_)
_CLAMPS = (torch.clamp, torch.clip, Tensor.clamp, Tensor.clamp_, Tensor.clip, Tensor.clip_)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
EXACT_ON_INTEGERS = {
    op.Scalar for op in (aten.remainder, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
}


class _TorchNoise(GivenNoise):
    """Makes `batchers.distributions` and `replay` use only what a graph can hold."""

    def __init__(self, draw: Draw) -> None:
        super().__init__([])
        self._draw = draw

    def draw(self, kind: Kind, shape: tuple[int, ...]) -> Tensor:
        return self._draw(lambda: torch.from_numpy(torch_noise(kind, shape)))


@contextlib.contextmanager
def plain_kernels(draw: Draw = lambda sample: sample()) -> Iterator[None]:
    """Within the block, torch avoids what ONNX lacks, and `draw` makes our distributions' noise.

    Attention is not fused, and the gradient of `x[i] = y` is taken by indexing, not by strides.
    """
    by_indexing = torch.autograd._force_original_view_tracking(True)  # type: ignore[attr-defined]
    with by_indexing, _TorchNoise(draw), sdpa_kernel(SDPBackend.MATH):
        yield


def call(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Make a call of torch's Python API, or an equivalent one that can be recorded."""
    if func in _LEAVING_TORCH:
        refuse_here(
            "a tensor's values leave torch here, where a graph cannot follow them.",
            "Use torch's operations, or do this before or after the call.",
        )
    # A number among the arguments is a tensor here, whose value torch would read in these calls.
    if func in _SCALED_BY_ALPHA and isinstance(kwargs.get("alpha"), Tensor) and len(args) == 2:
        return func(args[0], args[1] * kwargs["alpha"], **{**kwargs, "alpha": 1})
    if func in _CLAMPS and len(list(tensors_in((args, kwargs)))) == 2:
        x, *bounds = args
        return func(x, *map(_bound, bounds), **{key: _bound(v) for key, v in kwargs.items()})
    if func is torch.full_like and len(args) == 2 and isinstance(args[1], Tensor):
        return torch.empty_like(args[0], **kwargs).copy_(args[1].detach())
    if func in _CONSTRUCTORS and args and _lists_tensors(args[-1]):
        dtype = kwargs.get("dtype") or (args[0].dtype if func is Tensor.new_tensor else None)
        return torch.as_tensor(_stacked(args[-1]), dtype=dtype)
    if func is torch.nn.functional.one_hot:
        return _one_hot(*args, **kwargs)
    if func is torch.lstm:  # ONNX has no gradient of its fused kernel
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return func(*args, **kwargs)
    return func(*args, **kwargs)


def in_integers(count: Tensor, number: Any) -> Arguments:
    """The operands of `step % 1e4` or the like. In float32, a large step would be rounded."""
    is_whole = isinstance(number, float) and number.is_integer() and abs(number) < 2**62
    return count, int(number) if is_whole and not count.is_floating_point() else number


def for_operation(op: Any, args: Arguments, kwargs: Keywords) -> Callable[..., Any] | None:
    """An equivalent of an ATen operation, if it needs one. Refuses one that has none."""
    name = op.overloadpacket.__name__
    if op is aten.convolution_backward.default:
        refuse_here(
            "ONNX has no gradient of a convolution.",
            "Freeze the convolutions, if they need no training.",
        )
    has_mask = op is aten.index.Tensor and any(
        i is not None and i.dtype == torch.bool for i in args[1]
    )
    if torch.Tag.dynamic_output_shape in op.tags and (has_mask or op is not aten.index.Tensor):
        refuse_here(
            "the shape of a result depends on a tensor's values, but a graph has fixed shapes.",
            "Keep the padding and give the mask to the losses, or select rows before the call.",
        )
    if name.startswith("_foreach_"):
        return _one_by_one(name.removeprefix("_foreach_"))
    if op is aten.multinomial.default and args[1] == 1:
        return _multinomial
    return _EQUIVALENTS.get(op)


def out_of_place(op: Any) -> Any:
    """The view operation that corresponds to one such as `squeeze_`."""
    name = op.overloadpacket.__name__
    if name in ("resize_", "resize_as_", "set_"):
        refuse_here(f"{name} moves a tensor to other memory.", "Make a new tensor instead.")
    return getattr(
        getattr(aten, name.removesuffix("_")), op._overloadname or "default", aten.transpose.int
    )


def _one_by_one(name: str) -> Callable[..., Any]:
    """A `_foreach_` operation as a loop over its lists. Gradient clipping uses these."""
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)

    def loop(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        columns = [arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args]
        results = [function(*row, **kwargs) for row in zip(*columns, strict=True)]
        return None if name.endswith("_") else results

    return loop


def _bound(bound: Any) -> Any:
    return torch.tensor(bound) if isinstance(bound, int | float) else bound


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and next(tensors_in(value), None) is not None


def _stacked(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack(list(map(_stacked, value)))
    return value.detach().reshape(()) if isinstance(value, Tensor) else torch.tensor(value)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own version reads the smallest and the largest index, to check them."""
    if num_classes < 0:
        refuse_here("one_hot takes its width from the largest index.", "Give it num_classes.")
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


# The next two draw the same numbers as torch's kernels do, for `torch.distributions`.


def _normal(mean: Tensor, std: Tensor, **generator: Any) -> Tensor:
    like = torch.broadcast_tensors(mean, std)[0].contiguous()
    return torch.empty_like(like).normal_(**generator) * std + mean


def _multinomial(probs: Tensor, n: int, replacement: bool = False, **generator: Any) -> Tensor:
    return (probs / torch.empty_like(probs).exponential_(**generator)).argmax(-1, keepdim=True)


# The exporter ignores a decomposition of the next two.


def _silu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def _mish_gradient(grad: Tensor, x: Tensor) -> Tensor:
    t = torch.nn.functional.softplus(x).tanh()
    return grad * (t + x * x.sigmoid() * (1 - t * t))


_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten._is_all_true.default: torch.all,
    aten.silu_backward.default: _silu_gradient,
    aten.mish_backward.default: _mish_gradient,
}
