"""Lessons 00 to 11."""

import math

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from batchers import Agent
from batchers.distributions import Categorical, rand

from .making import (
    also_right,
    bad_averages,
    exercise,
    mean,
    over_all_cells,
    summed,
    unmasked,
    variants,
)

exercise(
    "00.make_mask",
    lambda lengths, n: torch.tensor([[t < length for t in range(n)] for length in lengths]),
    (lambda lengths, n: torch.arange(n) <= lengths[:, None], "one step too long"),
    (lambda lengths, n: torch.arange(n) >= lengths[:, None], "inverted"),
    (lambda lengths, n: torch.arange(lengths.max()) < lengths[:, None], "width"),
    (lambda lengths, n: (torch.arange(n) < lengths[:, None]).float(), "not bool"),
)
exercise(
    "00.masked_mean",
    lambda values, mask: (values.where(mask, 0).sum() / mask.sum()).item(),
    (unmasked, "mask is missing"),
    (lambda values, mask: values.sum() / mask.sum(), "sum includes the padding"),
    (over_all_cells, "number of all cells"),
    (summed, "is a sum"),
    (lambda values, mask: ((values * mask).sum(1) / mask.sum(1)).mean(), "mean of row means"),
    (mean, "NaN times 0"),
    (lambda values, mask: values[mask & (values != 0)].mean(), "taken for padding"),
    (lambda values, mask: mean(values.where(values == values, 0), mask), "Infinity times 0"),
)
also_right(
    "00.masked_mean",
    lambda values, mask: (values * mask).nansum() / mask.sum(),
    lambda values, mask: mean(values.nan_to_num(), mask),
    lambda values, mask: values.masked_select(mask).numpy().mean().item(),
)


def last_nonzero(values, lengths):
    rows = [row[:n] for row, n in zip(values, lengths, strict=True)]
    return torch.stack([row[row != 0][-1] for row in rows])


exercise(
    "00.last_values",
    lambda values, lengths: values.gather(1, lengths[:, None] - 1).squeeze(1),
    (lambda values, lengths: values[:, -1], "last column"),
    (lambda values, lengths: values[range(len(values)), lengths], "one step too far"),
    (lambda values, lengths: values[:, lengths - 1], "Every row got every index"),
    (last_nonzero, "can hold a 0"),
)
also_right(
    "00.last_values",
    lambda values, lengths: torch.stack(
        [row[n - 1] for row, n in zip(values, lengths, strict=True)]
    ),
    lambda values, lengths: values[:, lengths - 1].diagonal(),
)


def agent_class(forward):
    return type("Answer", (Agent,), {"forward": lambda _, state, o, info: forward(o["frame"])})


def pushing(rule):
    return agent_class(lambda frame: ({"action": torch.where(rule(frame), 1, 0)}, {}))


exercise(
    "01.balancer",
    pushing(lambda frame: frame[:, 2] > -frame[:, 3]),
    (pushing(lambda frame: frame[:, 2:].sum(1) < 0), "sign is flipped"),
    (pushing(lambda frame: frame[:, 2] > 0), "angle alone"),
    (pushing(lambda frame: frame[:, 3] > 0), "velocity alone"),
    (pushing(lambda frame: frame[:, :2].sum(1) > 0), "cart's columns"),
    (agent_class(lambda frame: ({"action": frame[:, 2:].sum(1) > 0}, {})), "integers"),
    (agent_class(lambda frame: {"action": frame[:, 2].long()}), "two things"),
    (agent_class(lambda frame: ({"push": frame[:, 2].long()}, {})), 'named "action"'),
    (pushing(lambda frame: frame[:, 1:].sum(1) > 0), "no other column"),
    (pushing(lambda frame: frame[:, 2] + frame[:, 3] / 2 > 0), "no weights"),
    (pushing(lambda frame: frame[:, 2:].sum(1) >= 0), "exactly 0"),
)
also_right(
    "01.balancer",
    pushing(lambda frame: frame @ torch.tensor([0.0, 0, 1, 1]) > 0),
)


@variants
def exploring(greedy, epsilon, when=lambda e: torch.rand_like(e) < e, other=None):
    return torch.where(when(epsilon), other(greedy) if other else coins(greedy), greedy)


def coins(greedy):
    return torch.randint_like(greedy, 2)


@variants
def one_draw(greedy, epsilon, coin=lambda u, epsilon: u < 0.5):
    u = rand(len(greedy))
    return torch.where(u < epsilon, coin(u, epsilon), greedy)


