"""Answer questions about the past, by attending over a window of history in the agent's state.

Attention is from Vaswani et al. (2017); Parisotto et al. (2019) build deep policies on it.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher, SegmentBatcher, replay
from batchers.distributions import Categorical
from batchers.losses import entropy_loss, policy_gradient_loss, value_loss
from batchers.returns import gae

N_BOXES, N_COLOURS = 6, 4
N_FEATURES = N_BOXES + N_COLOURS


class Recall(gym.Env[np.ndarray, np.int64]):
    """Shows the colour in each box, one box per step. Then asks for each, in another order.

    A frame is a box and its colour, both one-hot; a question has no colour. A right answer earns 1.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (N_FEATURES,))
        self.action_space = gym.spaces.Discrete(N_COLOURS)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        shown, asked = self.np_random.permutation(N_BOXES), self.np_random.permutation(N_BOXES)
        colours = self.np_random.integers(N_COLOURS, size=N_BOXES)
        self.frames = np.zeros((2 * N_BOXES + 1, N_FEATURES), np.float32)  # the last stays blank
        self.frames[np.arange(2 * N_BOXES), [*shown, *asked]] = 1
        self.frames[np.arange(N_BOXES), N_BOXES + colours[shown]] = 1
        self.answers, self.t = colours[asked], 0
        return self.frames[0], {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        right = self.t >= N_BOXES and action == self.answers[self.t - N_BOXES]
        self.t += 1
        return self.frames[self.t], float(right), self.t == 2 * N_BOXES, False, {}


class AttentionAgent(Agent):
    """The newest frame attends over the last `window` frames, itself included."""

    def __init__(self, window: int, width: int = 32) -> None:
        super().__init__()
        self.window = window
        self.embed = nn.Linear(N_FEATURES, width)
        self.attention = nn.MultiheadAttention(width, num_heads=2, batch_first=True)
        self.body = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU())
        self.actor, self.critic = nn.Linear(64, N_COLOURS), nn.Linear(64, 1)

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        # Raw frames, not embeddings: those would go stale, and carry no gradient across segments.
        return {
            "frames": torch.zeros(n, self.window, N_FEATURES),
            "empty": torch.ones(n, self.window, dtype=torch.bool),
        }

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        frames, empty = state["frames"].roll(1, 1), state["empty"].roll(1, 1)
        frames[:, 0], empty[:, 0] = observation["frame"], False  # replaces the oldest frame
        tokens = self.embed(frames)  # [n, window, width]
        newest = tokens[:, :1]
        recalled, _ = self.attention(newest, tokens, tokens, key_padding_mask=empty)
        hidden = self.body(torch.cat([newest, recalled], -1).squeeze(1))
        logits, value = self.actor(hidden), self.critic(hidden).squeeze(-1)
        output = {"action": Categorical(logits=logits).sample(), "logits": logits, "value": value}
        return output, {"frames": frames, "empty": empty}

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> dict[str, Tensor]:
        """All L steps in one pass, for `replay`: each attends over its own window."""
        frames = torch.cat([state["frames"].flip(1), observation["frame"]], 1)  # the oldest first
        empty = nn.functional.pad(state["empty"].flip(1), (0, frames.shape[1] - self.window))
        tokens, time = self.embed(frames), torch.arange(frames.shape[1])
        age = time[self.window :, None] - time  # [L, window + L]
        newest, outside_window = tokens[:, self.window :], (age < 0) | (age >= self.window)
        recalled, _ = self.attention(newest, tokens, tokens, empty, attn_mask=outside_window)
        hidden = self.body(torch.cat([newest, recalled], -1))
        return {"logits": self.actor(hidden), "value": self.critic(hidden).squeeze(-1)}


def main(seed: int = 0, updates: int = 300, window: int = 12, n_workers: int = 2) -> None:
    """Train A2C to recall colours, and print its accuracy. Guessing gets 0.25.

    Args:
        seed: the random seed of the whole run.
        updates: gradient steps, each on 5 steps of 64 environments.
        window: how many frames the agent keeps. 12 covers an episode, and 1 gives no memory.
        n_workers: rollout worker processes. 0 collects in this process, for debugging.
    """
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    agent = AttentionAgent(window)
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3)
    returns = []

    # A segment is shorter than an episode, so most answers lie in an earlier batch. The window
    # carries them over: each row stores its initial agent state, and replay starts from it.
    with SegmentBatcher(
        agent, Recall, n_envs=64, n_timesteps=5, n_workers=n_workers, seed=seed
    ) as batcher:
        for update in range(1, updates + 1):
            batch = batcher.collect()
            out, mask = replay(agent, batch, bootstrap=True), batch.mask()
            advantage = gae(batch, out["value"], out["_value"], gamma=0.5, gae_lambda=0.5)
            policy = Categorical(logits=out["logits"])
            loss = policy_gradient_loss(policy.log_prob(batch["action"]), advantage, mask)
            loss = loss + 0.5 * value_loss(out["value"], advantage + out["value"].detach(), mask)
            loss = loss + 0.02 * entropy_loss(policy.entropy(), mask)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            batcher.update(agent.state_dict())

            returns += batch["_episode_return"][batch["_done"]].tolist()
            if update % 25 == 0:
                print(f"update {update:4}  right answers {np.mean(returns[-500:]) / N_BOXES:.2f}")

    with EpisodeBatcher(agent, Recall, n_workers=n_workers, seed=seed + 1000) as batcher:
        episodes = batcher.collect(500)
    right = episodes["_reward"].sum(1).mean() / N_BOXES
    print(f"share of right answers in 500 new episodes: {right:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
