"""A pointer agent learns short tours of 10 cities, and is then tested on 10 and on 20.

The policy follows "Attention, Learn to Solve Routing Problems!" (Kool et al., 2019). Its baseline
is the mean of several tours of the same cities, as in POMO (Kwon et al., 2020).
"""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor, replay
from batchers.distributions import Categorical
from batchers.losses import policy_gradient_loss
from batchers.returns import group_advantages
from batchers.wrappers import PadObservation

GROUP_SIZE, N_GROUPS = 8, 16  # tours per instance, and instances per update
OPTIMUM_OF_20 = 3.84  # the mean length of the shortest tour of 20 cities (Kool et al., 2019)


class Salesman(gym.Env[dict[str, np.ndarray], int]):
    """Cities in the unit square. An action is the index of the next one among the unvisited."""

    def __init__(self, n_cities: int) -> None:
        self.n_cities, point = n_cities, gym.spaces.Box(0, 1, (2,))
        unvisited = gym.spaces.Sequence(point, stack=True)
        self.observation_space = gym.spaces.Dict(here=point, home=point, unvisited=unvisited)
        self.action_space = gym.spaces.Discrete(n_cities - 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        cities = self.np_random.random((self.n_cities, 2), np.float32)
        self.frame = {"here": cities[0], "home": cities[0], "unvisited": cities[1:]}
        return self.frame, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        here, home, unvisited = self.frame.values()
        city, is_last = unvisited[action], len(unvisited) == 1
        distance = np.hypot(*(city - here)) + is_last * np.hypot(*(home - city))
        self.frame = {"here": city, "home": home, "unvisited": np.delete(unvisited, action, 0)}
        return self.frame, -float(distance), is_last, False, {}


class Pointer(Agent):
    """A transformer over the unvisited cities, with one logit for each. Padding is masked out."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.score = nn.Linear(width, 1)

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        cities, mask = observation["frame/unvisited/items"], observation["frame/unvisited/mask"]
        offsets = [cities - observation[key][:, None] for key in ("frame/here", "frame/home")]
        distances = [offset.norm(dim=2, keepdim=True) for offset in offsets]
        features = self.embed(4 * torch.cat(offsets + distances, 2))  # [n, max_length, width]
        features = self.layers(features, src_key_padding_mask=~mask)
        policy = Categorical(logits=self.score(features).squeeze(2), action_mask=mask)
        action = torch.where(agent_info["stochastic"], policy.sample(), policy.mode)
        return {"action": action, "logits": policy.logits}, state


def batcher_for(agent: Agent, n_cities: int, **settings: Any) -> EpisodeBatcher:
    def make() -> gym.Env[Any, Any]:
        return PadObservation(Salesman(n_cities), max_length=n_cities - 1)

    return EpisodeBatcher(agent, make, n_envs=GROUP_SIZE * N_GROUPS, **settings)


def shortest_tours(tours: TemporalDictTensor) -> Tensor:
    """The length `[B]` of the shortest tour of each row's cities, by the Held-Karp algorithm."""
    first = tours.step(0)
    cities, n = first["frame/unvisited/items"], tours.n_timesteps()
    between = (cities[:, :, None] - cities[:, None]).norm(dim=3)
    from_home = (cities - first["frame/home"][:, None]).norm(dim=2)
    # path[s, :, j] is the shortest path from home through the subset s that ends at its city j.
    path = torch.full((2**n, *from_home.shape), torch.inf)
    for subset, j in itertools.product(range(2**n), range(n)):
        if subset == 1 << j:
            path[subset, :, j] = from_home[:, j]
        elif subset & 1 << j:
            path[subset, :, j] = (path[subset ^ 1 << j] + between[:, j]).amin(1)
    return (path[-1] + from_home).amin(1)


def main(seed: int = 0, updates: int = 600, n_workers: int = 2) -> None:
    """Train by REINFORCE, print how near the greedy tours are to optimal, and draw tours.png.

    Args:
        seed: the random seed of the whole run.
        updates: gradient steps, each on 8 tours of each of 16 new instances.
        n_workers: rollout worker processes. 0 collects in this process, for debugging.
    """
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    agent = Pointer()
    optimizer = torch.optim.Adam(agent.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=updates)

    with batcher_for(agent, 10, n_workers=n_workers, seed=seed) as batcher:
        for update in range(1, updates + 1):
            instances = torch.randint(1000, 2**31, (N_GROUPS,)).repeat_interleave(GROUP_SIZE)
            tours = batcher.collect(len(instances), {"stochastic": True}, env_seeds=instances)
            returns, mask = tours["_reward"].sum(1), tours.mask()
            advantage = group_advantages(returns, instances, normalize=False)
            log_prob = Categorical(logits=replay(agent, tours)["logits"]).log_prob(tours["action"])
            optimizer.zero_grad()
            policy_gradient_loss(log_prob, advantage[:, None].expand_as(mask), mask).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            batcher.update(agent.state_dict())
            if update % 50 == 0:
                print(f"update {update:4}  mean length {-returns.mean():.3f}")

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    for n_cities, row in zip((20, 10), figure.subplots(2, 4)[::-1], strict=True):
        with batcher_for(agent, n_cities, n_workers=0) as batcher:  # training has no seed < 1000
            tours = batcher.collect(1000, {"stochastic": False}, env_seeds=torch.arange(1000))
        length = -tours["_reward"].sum(1).mean()
        shortest = shortest_tours(tours).mean() if n_cities == 10 else OPTIMUM_OF_20
        print(f"{n_cities} cities: mean length {length:.3f}, {length / shortest - 1:.1%} too long")
        homes = tours["frame/home"][:, :1]
        for axes, tour in zip(
            row, torch.cat([homes, tours["_frame/here"], homes], 1), strict=False
        ):
            axes.plot(*tour.T, "o-")
            axes.set(xticks=[], yticks=[], aspect="equal", xlim=(-0.1, 1.1), ylim=(-0.1, 1.1))
    figure.savefig("tours.png")
    print(f"the shortest tours of 10 cities, as a share of ours: {shortest / length:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