exercise(
    "01.explore",
    lambda greedy, epsilon: greedy ^ (rand(len(greedy)) < epsilon / 2).long(),
    (exploring(), "episode's random stream"),
    (exploring(when=lambda e: torch.rand_like(e) > e), "inverted"),
    (exploring(when=lambda e: torch.rand_like(e) < e[0]), "its own epsilon"),
    (exploring(when=lambda e: torch.rand(1) < e), "share one coin"),
    (exploring(when=lambda e: torch.rand_like(e) < e**2), "A fair coin would"),
    (exploring(other=lambda greedy: 1 - greedy), "always picks the other"),
    (exploring(other=lambda greedy: torch.randint(2, (1,))), "same action"),
    (exploring(other=lambda greedy: torch.randint_like(greedy, 3)), "only 0 and 1"),
    (lambda greedy, epsilon: greedy[:, None], "one action per row"),
    (one_draw(), "One random number decides both"),
    (one_draw(coin=lambda u, epsilon: (2 * u).long()), "One random number decides both"),
    (lambda greedy, e: torch.where(rand(len(e)) < e, rand(len(e)) < 0.3, greedy), "not fair"),
)
also_right(
    "01.explore",
    one_draw(coin=lambda u, epsilon: u < epsilon / 2),
    lambda greedy, e: torch.where(rand(len(e)) >= e, greedy, rand(len(e)).round().long()),
    lambda greedy, e: torch.where(rand(len(e)) < e, rand(len(e), 2).argmax(1), greedy),
    lambda greedy, e: (rand(len(e)) < e / 2 + (1 - e) * greedy).long(),
)
exercise(
    "01.finished_returns",
    lambda s: s["_episode_return"].masked_select(s["_terminated"] | s["_truncated"]),
    (lambda s: s["_reward"].sum(1), "a row is not an episode"),
    (lambda s: s["_reward"].cumsum(1)[s["_done"]], "earlier segments"),
    (lambda s: s["_episode_return"][:, -1], "last column"),
    (lambda s: s["_episode_return"][s["_terminated"]], "time limit"),
    (lambda s: (s["_episode_return"] * s["_done"]).sum(1), "several episodes, or of none"),
    (lambda s: s["_episode_return"].amax(1), "several episodes, or of none"),
    (lambda s: (x := s["_episode_return"] * s["_done"])[x != 0], "can be 0."),
    (lambda s: (x := s["_episode_return"] * s["_done"])[x > 0], "0 or negative"),
    (lambda s: s["_episode_return"][s["_terminated"] ^ s["_truncated"]], "both terminated and"),
)
also_right(
    "01.finished_returns",
    lambda s: torch.tensor([s["_episode_return"][i, t].item() for i, t in s["_done"].nonzero()]),
)


@variants
def reinforcing(logits, action, weight, mask, sign=-1, score=torch.log_softmax, average=mean):
    return sign * average(score(logits, -1).gather(-1, action[..., None])[..., 0] * weight, mask)


exercise(
    "02.policy_loss",
    lambda logits, action, weight, mask: mean(
        weight * nn.functional.cross_entropy(logits.mT, action, reduction="none"), mask
    ),
    (reinforcing(sign=1), "sign is flipped"),
    (reinforcing(score=torch.softmax), "probability where its logarithm"),
    (reinforcing(score=torch.softmax, sign=1), "probability where its logarithm"),
    (reinforcing(score=lambda logits, dim: logits), "until it is normalised"),
    (lambda logits, action, weight, mask: reinforcing()(logits, action, 1, mask), "weight is"),
    (lambda logits, *rest: reinforcing()(logits.detach(), *rest), "No gradient reaches `logits`"),
    *bad_averages(reinforcing),
    (reinforcing(average=lambda x, mask: summed(x, mask) / len(x)), "number of episodes"),
    (reinforcing(average=lambda x, mask: mean(x, mask & (x != 0))), "taken for padding"),
    (reinforcing(score=lambda x, d: x - x.logsumexp(d, True).detach()), "its gradient is not"),
)
also_right(
    "02.policy_loss",
    reinforcing(score=lambda logits, dim: (logits.softmax(dim) + 1e-8).log()),
    lambda logits, a, w, m: (
        -(torch.distributions.Categorical(logits=logits[m]).log_prob(a[m]) * w[m]).mean()
    ),
)


def weighted(weight):
    """Returns as a matrix product: `weight(t, k, T, gamma)` is how much r_k counts in G_t."""

    def returns(reward, gamma):
        n = reward.shape[1]
        matrix = [[weight(t, k, n, gamma) for t in range(n)] for k in range(n)]
        return reward @ torch.tensor(matrix, dtype=torch.float32)

    return returns


def in_place(reward, gamma):
    for t in reversed(range(reward.shape[1] - 1)):
        reward[:, t] += gamma * reward[:, t + 1]
    return reward


def until_zero(reward):
    """The rewards, if a row ended at its first zero."""
    return reward * (reward != 0).cumprod(1)


def count_nonzero(reward):
    """The rewards, if a row's length were its number of rewards that are not zero."""
    return reward * (torch.arange(reward.shape[1]) < (reward != 0).sum(1, keepdim=True))


discounted = weighted(lambda t, k, n, g: (k >= t) * g ** (k - t))


exercise(
    "02.discounted_returns",
    discounted,
    (weighted(lambda t, k, n, g: k >= t), "discount is missing"),
    (weighted(lambda t, k, n, g: (k <= t) * g ** (t - k)), "adds up the past"),
    (weighted(lambda t, k, n, g: (k >= t) * g**k), "from the episode's start"),
    (weighted(lambda t, k, n, g: g**k), "whole return"),
    (weighted(lambda t, k, n, g: (k >= t) * g ** (k - t + 1)), "own reward is discounted"),
    (weighted(lambda t, k, n, g: (k >= t) * g ** sum(n - 1 - j for j in range(t, k))), "compounds"),
    (weighted(lambda t, k, n, g: (k >= t) * 0.5 ** (k - t)), "gamma = 0.9"),
    (in_place, "changes `reward` in place"),
    (lambda reward, gamma: discounted(reward, gamma) * (reward != 0), "taken for padding"),
    (lambda reward, gamma: discounted(until_zero(reward), gamma), "taken for padding"),
    (lambda reward, gamma: discounted(count_nonzero(reward), gamma), "taken for padding"),
)
also_right(
    "02.discounted_returns",
    lambda r, g: (r * (w := g ** torch.arange(r.shape[1]))).flip(1).cumsum(1).flip(1) / w,
    lambda r, g: discounted(r, g) * (r != 0).flip(1).cummax(1).values.flip(1),
)
exercise(
    "02.baseline",
    lambda returns, mask: returns.where(mask, torch.nan).nanmean(0),
    (lambda returns, mask: returns.mean(0), "number of all cells"),
    (lambda returns, mask: returns.sum(1) / mask.sum(1), "along each episode"),
    (mean, "one number for the whole batch"),
    (lambda returns, mask: returns.sum(0), "is a sum"),
    (lambda returns, mask: returns.sum(0) / (returns != 0).sum(0), "return of 0"),
)
also_right(
    "02.baseline",
    lambda returns, mask: (returns * mask).sum(0) / (mask.sum(0) + 1e-8),
    lambda returns, mask: torch.stack(
        [g[m].mean() for g, m in zip(returns.T, mask.T, strict=True)]
    ),
)


