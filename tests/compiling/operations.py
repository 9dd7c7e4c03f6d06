"""Common torch operations as Python expressions, and the edge values to try them on.

`x` and `y` are `[n, 4]`, and hold every pair of edge values between them. `z` is `[n, 4]` of
ordinary values with ties, `mask` has empty and full rows, and `index` holds numbers from 0 to 3.
"""

import itertools
import math
import re

import torch


def each(template, names):
    return [template.replace("@@", name) for name in names.split()]


def lines(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


ANY_DTYPE = [
    *each("x @@ y", "+ * / == != < <= > >="),
    *each("torch.@@(x, y)", "maximum minimum logical_and logical_or logical_xor"),
    *each("x.@@(1)", "prod amax amin any all count_nonzero"),
    *each("x.@@()", "float double bool sign logical_not"),
    *lines("""
        x.max(1); x.min(1); x.sort(dim=1, stable=True); x.sort(dim=1, descending=True, stable=True)
        torch.where(mask, x, y); x.masked_fill(mask, 1); x * mask; x + 1; x * 0.5; x / 3; x > 0.5
        x.gather(1, index); x[:, [3, -1, 0]]; x.scatter(1, index[:, :1], y); x.flip(1)
        x.roll(1, 1); x.repeat(1, 2); x.repeat_interleave(2, 1); torch.cat([x, z.float()], 1)
        torch.stack([x, y], 2).transpose(1, 2); F.pad(x, (1, 2)); torch.ones_like(x)
        x.view(-1, 2, 2).tril(); x[:, 1::2]; assigned(x, mask, 1); assigned(x, (..., 1), y[:, 0])
    """),
]
NUMBERS = [
    *each("x.@@()", "abs neg square relu"),
    *each("x.@@(1)", "argmax argmin diff"),
    *lines("""
        x - y; 1 - x; x // nonzero(y); x % nonzero(y); x.fmod(nonzero(y)); x // 3; x % 3
        x.div(nonzero(y), rounding_mode="trunc"); x.div(nonzero(y), rounding_mode="floor")
        x.clamp(1, 5); x.clamp(min=0); x.clamp(y, y.maximum(z)); z ** 3; x.topk(2).values
        z.long(); z.to(torch.int16); z.scatter_add(1, index, z); z[:, None] @ z[:, :, None]
    """),
]
WHOLE = [*each("x @@ y", "& | ^"), "~x", "x.sum(1)", "x.cumsum(1)"]
INTEGERS = [
    *lines("x << 1; x >> 1; x.to(torch.uint8); x.sqrt(); z.exp(); 2 ** index; F.one_hot(index, 4)"),
    "torch.isin(x, torch.tensor([0, 1], dtype=x.dtype))",
]
FLOATS = [
    *each("x.@@()", "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid logit erf"),
    *each("x.@@()", "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinc erfc"),
    *each("x.@@()", "floor ceil round trunc frac isnan isinf isfinite isposinf signbit nan_to_num"),
    *each("F.@@(x)", "elu selu celu silu mish softplus softsign logsigmoid leaky_relu relu6"),
    *each("F.@@(x)", "hardtanh hardsigmoid hardswish tanhshrink softshrink hardshrink glu"),
    *each("torch.@@(x, y)", "atan2 logaddexp hypot copysign xlogy pow fmax fmin isclose"),
    *each("x.@@(1)", "softmax log_softmax logsumexp"),
    *each(
        "x.abs().@@(1)", "sum mean cumsum nansum"
    ),  # where terms cancel, the order of a sum changes its rounding
    *each("z.@@(1)", "std var cumprod logcumsumexp"),
    *each("far.@@(1)", "std softmax log_softmax logsumexp"),
    *each("F.@@(z, z.flip(1), reduction='none')", "mse_loss smooth_l1_loss huber_loss"),
    *lines("""
        x.sigmoid().log(); x.softmax(1).log(); x.sign() * x.abs().log1p(); x.deg2rad()
        F.group_norm(image.view(-1, 4, 4), 2, ones / 2, ones)
        x ** 2; x ** 0.5; x ** -1; 2 ** x; x % 6.25; x == 0.1; x.clamp(-0.1, 0.1); 1 / -x
        1 / torch.where(mask, x, y); 1 / x.masked_fill(~mask, 1)
        1 / x.trunc(); 1 / x.round(); 1 / x.relu(); 1 / (x * mask)
        x + 0.1 == 0.2; x - 0.1 == 0; x * 0.1 == 0.1; x / 0.1 == 1; x < 0.1; x >= 0.1
        x.clamp(max=0.1) == x; torch.full_like(x, 0.1) == x; x.new_full([4], 0.1) == x
        x.masked_fill(mask, torch.finfo(x.dtype).min); z.round(decimals=1); z.lerp(z.flip(1), 0.3)
        F.gelu(x.clamp(max=6e4))
        F.gelu(x, approximate="tanh"); F.softplus(x, 2, 5); F.prelu(x, ones[:1] / 4)
        z.masked_fill(~mask, -math.inf).softmax(1); z.masked_fill(~mask, -math.inf).logsumexp(1)
        z.masked_fill(~mask, -math.inf).log_softmax(1); (z * mask).sum(1) / mask.sum(1)
        z.norm(dim=1); z.norm(1, 1); x.norm(math.inf, 1); F.normalize(z * mask)
        F.cosine_similarity(z * mask, z); torch.cdist(z[:, :, None], z[:, :, None])
        F.layer_norm(z, [4]); F.layer_norm(far, [4]); F.group_norm(far, 1); F.rms_norm(z, [4])
        F.batch_norm(z, ones, ones, ones, ones); F.linear(z, weight, ones); z @ weight
        torch.einsum("ni,nj->nij", z, z); F.embedding(index, weight); weight[index]
        torch.bucketize(x, ones.cumsum(0) - 2); z.median(1).values
        z.scatter_reduce(1, index, z.flip(1), "amax"); z.index_select(1, torch.tensor([2, 0]))
        z.scatter_reduce(1, index, z.flip(1), "mean"); torch.linalg.cross(z[:, 1:], z[:, :3])
        F.binary_cross_entropy_with_logits(far - 20050, mask.to(z.dtype), reduction="none")
        F.cross_entropy(z, index[:, 0], reduction="none")
        attention(z, attn_mask=mask[:, None, None]); attention(z, is_causal=True)
        attention(z, attn_mask=(mask.to(z.dtype)).log()[:, None, None])
    """),
]
IMAGES = lines("""
    F.conv2d(image, weight[None, None, :3, :3], padding=1); F.conv1d(image[:, 0], weight[..., None])
    F.conv_transpose2d(image, weight[None, None, :2, :2], stride=2); F.max_pool2d(image, 2)
    F.max_pool2d(image, 3, 2, ceil_mode=True); F.avg_pool2d(image, 3, 2, 1)
    F.max_pool2d(image.log(), 2); F.avg_pool2d(image, 3, 2, ceil_mode=True)
    F.avg_pool2d(image, 3, 1, 1, count_include_pad=False); F.adaptive_avg_pool2d(image, 1)
    F.adaptive_avg_pool2d(image, 3); F.adaptive_max_pool2d(image, 2); F.instance_norm(image)
    F.interpolate(image, size=7); F.interpolate(image, size=7, mode="bilinear")
    F.interpolate(image, size=3, mode="bilinear", antialias=True); F.unfold(image, 2)
    F.interpolate(image, size=7, mode="nearest-exact"); F.pixel_unshuffle(image, 2)
    F.interpolate(image, size=7, mode="bicubic"); F.interpolate(image, size=3, mode="area")
    F.pad(image, [1] * 4, "reflect"); F.pad(image, [1] * 4, "circular")
    F.pad(image, [1] * 4, "replicate"); image.rot90(1, (2, 3)); image.diagonal(0, 2, 3)
""")


def expressions(dtype):
    if dtype == torch.bool:
        return ANY_DTYPE + WHOLE
    if not dtype.is_floating_point:
        return ANY_DTYPE + NUMBERS + WHOLE + INTEGERS
    found = ANY_DTYPE + NUMBERS + FLOATS + IMAGES
    if dtype == torch.float16:  # torch lacks two of these, and is inexact itself in the others
        return [
            each
            for each in found
            if not re.search(r"cdist|antialias|x\.prod|layer_norm\(far", each)
        ]
    return found


def edge_values(dtype):
    if dtype == torch.bool:
        return [False, True]
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 100, -1, -3, -7, 2**24 + 1, 2**31 + 5, 2**32, -(2**53) - 1]
        return [value for value in values if low < value < high] + [low + 1, high]
    sizes = [0.0, 1e-30, 1e-8, 0.1, 0.5, 1.0, 2.5, 3.0, 20.0, 100.0, 1e4, 1e30, math.inf]
    sizes += [1e300] * (dtype == torch.float64)
    return [*sizes, *(-size for size in sizes), math.nan]


