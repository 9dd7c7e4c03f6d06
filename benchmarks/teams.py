"""PPO with teams against random play: `python -m benchmarks.teams`, 15 minutes.

The scores come from a plain PettingZoo loop. Runs that are already in `--out` are kept.
"""

import importlib
import itertools
from pathlib import Path

import numpy as np
import tyro

from batchers.agents import load_policy, plot_runs, ppo

GAMES = {  # the teams, and the steps to train for
    "simple_adversary_v3": ([["adversary_0"], ["agent_0", "agent_1"]], 400_000),
    "simple_speaker_listener_v4": ([["speaker_0"], ["listener_0"]], 600_000),
}
N_GAMES = 200


def play(game, policy, teams, is_trained):
    """Each team's mean return per player, if only the teams with `is_trained` follow `policy`."""
    trained = {player for team in itertools.compress(teams, is_trained) for player in team}
    returns = dict.fromkeys(game.possible_agents, 0.0)
    for seed in range(N_GAMES):
        frames, _ = game.reset(seed=seed)
        for i, player in enumerate(game.agents):
            game.action_space(player).seed(100 * seed + i)
        while game.agents:
            actions = {player: game.action_space(player).sample() for player in game.agents}
            for player in trained:
                info = {"player": game.possible_agents.index(player)}
                actions[player] = policy.predict(frames[player], info=info)[0]
            frames, rewards, *_ = game.step(actions)
            returns = {player: total + rewards[player] for player, total in returns.items()}
    return [round(np.mean([returns[p] for p in team]).item() / N_GAMES, 1) for team in teams]


def main(seeds: tuple[int, ...] = (0, 1, 2), out: Path = Path("runs/teams")) -> None:
    """Train on each game, print each team's return in each pairing, and draw the curves."""
    for name, (teams, steps) in GAMES.items():
        game = importlib.import_module(f"mpe2.{name}").parallel_env()
        print(name, "all random:", play(game, None, teams, (False, False)))
        for seed in seeds:
            folder = out / name / f"seed{seed}"
            if not folder.exists():
                settings = {"steps": steps, "seed": seed, "n_workers": 0, "logdir": folder}
                ppo.train(ppo.Config.tuned(f"mpe2.{name}:parallel_env", teams=teams, **settings))
            for pairing in [(True, False), (False, True), (True, True)]:
                scores = play(game, load_policy(folder), teams, pairing)
                print(f"  seed {seed}, trained {pairing}: {scores}", flush=True)
        plot_runs(out / name).savefig(out / f"{name}.png")


if __name__ == "__main__":
    tyro.cli(main)