def sample(logits):
    return logits.softmax(-1).multinomial(1)[:, 0]


@variants
def sampling(logits, stochastic, draw):
    return torch.where(stochastic, draw(logits), logits.argmax(1))


def sampling_some(logits, stochastic):
    action = logits.argmax(1)
    action[stochastic] = Categorical(logits=logits[stochastic]).sample()
    return action


exercise(
    "03.choose_action",
    lambda logits, stochastic: sample(logits * torch.where(stochastic, 1, 1e6)[:, None]),
    (lambda logits, stochastic: logits.argmax(-1).where(stochastic, sample(logits)), "swapped"),
    (lambda logits, stochastic: logits.argmax(-1), "Every row is greedy"),
    (lambda logits, stochastic: sample(logits) if stochastic[0] else None, "Every row samples"),
    (lambda logits, stochastic: sample(logits).where(stochastic, logits.argmin(-1)), "and 100%"),
    (lambda logits, stochastic: logits.max(-1).values, "int64"),
    (sampling(draw=lambda logits: rand(len(logits)) < logits[:, 1].exp()), "A softmax turns"),
    (sampling_some, "fails in one"),
)
also_right(
    "03.choose_action",
    sampling(draw=lambda logits: rand(len(logits)) < logits.softmax(1)[:, 1]),
    sampling(draw=lambda logits: torch.distributions.Categorical(logits=logits).sample()),
)
exercise(
    "03.mean_return",
    lambda episodes: episodes.last_step()["_episode_return"].mean().item(),
    (lambda episodes: episodes["_reward"][episodes.mask()].mean(), "per step"),
    (lambda episodes: episodes["_reward"].mean(), "per step"),
    (lambda episodes: episodes["_reward"].sum(), "adds up all"),
    (
        lambda episodes: episodes["_reward"].cumsum_(1)[:, -1].mean(),
        '`episodes["_reward"]` in place',
    ),
    (lambda episodes: episodes["_episode_return"][:, -1].mean(), "padding"),
    (lambda episodes: episodes.lengths.float().mean(), "mean length"),
    (lambda episodes: episodes["_episode_return"].amax(1).mean(), "largest running total"),
    (lambda episodes: (x := episodes["_reward"].sum(1))[x != 0].mean(), "return is 0"),
)
also_right(
    "03.mean_return",
    lambda episodes: episodes["_episode_return"][episodes["_done"]].mean(),
    lambda episodes: episodes["_reward"][episodes.mask()].sum() / len(episodes.lengths),
)


@variants
def polling(evaluator, agent, ready="update reexecute", busy="", blocking=False, keep=True):
    calls = {
        "update": lambda: evaluator.update(agent.state_dict()),
        "send": lambda: evaluator.update(agent),
        "reexecute": evaluator.reexecute,
        "execute": lambda: evaluator.execute(64),
        "get": lambda: evaluator.get(False),
    }
    episodes = evaluator.get(blocking)
    for call in (busy if episodes is None else ready).split():
        calls[call]()
    return episodes if keep else None


exercise(
    "03.poll",
    polling(),
    (polling(blocking=True), "training waits"),
    (polling(ready="update"), "No new evaluation"),
    (polling(ready="reexecute"), "never gets new weights"),
    (polling(ready="reexecute update"), "order is wrong"),
    (polling(ready="send reexecute"), "not the agent"),
    (polling(ready="update execute"), "Use `reexecute`"),
    (polling(ready="get"), "called twice"),
    (polling(busy="update"), "still running"),
    (polling(busy="reexecute"), "still pending"),
    (polling(keep=False), "episodes are lost"),
    (lambda evaluator, agent: False, "return None"),
    (lambda evaluator, agent: None, "never asked"),
    (polling(ready="update reexecute reexecute"), "last one is still pending"),
)

exercise(
    "04.bootstrap",
    lambda value, dead, n, gamma: (value * ~dead).unsqueeze(1) * torch.pow(gamma, n),
    (lambda value, dead, n, gamma: value[:, None] * gamma**n, "after a termination"),
    (lambda value, dead, n, gamma: (value * dead)[:, None] * gamma**n, "inverted"),
    (lambda value, dead, n, gamma: (value * ~dead)[:, None].expand_as(n), "discount is missing"),
    (
        lambda value, dead, n, gamma: (gamma * value * ~dead)[:, None].expand_as(n),
        "discounted once",
    ),
    (lambda value, dead, n, gamma: (value * ~dead)[:, None] * gamma ** (n - 1), "one too small"),
    (lambda value, dead, n, gamma: (value * ~dead)[:, None] * gamma ** n[0], "Rows differ"),
)
also_right(
    "04.bootstrap",
    lambda value, dead, n, gamma: (gamma**n.T * value * (1 - dead.float())).T,
    lambda value, dead, n, gamma: (value * ~dead)[:, None] * gamma**n * (n > 0),
)


@variants
def criticising(value, target, mask, error=torch.square, average=mean):
    return average(error(target.detach() - value), mask)


exercise(
    "04.critic_loss",
    lambda value, target, mask: nn.functional.mse_loss(value[mask], target[mask].detach()),
    (criticising(error=torch.abs), "Absolute errors"),
    (lambda value, target, mask: mean(value - target, mask) ** 2, "errors cancel"),
    (lambda value, target, mask: mean((value - target) ** 2, mask), "target is not detached"),
    (lambda value, target, mask: criticising()(target, value, mask), "No gradient reaches `value`"),
    *bad_averages(criticising),
    (criticising(error=lambda error: error**2 / 2), "halve"),
    (lambda value, target, mask: criticising()(value, target, target != 0), "taken for padding"),
)
also_right(
    "04.critic_loss",
    criticising(),
)


