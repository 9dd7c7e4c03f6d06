"""Learn tic-tac-toe by playing a pool of earlier selves, and rate each of them.

It needs `pip install pettingzoo pygame-ce`. Playing only the latest self can cycle, and the
agent forgets how to punish bad moves. A pool, as in Bansal et al. (2018), keeps the old opponents.
"""

import copy
from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from pettingzoo.classic.tictactoe.tictactoe import raw_env
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher
from batchers.distributions import Categorical
from batchers.losses import clipped_policy_loss, entropy_loss, value_loss
from batchers.returns import discounted_returns

POOL = 8  # the number of earlier policies in the pool. The first one stays random
LEARNER = POOL  # the index of the network that learns


class League(Agent):
    """Holds the pool and the learner. `agent_info["who"]` says which of them plays each row."""

    def __init__(self) -> None:
        super().__init__()
        network = nn.Sequential(
            nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )
        for weights in network[-1].parameters():
            nn.init.zeros_(weights)  # so that every legal move is equally likely
        self.networks = nn.ModuleList(copy.deepcopy(network) for _ in range(POOL + 1))

    def policy_and_value(self, who: int, observation: DictTensor) -> tuple[Categorical, Tensor]:
        """One network's policy, and its value `[n]`."""
        out = self.networks[who](observation["frame/observation"].flatten(1).float())
        policy = Categorical(logits=out[:, :9], action_mask=observation["frame/action_mask"])
        return policy, out[:, 9]

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        logits = torch.zeros(observation.n_elems(), 9)
        for who in agent_info["who"].unique().tolist():
            rows = agent_info["who"] == who
            logits[rows] = self.policy_and_value(who, observation[rows])[0].logits
        policy = Categorical(logits=logits)
        action = torch.where(agent_info["greedy"], policy.mode, policy.sample())
        return {"action": action, "logits": logits}, state


def assign_players(opponents: Tensor, greedy: bool = False) -> dict[str, Tensor]:
    """`agent_info` for a game against each of `opponents`. The learner starts every other game."""
    who = torch.stack([torch.full_like(opponents, LEARNER), opponents], 1)
    who[1::2] = who[1::2].flip(1)
    return {"who": who.flatten(), "greedy": (who.flatten() == LEARNER) & greedy}


def scores(batcher: EpisodeBatcher, opponents: Tensor, greedy: bool = False) -> Tensor:
    """The learner's result in each game: 1, 0 or -1."""
    batch = batcher.collect(len(opponents), assign_players(opponents, greedy))
    return batch[batch.info["agent_info/who"] == LEARNER]["_reward"].sum(1)


def main(
    seed: int = 0, updates: int = 200, n_workers: int = 2, out: Path = Path("rating.png")
) -> None:
    """Train by PPO, draw the rating, and print the fraction of games not lost to a random player.

    Args:
        seed: the random seed of the whole run.
        updates: rounds of 256 games.
        n_workers: rollout worker processes. 0 collects in this process, for debugging.
        out: the file for the plot of the rating.
    """
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    league = League()
    optimizer = torch.optim.Adam(league.networks[LEARNER].parameters(), lr=3e-3, fused=True)
    ratings, curve = torch.zeros(POOL), [(0, 0.0)]  # Elo, with 0 for random play

    with EpisodeBatcher(league, raw_env, n_envs=256, n_workers=n_workers, seed=seed) as batcher:
        for update in range(1, updates + 1):
            # A third of the games are against the random player, who reaches every position.
            batch = batcher.collect(
                256, assign_players(torch.randint(-3, POOL + 1, [256]).clamp(min=0))
            )
            batch = batch[batch.info["agent_info/who"] == LEARNER]
            # Losing counts more than winning, or the learner would gamble on opponents' mistakes.
            reward = torch.where(batch["_reward"] < 0, -4, batch["_reward"]) / 4
            returns = discounted_returns(batch, 1.0, reward=reward)
            steps = (batch | {"return": returns}).valid_steps()
            old_log_prob = Categorical(logits=steps["logits"]).log_prob(steps["action"])
            advantage = steps["return"] - league.policy_and_value(LEARNER, steps)[1].detach()
            for _ in range(6):
                policy, value = league.policy_and_value(LEARNER, steps)
                log_prob = policy.log_prob(steps["action"])
                loss = clipped_policy_loss(log_prob, old_log_prob, advantage)
                loss = loss + value_loss(value, steps["return"])
                loss = loss + 0.02 * entropy_loss(policy.entropy())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            batcher.update(league.state_dict())

            if update % 10 == 0:  # rate the learner against the pool, and add it to the pool
                opponents = torch.arange(POOL).repeat_interleave(32)
                mean_score = (scores(batcher, opponents).mean() + 1) / 2
                # The Elo rating is the one whose expected score equals the observed score.
                candidates = torch.arange(-1000.0, 2000)
                expected = (1 / (1 + 10 ** ((ratings - candidates[:, None]) / 400))).mean(1)
                oldest = 1 + update // 10 % (POOL - 1)
                ratings[oldest] = candidates[(expected - mean_score).abs().argmin()]
                league.networks[oldest].load_state_dict(league.networks[LEARNER].state_dict())
                curve.append((update, ratings[oldest].item()))
                print(f"update {update:4}  rating {ratings[oldest]:.0f}")
        lost = (scores(batcher, torch.zeros(2000).long(), greedy=True) < 0).view(-1, 2).float()

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="updates of 256 games", ylabel="Elo rating (random play: 0)")
    axes.plot(*zip(*curve, strict=True), marker="o")
    figure.savefig(out)
    print("lost, of 1,000 games as the first and as the second player:", lost.sum(0).int().tolist())
    print(f"share of games not lost: {1 - lost.mean():.3f}")


if __name__ == "__main__":
    tyro.cli(main)
