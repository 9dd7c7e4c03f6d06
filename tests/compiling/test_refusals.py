"""An agent that a graph could not reproduce is refused, and the error shows the line at fault."""

import itertools
import random

import numpy as np
import pytest
import torch

from batchers import Agent, SegmentBatcher
from tests.helpers import Counter, Does, counter, nothing_left

slow = pytest.mark.compiled
TICKS, OPAQUE, STEPS = itertools.count(), iter(range(10**9)), 0
RNG, TORCH_RNG = np.random.default_rng(0), torch.Generator()


class Calls(Agent):
    """Outputs `fault(self, frame)`."""

    calls = 0

    def __init__(self, fault):
        super().__init__()
        self.fault, self.history, self.rng = fault, [], np.random.default_rng(0)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, state, observation, agent_info):
        frame = observation["frame"]
        action = torch.zeros_like(frame[:, 0], dtype=torch.int64)
        return {"action": action, "x": self.fault(self, frame)}, state


def branch(self, frame):
    if frame.sum() > 0:
        return frame
    return -frame


def buffer(self, frame):
    self.total += 1
    return frame


def attribute(self, frame):
    self.history.append(frame)
    return frame


def decays(self, frame):
    global STEPS
    STEPS += 1
    return frame * max(0.0, 1 - STEPS / 1e9)


def counts_on_its_class(self, frame):
    type(self).calls += 1
    return frame


def mixes_rows(self, frame):
    return frame - frame.sum(0) / len(frame)


FAULTS = [
    (branch, r"reads a tensor's value.*if frame.sum\(\) > 0:.*torch.where"),
    (buffer, r'changes "total".*self.total \+= 1.*in the state'),
    (attribute, r'changes "history".*self.history.append\(frame\)'),
    (lambda _, x: torch.randn_like(x), r"torch's own random.*randn_like.*batchers.distributions"),
    (lambda _, x: torch.distributions.Normal(x, 1).sample(), r"torch's own random.*Normal\(x, 1\)"),
    (lambda _, x: x + np.random.rand(), r"NumPy's random numbers.*np.random.rand\(\)"),
    (lambda _, x: x + random.random(), r"Python's random numbers.*random.random\(\)"),
    (lambda self, x: x + self.rng.random(), r'generator "rng".*self.rng.random\(\)'),
    (lambda _, x: x + RNG.random(), r'generator ".*RNG".*RNG.random\(\).*batchers.distributions'),
    (lambda _, x: x + torch.rand(1, generator=TORCH_RNG), r'generator ".*TORCH_RNG"'),
    (lambda _, x, own=random.Random(0): x + own.random(), r'generator "fault.__defaults__.0"'),  # noqa: B008
    (lambda _, x: x + (np.random.default_rng().random() < 1e-9), r"of its own.*default_rng\(\)"),
    (decays, r'changes ".*STEPS".*STEPS \+= 1.*agent_info'),
    (counts_on_its_class, r'changes ".*calls".*type\(self\).calls \+= 1'),
    (lambda _, x: x + next(TICKS), r'changes ".*TICKS"'),
    (lambda _, x: torch.from_numpy(x.numpy() * 2), r"cannot trace this line.*x.numpy\(\) \* 2"),
    pytest.param(lambda _, x: x + next(OPAQUE), r'different values for "x"', marks=slow),
    pytest.param(mixes_rows, r'different values for "x".*each row on its own', marks=slow),
    pytest.param(
        lambda _, x: torch.special.zeta(x, x), r"ONNX cannot.*zeta.*self.fault", marks=slow
    ),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_the_refusal_gives_the_cause_the_line_and_the_remedy(fault, message):
    env = counter(frame=lambda self: 2 + self.np_random.random(2, np.float32))
    batcher = SegmentBatcher(Calls(fault), env, n_envs=4, n_timesteps=2, n_workers=0, compile=True)
    with pytest.raises(ValueError, match=f"(?s)^Calls cannot be compiled: .*{message}") as caught:
        batcher.collect()
    assert f'File "{__file__}", line' in str(caught.value)
    assert str(caught.value).endswith("Or leave compile=True out.")


def test_a_refusal_closes_the_batcher():
    with nothing_left():
        agent = Calls(lambda _, x: torch.rand_like(x))
        batcher = SegmentBatcher(agent, Counter, n_envs=4, n_timesteps=2, compile=True)
        with pytest.raises(ValueError, match="cannot be compiled"):
            batcher.collect()
        with pytest.raises(RuntimeError, match="closed by an earlier ValueError"):
            batcher.execute()


def test_another_device_is_refused():
    with pytest.raises(ValueError, match='device is "cuda", but compiled agents run on the CPU'):
        SegmentBatcher(Does(), Counter, n_envs=1, n_timesteps=1, device="cuda", compile=True)