@variants
def acting(log_prob, value, target, mask, weight=lambda v, g: (g - v).detach(), average=mean):
    return average(-log_prob * weight(value, target), mask)


exercise(
    "04.actor_loss",
    lambda log_prob, value, target, mask: (log_prob * (value.data - target.data))[mask].mean(),
    (acting(weight=lambda v, g: (v - g).detach()), "sign is flipped"),
    (acting(weight=lambda v, g: g.detach()), "baseline is missing"),
    (acting(weight=lambda v, g: g.detach() - v), "advantage is not detached"),
    (acting(weight=lambda v, g: g - v.detach()), "advantage is not detached"),
    (lambda log_prob, *rest: acting()(log_prob.exp(), *rest), "probability where its logarithm"),
    (lambda *arguments: acting()(*arguments).item(), "No gradient reaches `log_prob`"),
    *bad_averages(acting),
    (lambda p, value, target, mask: acting()(p, value, target, target != 0), "taken for padding"),
    (acting(average=lambda x, mask: mean(x, mask & (x != 0))), "taken for padding"),
)
also_right(
    "04.actor_loss",
    acting(),
)

ENDINGS = dict.fromkeys(["goal reached", "final whistle", "checkmate"], "terminated")
ENDINGS["closing time"] = "truncated"
exercise(
    "05.endings",
    lambda: ENDINGS,
    (lambda: ENDINGS | {"checkmate": "truncated"}, "rules end the game"),
    (lambda: ENDINGS | {"closing time": "terminated"}, "could have walked on"),
    (lambda: ENDINGS | {"final whistle": "truncated"}, "sees it coming"),
    (lambda: ENDINGS | {"goal reached": "truncated"}, "happy ending"),
    (lambda: ENDINGS | {"checkmate": "done"}, 'Say "terminated" or "truncated"'),
    (lambda: {"checkmate": "terminated"}, "exactly the keys"),
)


def returns_where(zero, critic):
    """Returns whose future is 0, or else the critic's, where `rule(dead, cut, last)` holds."""

    def returns(reward, next_value, terminated, truncated, gamma):
        def from_step(i, t):
            case = terminated[i, t], truncated[i, t], t == reward.shape[1] - 1
            if zero(*case):
                return reward[i, t]
            return reward[i, t] + gamma * (
                next_value[i, t] if critic(*case) else from_step(i, t + 1)
            )

        rows, steps = map(range, reward.shape)
        return torch.tensor([[from_step(i, t) for t in steps] for i in rows])

    return returns


segment = returns_where(lambda d, c, z: d, lambda d, c, z: c or z)


exercise(
    "05.segment_returns",
    segment,
    (returns_where(lambda d, c, z: d or c, lambda d, c, z: z), "cut at a time limit"),
    (returns_where(lambda d, c, z: False, lambda d, c, z: d or c or z), "after a termination"),
    (returns_where(lambda d, c, z: d, lambda d, c, z: z), "A truncation ends an episode too"),
    (returns_where(lambda d, c, z: False, lambda d, c, z: z), "runs on into the next episode"),
    (returns_where(lambda d, c, z: d or z, lambda d, c, z: c), "missing at the row's end"),
    (returns_where(lambda d, c, z: d, lambda d, c, z: True), "at every step"),
    (returns_where(lambda d, c, z: d and not c, lambda d, c, z: c or z), "termination wins"),
    (returns_where(lambda d, c, z: d and not z, lambda d, c, z: c or z), "last column too"),
    (lambda r, v, dead, cut, g: segment(r, v, dead | (r == 0), cut, g), "taken for an ending"),
)


def speedometer(
    initial=lambda n: {"old": torch.zeros(n)},
    velocity=lambda new, old: (new - old) * 50,
    remember=lambda new, old: {"old": new},
    on_self=False,
):
    class Speedometer(Agent):
        old = 0

        def initial_state(self, agent_info, n):
            return initial(n)

        def forward(self, state, observation, agent_info):
            new, old = observation["frame"][:, 1], self.old if on_self else state["old"]
            self.old = new
            output = {"action": (new > 0).long(), "velocity": velocity(new, old)}
            return output, remember(new, old)

    return Speedometer


exercise(
    "06.speedometer",
    speedometer(),
    (speedometer(remember=lambda new, old: {"old": old}), "never changes"),
    (speedometer(remember=lambda new, old: {"angle": new}), "first one's keys"),
    (speedometer(velocity=lambda new, old: (old - new) * 50), "sign is flipped"),
    (speedometer(velocity=lambda new, old: (new - new) * 50), "overwritten"),
    (speedometer(velocity=lambda new, old: new - old), "Divide by"),
    (speedometer(initial=lambda n: {}, on_self=True), "state is empty"),
    (speedometer(initial=lambda n: {"old": torch.zeros(1)}), "one row for each"),
    (speedometer(on_self=True), "kept across episodes"),
    (speedometer(initial=lambda n: {"old": torch.zeros(2)}), "for each of the n"),
    (speedometer(initial=lambda n: {"old": torch.tensor([0] * n)}), "from torch.int64 [2] to"),
)
also_right(
    "06.speedometer",
    speedometer(
        initial=lambda n: {"old": torch.zeros(n, 1)},
        velocity=lambda new, old: (new - old[:, 0]) / 0.02,
        remember=lambda new, old: {"old": new[:, None]},
    ),
)


@variants
def unrolling(cell, stored, frames, starts, begin=lambda h, stored, start: h * ~start, late=False):
    hidden, states = stored, []
    for frame, start in zip(frames.unbind(1), starts[..., None].unbind(1), strict=True):
        states.append(cell(frame, hidden if late else begin(hidden, stored, start)))
        hidden = states[-1] * ~start if late else states[-1]
    return torch.stack(states, 1)


