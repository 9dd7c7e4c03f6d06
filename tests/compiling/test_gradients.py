"""The gradients of common operations, compiled and eager."""

import pytest
import torch
from torch import distributions as d
from torch.nn import functional as f

from batchers import compile_update, distributions, losses
from tests.helpers import close

INDEX = torch.tensor([2, 0, 2, 1])
MASK = torch.tensor([[True, False, True]] * 4)
ELEMENTWISE = "abs atan cos erf exp expm1 reciprocal sigmoid sin square tanh"
ACTIVATIONS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6"
ACTIVATIONS += " selu silu softplus softsign"
REDUCTIONS = "amax amin cumsum log_softmax logsumexp mean softmax std sum var"


def assigned(x):
    y = x.clone()
    y[:, 1:] = y[:, :1] * 2
    y[0] += 1
    return y


def beta(x):
    policy = distributions.Beta(alpha=x.exp() + 1, beta=x.flip(0).exp() + 1)
    other = distributions.Beta(alpha=x.exp(), beta=torch.ones_like(x))
    return policy.log_prob(x.detach().sigmoid()) + policy.entropy() + policy.kl(other)


# Each takes x [4, 3], which has a zero and a tie.
FUNCTIONS = {
    **{name: lambda x, name=name: getattr(torch, name)(x + 3) for name in ELEMENTWISE.split()},
    **{name: getattr(f, name) for name in ACTIVATIONS.split()},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in REDUCTIONS.split()},
    "roots": lambda x: (x + 3).sqrt() + (x + 3).rsqrt() + (x + 3).log1p() + (x + 3) ** x,
    "bounds": lambda x: x.clamp(0, 1) + x.minimum(x.flip(1)) + x.max(1, True).values + x.max(),
    "norms": lambda x: f.normalize(x) + x.norm() + x.norm(1, 0) + f.cosine_similarity(x, x + 1, 0),
    "layer norms": lambda x: f.layer_norm(x, [3], x[0]) + f.group_norm(x, 1) + f.rms_norm(x, [3]),
    "batch norm": lambda x: f.batch_norm(x, None, None, x[0], x[1], training=True),
    "frozen batch norm": lambda x: f.batch_norm(x, torch.ones(3), torch.ones(3), x[0], x[1]),
    "products": lambda x: (x @ x.T @ x[:, 0]) @ x + torch.einsum("ij,ik->jk", x, x),
    "indexing": lambda x: x[INDEX] + x[torch.arange(4), INDEX][:, None] + x.index_select(0, INDEX),
    "gather": lambda x: x.gather(1, INDEX[:, None]) + x.scatter_add(1, INDEX[:, None], x[:, :1]),
    "embedding": lambda x: f.embedding(INDEX, x, padding_idx=0),
    "masks": lambda x: x.masked_fill(MASK, 2) + x.where(MASK, x * 3) + x.nan_to_num(),
    "shapes": lambda x: torch.stack(x.repeat(1, 2).roll(1, 1).chunk(2, 1)) + f.pad(x, (1, -1)),
    "sorting": lambda x: x[1:].sort(0).values[:, :2] + x[1:].topk(2, 1).values,
    "assignment": assigned,
    "regression": lambda x: f.smooth_l1_loss(x, -x) + f.huber_loss(x, -x) + f.l1_loss(x, x * 2),
    "classification": lambda x: f.binary_cross_entropy_with_logits(x, MASK.float())
    + f.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean"),
    "gru cell": lambda x: torch.gru_cell(x, x, x[:3].repeat(3, 1), x[1:].repeat(3, 1)),
    "gamma": lambda x: (3 * x).exp().lgamma() + (2 * x).exp().digamma(),
    "torch's distributions": lambda x: d.kl_divergence(d.Normal(x, x.exp()), d.Normal(0, 1))
    + d.Bernoulli(logits=x).entropy(),
    "gaussian": lambda x: distributions.Gaussian(mean=x, std=x.exp()).log_prob(x.detach() * 2),
    "squashed": lambda x: distributions.SquashedGaussian(mean=x, std=2).log_prob(x.detach() / 3),
    "beta": beta,
    "our losses": lambda x: losses.gaussian_nll_loss(x, x.exp(), x[..., None].repeat(1, 1, 2), MASK)
    + losses.gaussian_kl_loss(x, x.exp(), -x, x.exp(), MASK)
    + losses.distillation_loss(x, -x, x.exp(), MASK[:, 0]),
}  # fmt: skip


def compare(names):
    def values_and_gradients(values):
        results = {}
        for name in names:
            x = values.clone().requires_grad_()
            y = FUNCTIONS[name](x)
            weights = torch.arange(1, y.numel() + 1).view(y.shape) / y.numel()
            results |= {name: y, f"{name}'": torch.autograd.grad((y * weights).sum(), x)[0]}
        return results

    x = torch.tensor([[0, 1.5, 1.5], [-2, 0.3, 0.7], [0.9, -0.4, 2], [-1.2, 1, -0.1]])
    found = compile_update(values_and_gradients)(x)
    for name, expected in values_and_gradients(x).items():
        close(found[name], expected, 1e-4)


@pytest.mark.compiled
@pytest.mark.parametrize("part", range(4))  # one graph for many, since each export takes seconds
def test_compiled_gradients_are_torchs(part):
    compare(list(FUNCTIONS)[part::4])
