"""Random inputs for each exercise, on which `test_mutants` compares a mutant with the solution.

A generator returns the arguments of one call, and draws them with torch's global generator. It
keeps to what the exercise promises, and is otherwise as awkward as it can be. A `learned` tensor
is one whose gradient, or lack of one, is part of the exercise.
"""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import torch
from torch import nn

from batchers import DictTensor, TemporalDictTensor


class Inputs(NamedTuple):
    draw: Callable
    call: Callable
    tolerance: float


INPUTS = {}


def inputs(name, *, call=lambda answer, *arguments: answer(*arguments), tolerance=1e-4):
    """Registers a generator. `call` uses an answer that is a class, or sums up a random one."""

    def register(draw):
        INPUTS[name] = Inputs(draw, call, tolerance)
        return draw

    return register


def integer(low, high):
    return int(torch.randint(low, high + 1, ()))


def rate():
    return integer(1, 20) / 20


def sizes(n=2):
    return [integer(1, 5) for _ in range(n)]


def numbers(*shape, learned=False):
    """Quarters from -2 to 2, with many zeros and ties. Their sums are exact."""
    return (torch.randint(-8, 9, shape) / 4 * (torch.rand(shape) < 0.8)).requires_grad_(learned)


def positive(*shape, learned=False):
    return (0.25 + 2 * torch.rand(shape)).requires_grad_(learned)


def coins(*shape):
    return torch.rand(shape) < 0.35


def padding():
    """A mask [B, T] with a real step in every row and in every column."""
    b, t = sizes()
    lengths = torch.randint(1, t + 1, (b,))
    lengths[integer(0, b - 1)] = t
    return torch.arange(t) < lengths[:, None]


def masked(n_learned):
    mask = padding()
    return *(numbers(*mask.shape, learned=True) for _ in range(n_learned)), mask


def act(agent, state, frame):
    return agent(DictTensor(state), DictTensor({"frame": frame}), DictTensor())


@inputs("00.make_mask")
def _():
    b, t = sizes()
    return torch.randint(t + 1, (b,)), t


@inputs("00.masked_mean")
def _():
    mask = padding()
    return numbers(*mask.shape).where(mask, numbers(*mask.shape).log()), mask


@inputs("00.last_values")
def _():
    mask = padding()
    return numbers(*mask.shape), mask.sum(1)


@inputs("01.balancer", call=lambda agent, frame: act(agent(), {}, frame))
def _():
    return (numbers(integer(1, 20), 4),)


def shares(answer, *arguments):
    """For each row, how often a random answer gives action 1. The deviation is 0.008 at most."""
    repeated = [argument.repeat_interleave(4000, 0) for argument in arguments]
    return answer(*repeated).view(-1, 4000).float().mean(1)


@inputs("01.explore", call=shares, tolerance=0.06)
def _():
    return torch.randint(2, (2,)), torch.rand(2)


@inputs("01.finished_returns")
def _():
    shape = sizes()
    keys = {"_terminated": coins(*shape), "_truncated": coins(*shape)}
    keys |= {"_done": keys["_terminated"] | keys["_truncated"], "_reward": numbers(*shape)}
    return (TemporalDictTensor(keys | {"_episode_return": numbers(*shape)}),)


@inputs("02.policy_loss")
def _():
    mask = padding()
    logits = numbers(*mask.shape, 2, learned=True)
    return logits, torch.randint(2, mask.shape), numbers(*mask.shape), mask


@inputs("02.discounted_returns")
def _():
    return numbers(*sizes()), rate()


@inputs("02.baseline")
def _():
    mask = padding()
    return numbers(*mask.shape) * mask, mask


@inputs("03.choose_action", call=shares, tolerance=0.06)
def _():
    return torch.randn(2, 2), coins(2)


@inputs("03.mean_return")
def _():
    mask = padding()
    reward = numbers(*mask.shape) * mask
    return (TemporalDictTensor({"_reward": reward}, lengths=mask.sum(1)),)


@inputs("04.bootstrap")
def _():
    b, t = sizes()
    return numbers(b), coins(b), torch.randint(1, 6, (b, t)), rate()


inputs("04.critic_loss")(lambda: masked(2))
inputs("04.actor_loss")(lambda: masked(3))


inputs("05.endings")(tuple)


@inputs("05.segment_returns")
def _():
    shape = sizes()
    return numbers(*shape), numbers(*shape), coins(*shape), coins(*shape), rate()


def outputs_over_time(agent, frames):
    agent, outputs = agent(), []
    state = agent.initial_state(DictTensor(), len(frames))
    for frame in frames.unbind(1):
        output, state = act(agent, state, frame)
        outputs.append(output)
    return outputs


@inputs("06.speedometer", call=outputs_over_time)
def _():
    return (numbers(*sizes(), 2),)


@inputs("06.unroll")
def _():
    b, t, f, h = sizes(4)
    return nn.RNNCell(f, h), numbers(b, h), numbers(b, t, f, learned=True), coins(b, t)


@inputs("07.td_errors")
def _():
    shape = sizes()
    return *numbers(3, *shape), coins(*shape), coins(*shape), rate()


@inputs("07.advantages")
def _():
    shape = sizes()
    return numbers(*shape), coins(*shape), coins(*shape), rate(), integer(0, 10) / 10