exercise(
    "06.unroll",
    unrolling(),
    (unrolling(begin=lambda h, stored, start: h), "kept across episodes"),
    (lambda cell, stored, *rest: unrolling()(cell, 0 * stored, *rest), "start from zeros"),
    (unrolling(late=True), "too late"),
    (unrolling(begin=lambda h, stored, start: h.masked_fill_(start, 0)), "reset is in place"),
    (unrolling(begin=lambda h, stored, start: h * ~start.any()), "resets every row"),
    (unrolling(begin=lambda h, stored, start: stored.where(start, h)), "not the stored state"),
    (unrolling(begin=lambda h, stored, start: stored * ~start), "not carried"),
    (unrolling(begin=lambda h, stored, start: h.detach() * ~start), "detached between steps"),
    (lambda cell, *rest: unrolling()(lambda f, h: cell(h, f), *rest), "arguments are swapped"),
)
also_right(
    "06.unroll",
    unrolling(begin=lambda h, stored, start: h.masked_fill(start, 0)),
)

exercise(
    "07.td_errors",
    lambda r, v, after, dead, cut, g: r - v + g * (1 - dead.float()) * after,
    (lambda r, v, after, dead, cut, g: v - r - g * ~dead * after, "sign is flipped"),
    (lambda r, v, after, dead, cut, g: r - v + g * ~(dead | cut) * after, "cut at a time limit"),
    (lambda r, v, after, dead, cut, g: r - v + g * after, "after a termination"),
    (lambda r, v, after, dead, cut, g: r - v + ~dead * after, "discount is missing"),
    (lambda r, v, after, dead, cut, g: r + g * ~dead * after, "Subtract the value"),
    (
        lambda r, v, after, dead, cut, g: (
            r - v + g * ~dead * torch.cat([v[:, 1:], after[:, -1:]], 1)
        ),
        "belongs to another episode",
    ),
    (lambda r, v, after, dead, cut, g: (r - v + g * after) * ~dead, "next value alone"),
    (lambda r, v, after, dead, cut, g: r - v + 0.5 * ~dead * after, "always 0.5"),
    (lambda r, v, after, dead, cut, g: r - v + g * (cut | ~dead) * after, "termination wins"),
)
also_right(
    "07.td_errors",
    lambda r, v, after, dead, cut, g: torch.where(dead, r, r + g * after) - v,
    lambda r, v, after, dead, cut, g: r + g * after.masked_fill(dead, 0) - v,
)


@variants
def summing(delta, dead, cut, gamma, lam, rate=lambda g, k: g * k, stop=torch.logical_or, reach=9):
    total, weight = delta.clone(), rate(gamma, lam) * ~stop(dead, cut)
    for k in range(1, min(delta.shape[1], reach)):
        total[:, :-k] += weight[:, :-1].unfold(1, k, 1).prod(-1) * delta[:, k:]
    return total


@variants
def backwards(delta, dead, cut, gamma, lam, goes_on):
    total, weight = delta.clone(), gamma * lam * goes_on(dead.float(), cut.float())
    for t in range(delta.shape[1] - 2, -1, -1):
        total[:, t] += weight[:, t] * total[:, t + 1]
    return total


exercise(
    "07.advantages",
    summing(),
    (summing(rate=lambda gamma, lam: lam), "Gamma is missing"),
    (summing(rate=lambda gamma, lam: gamma), "Lambda is missing"),
    (summing(stop=lambda dead, cut: dead), "A truncation stops it too"),
    (summing(stop=lambda dead, cut: dead & False), "runs on into the next episode"),
    (summing(reach=2), "next error alone"),
    (summing(stop=lambda dead, cut: (dead | cut).roll(-1, 1)), "one step late"),
    (summing(stop=lambda dead, cut: (dead | cut).any(0).expand_as(dead)), "in every row"),
    (summing(rate=lambda gamma, lam: gamma * 0.5), "Lambda is always 0.5"),
    (summing(stop=torch.logical_xor), "both terminated and truncated"),
    (backwards(goes_on=lambda dead, cut: 1 - dead - cut), "both terminated and truncated"),
)
also_right(
    "07.advantages",
    backwards(goes_on=lambda dead, cut: (1 - dead) * (1 - cut)),
    backwards(goes_on=lambda dead, cut: dead + cut == 0),
)


@variants
def total_loss(
    log_prob, entropy, value, advantage, mask, vf_coef, ent_coef,
    actor=lambda a: -a.detach(), target=lambda a, v: (a + v).detach(), bonus=1, average=mean,
):  # fmt: skip
    critic = (value - target(advantage, value)) ** 2
    return average(
        actor(advantage) * log_prob + vf_coef * critic - bonus * ent_coef * entropy, mask
    )


exercise(
    "07.a2c_loss",
    total_loss(),
    (total_loss(actor=lambda a: a.detach()), "actor's term is flipped"),
    (total_loss(bonus=-1), "entropy's sign is flipped"),
    (total_loss(bonus=0), "bonus is missing"),
    (lambda *arguments: total_loss()(*arguments[:5], 1, 1), "coefficients are missing"),
    (total_loss(average=unmasked), "mask is missing"),
    (total_loss(target=lambda a, v: a.detach()), "fitted to the advantage"),
    (total_loss(target=lambda a, v: a.detach() + v), "target is not detached"),
    (total_loss(actor=lambda a: -a), "advantage is not detached"),
    (lambda log_prob, *rest: total_loss()(log_prob.detach(), *rest), "reaches `log_prob`"),
    (lambda p, entropy, *rest: total_loss()(p, entropy.detach(), *rest), "reaches `entropy`"),
    (lambda *arguments: total_loss()(*arguments[:5], 0.3, 0.1), "whatever they are"),
    (
        lambda p, h, v, a, mask, *c: total_loss()(p, h, v, a, mask & (a != 0), *c),
        "taken for padding",
    ),
)
also_right(
    "07.a2c_loss",
    total_loss(target=lambda a, v: a.data + v.data, average=lambda x, mask: x[mask].mean()),
)