def inputs(dtype):
    """`x` and `y` hold every pair of edge values. Further rows hold ties and repeated values."""
    values, generator = edge_values(dtype), torch.Generator().manual_seed(0)
    pairs = list(itertools.product(values, repeat=2))
    pairs = [pairs[i] for i in torch.randperm(len(pairs), generator=generator)]
    pairs += pairs[: -len(pairs) % 4] + [(value, value) for value in values for _ in range(4)]
    x, y = (torch.tensor(side, dtype=dtype).view(-1, 4) for side in zip(*pairs * 4, strict=True))
    z = torch.randint(-3 * dtype.is_signed, 4, x.shape, generator=generator)
    z = (z * 0.75 if dtype.is_floating_point else z).to(dtype)
    mask = torch.rand(x.shape, generator=generator) < 0.5
    mask[0], mask[1], z[2] = False, True, z[2, 0]
    index = torch.randint(4, x.shape, generator=generator)
    return {"x": x, "y": y, "z": z, "mask": mask, "index": index}


def names(tensors):
    """The namespace in which the expressions are evaluated."""
    z = tensors["z"]
    if z.is_floating_point():
        tensors = tensors | {
            "far": z + 20000,
            "image": (z[:, :, None] * z[:, None]).relu()[:, None],
        }
        tensors["weight"] = torch.tensor([[1, -2, 0, 3], [0, 1, 1, -1]] * 2, dtype=z.dtype)
        tensors["ones"] = torch.ones(4, dtype=z.dtype)
    helpers = {"nonzero": nonzero, "assigned": assigned, "attention": attention}
    return {"torch": torch, "F": torch.nn.functional, "math": math, **helpers, **tensors}


def nonzero(divisor):
    if divisor.is_floating_point():  # zero is fine, but torch's fmod is NaN if a quotient overflows
        return divisor.masked_fill((divisor != 0) & (divisor.abs() < 1e-20), 5)
    return divisor.masked_fill(divisor == 0, 5)


def assigned(tensor, where, values):
    tensor = tensor.clone()
    tensor[where] = values
    return tensor


def attention(z, **mask):
    tokens = torch.stack([z, z.flip(1)], 2)[:, None]
    return torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, **mask)