inputs("07.a2c_loss")(lambda: (*masked(4), rate(), rate()))


@inputs("08.log_density")
def _():
    shape = sizes()
    return numbers(*shape), numbers(*shape, learned=True), positive(*shape, learned=True)


@inputs("08.clipped_loss")
def _():
    n = integer(1, 9)  # the log of a density can be positive
    new, old = (torch.randn(n).div(3).requires_grad_() for _ in range(2))
    return new, old, numbers(n, learned=True), rate() / 2


@inputs("08.mean_kl")
def _():
    shape = sizes()
    return numbers(*shape), positive(*shape), numbers(*shape), positive(*shape)


def legal(n, a):
    return coins(n, a) | (torch.arange(a) == torch.randint(a, (n, 1)))


def values(n, a):
    """Action values of any size, without ties."""
    return torch.randn(n, a) * 10.0 ** integer(-3, 20)


@inputs("09.best_legal")
def _():
    shape = sizes()
    return values(*shape), legal(*shape)


@inputs("09.q_target")
def _():
    n, a = sizes()
    online, frozen = values(n, a).requires_grad_(), numbers(n, a, learned=True)
    return numbers(n), torch.rand(n) * ~coins(n), online, frozen, legal(n, a)


@inputs("09.n_step_rewards")
def _():
    return numbers(*sizes()), rate(), integer(1, 6)


class Critic(nn.Bilinear):
    def forward(self, frame, action):
        return super().forward(frame, action).squeeze(-1)


@inputs("10.policy_loss")
def _():
    n, f, d = sizes(3)
    return nn.Linear(f, d), Critic(f, d, 1), numbers(n, f), numbers(n, d)


@inputs("10.follow")
def _():
    a, b = sizes()
    return *(nn.Sequential(nn.Linear(a, b), nn.Linear(b, 1)) for _ in range(2)), rate()


def days(shop, seed, orders):
    env = shop()
    env.reset(seed=seed)
    return [env.step(order) for order in orders.numpy()]


@inputs("11.shop", call=days)
def _():
    return integer(0, 999), torch.randint(integer(2, 9), (6,))


inputs("11.probe_values")(lambda: (integer(80, 99) / 100,))


@inputs("11.p_value")
def _():
    n, m = sizes()
    scores = torch.randint(-5, 6, (n + m,)) / 10  # rounding breaks the ties of tenths
    return scores[:n], scores[n:], scores[torch.rand(20, n + m).argsort(1)]


@inputs("12.soft_target")
def _():
    n, k = sizes()
    learned = numbers(n, k, learned=True), numbers(n, learned=True)
    return numbers(n), coins(n), *learned, rate(), rate()


@inputs("12.squash")
def _():
    shape = sizes()
    return numbers(*shape, learned=True), positive(*shape, learned=True), numbers(*shape)


@inputs("12.soft_policy_loss")
def _():
    n, k = sizes()
    return torch.randn(n, k, requires_grad=True), numbers(n, learned=True), rate()


@inputs("12.temperature_loss")
def _():
    return numbers(learned=True), numbers(integer(1, 5), learned=True), numbers().item()


class Slides(gym.Env):
    """Shows the images in turn, and ends in every way."""

    observation_space, action_space = (
        gym.spaces.Box(0, 255, (2, 3, 1), "u1"),
        gym.spaces.Discrete(2),
    )

    def __init__(self, images):
        self.images = iter(images.numpy())

    def reset(self, *, seed=None, options=None):
        return next(self.images), {"seed": seed}

    def step(self, action):
        return next(self.images), action - 0.5, action == 1, action == 0, {"action": action}


def stacks(wrapper, images, k):
    env = wrapper(Slides(images), k)
    return [env.reset(seed=1), env.step(0), env.step(1), env.reset(seed=2), env.step(1)]


@inputs("13.frame_stack", call=stacks)
def _():
    return torch.randint(256, (5, 2, 3, 1), dtype=torch.uint8), integer(1, 4)


inputs("13.to_input")(lambda: (torch.randint(256, sizes(5), dtype=torch.uint8),))


@inputs("13.convolve")
def _():
    c, h, w = sizes(3)
    return numbers(c, h + integer(0, 2), w + integer(0, 2)), numbers(c, h, w)


def policies():
    return torch.randn(integer(1, 5), 3).softmax(1)


inputs("14.expected_payoffs")(lambda: (policies(), policies(), numbers(3, 3)))
inputs("14.mixtures")(lambda: (policies(),))


@inputs("14.exploitability")
def _():
    half = numbers(3, 3)
    return policies(), half - half.T


@inputs("14.draw_opponents", call=lambda answer, pool: answer(pool, 8000).mean(0), tolerance=0.03)
def _():
    return (policies(),)


@inputs("15.cloning_loss")
def _():
    shape = sizes()
    return numbers(*shape, learned=True), numbers(*shape)


@inputs("15.aggregate")
def _():
    n, m = sizes()
    steps = DictTensor({"frame": numbers(m, 3), "_frame": numbers(m, 3), "action": numbers(m, 1)})
    return numbers(n, 3), numbers(n, 1), steps, lambda frames: frames.sum(1, keepdim=True)


@inputs("15.preference_loss")
def _():
    n, t = sizes()
    return numbers(n, t, learned=True), numbers(n, t, learned=True), torch.randint(3, (n,)) / 2