@variants
def density(action, mean, std, power=2, half=0.5, width=1, constant=1, total=torch.sum):
    distance = half * (action - mean) ** 2 / std**power
    return -total(distance + width * std.log() + constant * math.log(2 * math.pi) / 2, -1)


exercise(
    "08.log_density",
    lambda action, mean, std: torch.distributions.Normal(mean, std).log_prob(action).sum(1),
    (density(total=torch.mean), "take the sum"),
    (density(total=lambda terms, dim: terms), "one term per number"),
    (lambda *arguments: -density()(*arguments), "sign is flipped"),
    (lambda *arguments: density()(*arguments).exp(), "Return its logarithm"),
    (density(width=0), "-log(std) is missing"),
    (density(constant=0), "constant is missing"),
    (density(constant=0.5), "counts once"),
    (density(power=1), "Divide by std**2"),
    (density(half=1), "not halved"),
    (lambda action, mean, std: density()(action, mean.detach(), std), "reaches `mean`"),
    (lambda action, mean, std: density()(action, mean, std.detach()), "reaches `std`"),
    (lambda a, m, s: density(constant=2 / a.shape[1])(a, m, s), "right only for D = 2"),
    (lambda a, m, s: density(width=0)(a, m, s) - s.detach().log().sum(1), "its gradient is not"),
)
also_right(
    "08.log_density",
    density(),
    lambda a, m, s: torch.distributions.MultivariateNormal(m, (s**2).diag_embed()).log_prob(a),
)


@variants
def clipping(
    new, old, advantage, clip_range, ratio=lambda new, old: (new - old.detach()).exp(),
    gain=lambda r, c, a: torch.minimum(r * a.detach(), c * a.detach()), total=torch.mean,
):  # fmt: skip
    r = ratio(new, old)
    return -total(gain(r, r.clamp(1 - clip_range, 1 + clip_range), advantage))


def clipping_the_advantage(new, old, advantage, clip_range):
    ratio, advantage = (new - old.detach()).exp(), advantage.detach()
    clipped = advantage.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratio * advantage, clipped * advantage).mean()


exercise(
    "08.clipped_loss",
    clipping(gain=lambda r, c, a: a.detach() * torch.where(a > 0, r.minimum(c), r.maximum(c))),
    (lambda *arguments: -clipping()(*arguments), "sign is flipped"),
    (clipping(total=torch.sum), "is a sum"),
    (clipping(gain=lambda r, c, a: r * a), "Nothing is clipped"),
    (clipping(gain=lambda r, c, a: c * a), "minimum is missing"),
    (clipping(gain=lambda r, c, a: torch.maximum(r * a, c * a)), "larger term"),
    (clipping(gain=lambda r, c, a: torch.minimum(r, c) * a), "minimum of the ratios"),
    (clipping(ratio=lambda new, old: (old - new).exp()), "upside down"),
    (clipping(ratio=lambda new, old: new - old), "logarithm of the ratio"),
    (clipping(ratio=lambda new, old: (new - old).exp()), "`old_log_prob` is not detached"),
    (clipping(gain=lambda r, c, a: torch.minimum(r * a, c * a)), "`advantage` is not detached"),
    (clipping(gain=lambda r, c, a: torch.minimum(r * a, c.detach() * a)), "its gradient is not"),
    (lambda new, *rest: clipping()(new.detach(), *rest), "reaches `log_prob`"),
    (lambda *arguments: clipping()(*arguments[:3], 0.2), "always 0.2"),
    (clipping(ratio=lambda new, old: new / old), "ratio of logarithms"),
    (clipping_the_advantage, "advantage is clipped"),
)
also_right(
    "08.clipped_loss",
    clipping(ratio=lambda new, old: new.exp() / old.exp().detach()),
)


@variants
def diverging(old_mean, old_std, mean, std, sign=1, power=2, half=0.5, divide=len):
    fraction = (old_std**power + (old_mean - mean) ** 2) / (2 * std**power)
    return (sign * (std.log() - old_std.log()) + fraction - half).sum() / divide(mean)


exercise(
    "08.mean_kl",
    lambda m0, s0, m, s: kl_divergence(Normal(m0, s0), Normal(m, s)).sum(1).mean().item(),
    (diverging(divide=torch.numel), "take the sum"),
    (diverging(divide=lambda mean: 1), "sum over the steps"),
    (lambda m0, s0, m, s: diverging()(m, s, m0, s0), "swapped"),
    (diverging(sign=-1), "upside down"),
    (diverging(half=0), "-1/2 is missing"),
    (diverging(power=1), "not squared"),
    (diverging(divide=lambda mean: mean.shape[1]), "axes are swapped"),
    (lambda *arguments: diverging(half=0)(*arguments) - 1, "right only for D = 2"),
    (
        lambda m0, s0, m, s: diverging()(m0, s0, m, s) + ((s0 - s0**2) / (2 * s**2)).sum(1).mean(),
        "old standard deviation is not squared",
    ),
)
also_right(
    "08.mean_kl",
    diverging(),
)


def legal_argmax(q, legal):
    rows = zip(q.tolist(), legal.tolist(), strict=True)
    return torch.tensor([max(range(len(v)), key=lambda a: (ok[a], v[a])) for v, ok in rows])


