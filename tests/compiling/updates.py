"""Helpers for the tests of `compile_update`."""

import torch
from torch import nn

from batchers import compile_update
from tests.helpers import close


def data(n=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(n, 3, generator=generator), torch.randn(n, generator=generator)


class Regression:
    """The smallest learner. A test overrides `loss` or `learn`."""

    def __init__(self):
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01)

    def loss(self, x, y):
        return ((self.net(x)[:, 0] - y) ** 2).mean()

    def learn(self, *args):
        loss = self.loss(*args)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


def state_of(learner):
    """Every tensor that `learner` holds, with gradients and the optimizers' state."""
    state = {}
    for name, part in vars(learner).items():
        if isinstance(part, nn.Module):
            state |= {(name, k): v for k, v in part.state_dict().items()}
            state |= {(name, k, "grad"): v.grad for k, v in part.named_parameters()}
        elif isinstance(part, torch.optim.Optimizer):
            for i, entries in part.state_dict()["state"].items():
                state |= {(name, i, k): v for k, v in entries.items()}
        elif isinstance(part, torch.Tensor):
            state[name] = part
    return {k: v.detach().clone() for k, v in state.items() if isinstance(v, torch.Tensor)}


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        close(found[key], value.detach(), tolerance)


def assert_follows(make, script=None, tolerance=1e-4):
    """Play `script(learner, learn)` eagerly and compiled, and compare after each of its yields."""

    def five_steps(learner, learn):
        for seed in range(5):
            yield learn(*data(seed=seed))

    histories = []
    for wrap in (lambda function: function, compile_update):
        torch.manual_seed(0)
        learner = make()
        learn = wrap(learner.learn)
        steps = (script or five_steps)(learner, learn)
        histories.append([state_of(learner) | dict(results) for results in steps])
    for expected, found in zip(*histories, strict=True):
        assert_same(found, expected, tolerance)
    return learn
