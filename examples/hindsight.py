"""Learn to reach any goal, when chance almost never reaches one, by relabelling the failures.

Hindsight Experience Replay (Andrychowicz et al., 2017), on that paper's bit-flipping task.
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher, NStep, ReplayBuffer, TemporalDictTensor
from batchers.exploration import epsilon_greedy
from batchers.losses import value_loss
from batchers.returns import q_target

Frame = dict[str, Any]  # "bits" and "goal"


class BitFlipping(gym.Env[Frame, np.int64]):
    """Each action flips one bit. The reward is -1 until all the bits equal the goal."""

    def __init__(self, n_bits: int) -> None:
        bits = gym.spaces.MultiBinary(n_bits)
        self.observation_space = gym.spaces.Dict({"bits": bits, "goal": bits})
        self.action_space = gym.spaces.Discrete(n_bits)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        self.goal = options["goal"]  # this episode's row of env_info
        self.bits = self.np_random.integers(2, size=len(self.goal), dtype=np.int8)
        return {"bits": self.bits.copy(), "goal": self.goal}, {}

    def step(self, action: np.int64) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        self.bits[action] ^= 1
        reached = np.array_equal(self.bits, self.goal)
        return {"bits": self.bits.copy(), "goal": self.goal}, reached - 1.0, reached, False, {}


class GoalAgent(Agent):
    """Epsilon-greedy on Q(bits, goal)."""

    def __init__(self, n_bits: int) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2 * n_bits, 256), nn.ReLU(), nn.Linear(256, n_bits))

    def q(self, frame: DictTensor) -> Tensor:
        """The value of each flip, `[n, n_bits]`."""
        q: Tensor = self.network(torch.cat([frame["bits"], frame["goal"]], -1) * 2.0 - 1)
        return q

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        q = self.q(observation.strip_prefix("frame/"))
        return {"action": epsilon_greedy(q, agent_info["epsilon"])}, state


def relabel_goals(episodes: TemporalDictTensor) -> TemporalDictTensor:
    """Replace each step's goal with bits reached later in its episode: the "future" strategy."""
    bits = episodes["_frame/bits"]  # [B, T, n_bits], after each step
    now = torch.arange(episodes.n_timesteps())
    steps_left = (episodes.lengths[:, None] - now).clamp(min=0)  # [B, T], 0 in the padding
    later = now + (torch.rand(steps_left.shape) * steps_left).long()
    goal = bits.take_along_dim(later[..., None], 1)
    reached = (bits == goal).all(-1)
    outcome = {"_reward": reached.float() - 1, "_terminated": reached}
    return episodes | outcome | {"frame/goal": goal, "_frame/goal": goal}


def success_rate(episodes: TemporalDictTensor) -> float:
    """The fraction of episodes that ended at their goal, and not at the time limit."""
    return episodes.last_step()["_terminated"].float().mean().item()


def main(
    seed: int = 0, updates: int = 50, n_bits: int = 16, relabel: bool = True, n_workers: int = 2
) -> None:
    """Train DQN to flip bits, and print the fraction of new goals that it reaches.

    Args:
        seed: the random seed of the whole run.
        updates: rounds of 32 episodes and 20 gradient steps.
        n_bits: there are 2^n_bits goals, and an episode has n_bits steps at most.
        relabel: also learn from each episode with the goals that it did reach.
        n_workers: rollout worker processes. 0 collects in this process, for debugging.
    """
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    agent = GoalAgent(n_bits)
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3)
    buffer = ReplayBuffer(100_000, seed=seed)
    one_step = NStep(1, gamma=0.9)  # 1, since each relabelled step has a goal of its own

    with EpisodeBatcher(
        agent, lambda: BitFlipping(n_bits), max_episode_steps=n_bits, n_workers=n_workers, seed=seed
    ) as batcher:

        def play(n: int, epsilon: float) -> TemporalDictTensor:
            goals = torch.randint(2, (n, n_bits), dtype=torch.int8)
            return batcher.collect(n, agent_info={"epsilon": epsilon}, env_info={"goal": goals})

        for update in range(1, updates + 1):
            episodes = play(32, epsilon=0.2)
            buffer.add(one_step.push(episodes))
            if relabel:
                buffer.add(one_step.push(relabel_goals(episodes)))

            target = copy.deepcopy(agent).requires_grad_(False)
            for _ in range(20):
                sample = buffer.sample(256)
                q = agent.q(sample.strip_prefix("frame/"))
                q_taken = q.gather(1, sample["action"][:, None]).squeeze(1)
                next_q = target.q(sample.strip_prefix("_frame/"))
                loss = value_loss(q_taken, q_target(sample, next_q))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            batcher.update(agent.state_dict())
            if update % 5 == 0:
                print(f"update {update:4}  goals reached {success_rate(episodes):.2f}")

        episodes = play(500, epsilon=0.0)
    print(f"share of 500 new goals reached: {success_rate(episodes):.3f}")


if __name__ == "__main__":
    tyro.cli(main)