exercise(
    "09.best_legal",
    legal_argmax,
    (lambda q, legal: q.argmax(1), "mask is missing"),
    (lambda q, legal: legal_argmax(q, ~legal), "or inverted"),
    (lambda q, legal: (q * legal).argmax(1), "Multiplying by the mask"),
    (lambda q, legal: q.where(legal, -torch.inf).amax(1), "best values"),
    (lambda q, legal: q[legal].view(len(q), -1).argmax(1), "legal actions alone"),
    (lambda q, legal: legal_argmax(-q, legal), "worst legal action"),
    (lambda q, legal: legal_argmax(q, legal).float(), "int64"),
    (lambda q, legal: (q - 1e9 * ~legal).argmax(1), "finite penalty"),
    (lambda q, ok: (q == q.where(ok, -torch.inf).amax(1, True)).long().argmax(1), "by a tie"),
    (lambda q, legal: legal_argmax(q, q * legal != 0), "value of 0"),
)
also_right(
    "09.best_legal",
    lambda q, legal: (q + legal.float().log()).max(1).indices,
    lambda q, legal: q.masked_fill(~legal, torch.finfo(q.dtype).min).argmax(1),
)


@variants
def targeting(reward, discount, online, frozen, legal, choose=legal_argmax, value=torch.detach):
    return reward + discount * value(frozen)[range(len(frozen)), choose(online, legal)]


exercise(
    "09.q_target",
    targeting(),
    (lambda r, d, online, frozen, legal: targeting()(r, d, frozen, frozen, legal), "plain maximum"),
    (lambda r, d, online, frozen, ok: targeting()(r, d, online, online, ok), "evaluates too"),
    (lambda r, d, online, frozen, legal: targeting()(r, d, frozen, online, legal), "swapped"),
    (targeting(choose=lambda q, legal: q.argmax(1)), "includes illegal actions"),
    (targeting(choose=lambda q, legal: (q * legal).argmax(1)), "Multiplying by the mask"),
    (lambda reward, discount, *rest: targeting()(reward, 1, *rest), "discount is missing"),
    (lambda reward, *rest: targeting()(0, *rest), "reward is missing"),
    (targeting(value=torch.clone), "not detached"),
    (lambda r, d, c, j, ok: targeting()(r, d, c, j.where(ok, -torch.inf), ok), "is NaN"),
    (targeting(choose=lambda q, legal: (q - 1e9 * ~legal).argmax(1)), "finite penalty"),
)
also_right(
    "09.q_target",
    torch.no_grad()(targeting(value=torch.clone)),
)


def n_steps(weight):
    """`weight(k, n, gamma)` is how much the reward k steps ahead counts."""

    def rewards(reward, gamma, n):
        return weighted(lambda t, k, _, g: weight(k - t, n, g) if k >= t else 0)(reward, gamma)

    return rewards


n_step_sum = n_steps(lambda k, n, g: (k < n) * g**k)
exercise(
    "09.n_step_rewards",
    n_step_sum,
    (n_steps(lambda k, n, g: k < n), "discount is missing"),
    (n_steps(lambda k, n, g: (k < n) * g ** min(k, 1)), "discounted once"),
    (n_steps(lambda k, n, g: (k < n - 1) * g**k), "n - 1 rewards"),
    (n_steps(lambda k, n, g: (k <= n) * g**k), "n + 1 rewards"),
    (n_steps(lambda k, n, g: g**k), "whole return"),
    (lambda r, g, n: sum(g**k * r.roll(-k, 1) for k in range(n)), "wraps round"),
    (lambda r, g, n: n_step_sum(r, g, n) * (torch.arange(5) <= 5 - n), "are left out"),
    (lambda r, g, n: n_step_sum(r, g, n) * (r != 0), "taken for padding"),
    (lambda r, g, n: n_step_sum(until_zero(r), g, n), "taken for padding"),
    (lambda r, g, n: n_step_sum(count_nonzero(r), g, n), "taken for padding"),
)
also_right(
    "09.n_step_rewards",
    lambda r, g, n: nn.functional.pad(r, (0, n - 1)).unfold(1, n, 1) @ g ** torch.arange(n),
    lambda r, g, n: (x := discounted(r, g)) - g**n * nn.functional.pad(x, (0, n))[:, n:],
)

exercise(
    "10.policy_loss",
    lambda policy, q, s, a: (0 - q(s, policy(s))).sum() / len(s),
    (lambda policy, q, s, a: q(s, policy(s)).mean(), "sign is flipped"),
    (lambda policy, q, s, a: -q(s, policy(s)).sum(), "is a sum"),
    (lambda policy, q, s, a: -q(s, policy(s)), "one loss per transition"),
    (lambda policy, q, s, a: -q(s, a).mean(), "stored action"),
    (lambda policy, q, s, a: q(s, a).mean(), "stored action"),
    (lambda policy, q, s, a: -q(policy(s), s).mean(), "arguments are swapped"),
    (lambda policy, q, s, a: -q(s, policy(s).detach()).mean(), "No gradient reaches the policy"),
)


@variants
def following(target, network, tau, mix=lambda old, new, tau: old + tau * (new - old), first=2):
    old, new = target.state_dict(), network.state_dict()
    target.load_state_dict(old | {key: mix(old[key], new[key], tau) for key in list(old)[:first]})


def rebinding(target, network, tau):
    for slow, fast in zip(target.parameters(), network.parameters(), strict=True):
        slow.data = (1 - tau) * slow.data + tau * fast.data


exercise(
    "10.follow",
    following(),
    (following(first=0), "has not changed"),
    (following(first=1), "Only the first parameter"),
    (following(mix=lambda old, new, tau: new + tau * (old - new)), "are swapped"),
    (following(mix=lambda old, new, tau: new), "copies the network"),
    (following(mix=lambda old, new, tau: old + tau * new), "not shrunk"),
    (lambda target, network, tau: following()(network, target, tau), "`network` has changed"),
    (following(mix=lambda old, new, tau: old + 0.1 * (new - old)), "always 0.1"),
)
also_right(
    "10.follow",
    rebinding,
)


