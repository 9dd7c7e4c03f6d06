"""Learn distinct skills with no reward from the environment, by making them easy to tell apart.

The reward is that of DIAYN, "Diversity is All You Need" (Eysenbach et al., 2019).
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor, replay
from batchers.distributions import Categorical, Gaussian
from batchers.losses import masked_mean, policy_gradient_loss, value_loss
from batchers.returns import gae

STD = 0.5  # the actions' standard deviation. It is fixed, whereas DIAYN has an entropy bonus


class Plane(gym.Env[np.ndarray, np.ndarray]):
    """A point that starts in the middle of a square. An action is its velocity. Rewards are 0."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = np.zeros(2, np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position = (self.position + 0.1 * action).clip(-1, 1)
        return self.position, 0.0, False, False, {}


def mlp(n_inputs: int, n_outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, n_outputs))


class SkillAgent(Agent):
    """An actor and a critic that both see the position and the episode's skill."""

    def __init__(self, n_skills: int) -> None:
        super().__init__()
        self.n_skills = n_skills
        self.actor, self.critic = mlp(2 + n_skills, 2), mlp(2 + n_skills, 1)
        # Values start at zero. Random ones would push the skills apart even without a reward.
        for parameter in self.critic[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        skill = nn.functional.one_hot(agent_info["skill"], self.n_skills)
        inputs = torch.cat([observation["frame"], skill], -1)
        mean, value = self.actor(inputs), self.critic(inputs).squeeze(-1)
        action = Gaussian(mean=mean, std=STD).sample()
        return {"action": action, "mean": mean, "value": value}, state


def log_q(discriminator: nn.Module, episodes: TemporalDictTensor) -> Tensor:
    """log q(skill | position) after each step, `[B, T]`, where q is the discriminator."""
    skill = episodes.info["agent_info/skill"][:, None].expand(-1, episodes.n_timesteps())
    return Categorical(logits=discriminator(episodes["_frame"])).log_prob(skill)


def main(
    seed: int = 0,
    updates: int = 200,
    n_skills: int = 8,
    learned_reward: bool = True,
    n_workers: int = 2,
) -> None:
    """Train skills by A2C, and print the discriminator's accuracy on the final positions.

    Args:
        seed: the random seed of the whole run.
        updates: gradient steps, each on 4 episodes per skill.
        n_skills: how many skills to learn.
        learned_reward: without it, the policy gets the environment's reward, which is zero.
        n_workers: rollout worker processes. 0 collects in this process, for debugging.
    """
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    agent = SkillAgent(n_skills)
    discriminator = mlp(2, n_skills)  # not part of the agent, so the workers never get it
    optimizer = torch.optim.Adam([*agent.parameters(), *discriminator.parameters()], lr=5e-3)

    with EpisodeBatcher(
        agent, Plane, n_envs=32, max_episode_steps=15, n_workers=n_workers, seed=seed
    ) as batcher:
        skills = torch.arange(n_skills).repeat(4)
        for update in range(1, updates + 1):
            episodes = batcher.collect(len(skills), agent_info={"skill": skills})
            out, mask = replay(agent, episodes, bootstrap=True), episodes.mask()
            log_prob_skill = log_q(discriminator, episodes)
            bonus = log_prob_skill + math.log(n_skills)  # 0 for a guess, log(n_skills) at best
            reward = bonus if learned_reward else episodes["_reward"]
            value, next_value = out["value"], out["_value"]
            advantage = gae(episodes, value, next_value, gamma=0.9, gae_lambda=0.8, reward=reward)
            log_prob = Gaussian(mean=out["mean"], std=STD).log_prob(episodes["action"])
            loss = policy_gradient_loss(log_prob, advantage, mask)
            loss = loss + value_loss(value, advantage + value.detach(), mask)
            loss = loss - masked_mean(log_prob_skill, mask)  # the discriminator's cross-entropy
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            batcher.update(agent.state_dict())
            if update % 20 == 0:
                print(f"update {update:4}  mean bonus {masked_mean(bonus, mask):.2f}")

        skills = torch.arange(n_skills).repeat(64)
        ends = batcher.collect(len(skills), agent_info={"skill": skills}).last_step()["_frame"]

    for skill in range(n_skills):
        x, y = ends[skills == skill].mean(0)
        print(f"skill {skill} ends near ({x:+.2f}, {y:+.2f})")
    accuracy = (discriminator(ends).argmax(-1) == skills).float().mean()
    print(f"share of {len(skills)} new episodes whose end tells their skill: {accuracy:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
