"""Learn to reach any goal, when chance almost never reaches one, by relabelling the failures.

Hindsight Experience Replay (Andrychowicz et al., 2017), on that paper's bit-flipping task.
"""

import gymnasium as gym
import numpy as np
import tyro

from batchers.agents import dqn, evaluate


class BitFlipping(gym.Env):
    """Each action flips one bit. The reward is -1 until all the bits equal the goal."""

    def __init__(self, n_bits):
        bits = gym.spaces.MultiBinary(n_bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = gym.spaces.Discrete(n_bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="i1")
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        reward = self.compute_reward(self.bits, self.goal, {})
        reached = self.compute_terminated(self.bits, self.goal, {})
        observation = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return observation, reward, reached, False, {"is_success": reached}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


def main(
    seed: int = 0, steps: int = 40_000, n_bits: int = 16, hindsight: int = 4, n_workers: int = 2
) -> None:
    """Train DQN to flip bits, and print the fraction of new goals that it reaches.

    Args:
        seed: the random seed of the whole run.
        steps: the number of environment steps.
        n_bits: there are 2^n_bits goals, and an episode has n_bits steps at most.
        hindsight: the relabelled copies of each step. 0 turns hindsight off.
        n_workers: rollout worker processes. 0 collects in this process, for debugging.
    """
    config = dqn.Config(
        BitFlipping, env_kwargs={"n_bits": n_bits}, max_episode_steps=n_bits, hindsight=hindsight,
        gamma=0.9, n_steps=1, target_update_interval=500, steps=steps, eval_every=steps // 10,
        seed=seed, n_workers=n_workers,
    )  # fmt: skip
    folder = dqn.train(config)
    score = evaluate(folder, 500, n_workers=0, env=BitFlipping)
    print(f"share of 500 new goals reached by {folder}: {score['success_rate']:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