def round_of(order):
    def one_round(batcher, agent, learn):
        batches = [None]
        calls = {
            "get": lambda: batches.append(batcher.get()),
            "poll": lambda: batcher.get(blocking=False),
            "execute": batcher.execute,
            "collect": batcher.collect,
            "learn": lambda: learn(batches[-1]),
            "update": lambda: batcher.update(agent.state_dict()),
            "send": lambda: batcher.update(agent),
        }
        for call in order.split():
            calls[call]()

    return one_round


exercise(
    "10.overlap",
    round_of("update get execute learn"),
    (round_of("get learn update execute"), "idle during `learn`"),
    (round_of("execute get learn update"), "Call `get` before `execute`"),
    (round_of("get execute learn"), "never get new weights"),
    (round_of("get execute update learn"), "a round older"),
    (round_of("get execute learn send"), "not the agent"),
    (round_of("get execute update"), "once per round"),
    (round_of("get execute learn update get"), "No request is under way"),
    (round_of("get get"), "called twice"),
    (round_of("poll"), "Wait for the batch"),
    (round_of("collect"), "`collect` waits"),
)


def shop(
    sell=lambda env, order: min(env.customers(), env.stock),
    keep=lambda stock, sold, order: min(8, order + stock - sold),
    pay=lambda stock, sold, order: order,
    result=lambda old, new, reward: (new, reward, False, False, {}),
):
    class Shop:
        def reset(self, seed):
            self.stock = 0

        def frame(self):
            return [self.stock]

        def step(self, action):
            old, day = self.frame(), (self.stock, sell(self, action), action)
            self.stock = keep(*day)
            return result(old, self.frame(), 3 * day[1] - pay(*day))

    return Shop


exercise(
    "11.shop",
    shop(),
    (shop(sell=lambda env, order: env.customers()), "crates that are not there"),
    (shop(sell=lambda env, order: min(env.customers(), env.stock + order)), "arrives at night"),
    (shop(sell=lambda env, order: min(env.customers(), env.customers())), "once a day"),
    (shop(keep=lambda stock, sold, order: stock), "has not changed"),
    (shop(keep=lambda stock, sold, order: stock + order), "still in the stock"),
    (shop(keep=lambda stock, sold, order: stock - sold + order), "holds only 8"),
    (shop(keep=lambda stock, sold, order: min(stock + order, 8) - sold), "before the sale"),
    (shop(pay=lambda stock, sold, order: 0), "order is not paid for"),
    (shop(pay=lambda stock, sold, order: min(order, 8 - stock + sold)), "must still be paid for"),
    (shop(result=lambda old, new, r: (new, r, False, {})), "five things"),
    (shop(result=lambda old, new, r: (old, r, False, False, {})), "after the stock has changed"),
    (shop(result=lambda old, new, r: (new, r, new == [0], False, {})), "never closes"),
    (shop(result=lambda old, new, r: (new, r, False, False, None)), "a dict"),
)


@variants
def probing(gamma, arms=lambda g: 2, steps=5000, roads=lambda g: 3 * g**15 if g > 0.93 else 1):
    return arms(gamma), sum(gamma**k for k in range(steps)), roads(gamma)


exercise(
    "11.probe_values",
    probing(),
    (probing(arms=lambda g: 1.5), "the better action"),
    (probing(arms=lambda g: 2 * g), "first reward must not be discounted"),
    (probing(steps=5), "not part of the task"),
    (probing(roads=lambda g: 3), "late reward must be discounted"),
    (probing(roads=lambda g: 3 * g**16), "gamma**15"),
    (probing(roads=lambda g: 3 * g**15), "quick road"),
    (lambda gamma: {"TwoArms": 2, "Forever": 100, "TwoRoads": 1}, "list of three"),
    (probing(roads=lambda g: 3 * g**15 if g > 0.9 else 1), "depends on gamma"),
)
also_right(
    "11.probe_values",
    lambda g: torch.tensor([2, 1 / (1 - g), max(3 * g**15, 1)]),
)


@variants
def permuting(a, b, shuffled, counts=lambda d, ours: abs(d) > abs(ours) - 1e-6, n=None, share=True):
    n, ours = n or len(a), (a.mean() - b.mean()).item()
    count = sum(counts((row[:n].mean() - row[n:].mean()).item(), ours) for row in shuffled)
    return count / len(shuffled) if share else count


exercise(
    "11.p_value",
    permuting(),
    (permuting(counts=lambda d, ours: d <= ours + 1e-6), "one direction only"),
    (permuting(counts=lambda d, ours: abs(d) > abs(ours) + 1e-6), "leaves out the ties"),
    (permuting(counts=lambda d, ours: abs(d) >= ours - 1e-6), "observed difference needs"),
    (permuting(counts=lambda d, ours: d >= abs(ours) - 1e-6), "shuffles' differences need"),
    (permuting(counts=lambda d, ours: abs(d) < abs(ours) - 1e-6), "smaller differences"),
    (permuting(counts=lambda d, ours: abs(d) <= abs(ours) + 1e-6), "smaller differences"),
    (permuting(share=False), "is a count"),
    (lambda a, b, x: permuting()(a, b, x.gather(1, torch.rand_like(x).argsort())), "of its own"),
    (permuting(n=2), "split in the middle"),
    (lambda a, b, s: (permuting(share=False)(a, b, s) + 1) / (len(s) + 1), "add 1"),
    (permuting(counts=lambda d, ours: abs(d) >= abs(ours)), "broken a tie"),
)
also_right(
    "11.p_value",
    lambda a, b, shuffled: permuting()(a.double(), b.double(), shuffled.double()),
    permuting(
        counts=lambda d, ours: abs(d) > abs(ours) or math.isclose(abs(d), abs(ours), rel_tol=1e-5)
    ),
)
