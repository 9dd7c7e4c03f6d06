"""Runs the greedy episodes of an evaluation, without blocking the caller."""

import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from batchers import Agent, DictTensor, SegmentBatcher, flatten_space

from ..networks import ActorCritic
from ..networks.heads import per_row
from .global_rng import exclusive_rng
from .task import Task
from .teams import Teams
from .wrappers import SUCCESS

T = TypeVar("T")
Waiting = Generator[None, None, T]  # yields whenever a batch is not ready, and returns a T

GREEDY = {"stochastic": False}
_MAX_ENVS = 16
_SEGMENT_VALUES = 2**20  # observed values per segment, which has 100 steps or more


class Scorer:
    """Evaluates `agent` in a `SegmentBatcher` of its own.

    It keeps only each episode's last step, since whole episodes of images could exhaust memory.

    Args:
        agent: the agent, whose current weights are evaluated at each `start`.
        task: makes the environment.
        n_episodes: the number of episodes per evaluation.
        default_limit: the time limit to use if neither the environment's id nor the run has one.
        settings: additional arguments of the batcher.
    """

    def __init__(
        self, agent: Agent, task: Task, n_episodes: int, default_limit: int, **settings: Any
    ) -> None:
        self._task, self._n_episodes, self._blocking = task, n_episodes, False
        self._agent = _WithRandomPlayers(agent, task) if task.n_players else agent
        self._side = torch.tensor(task.teams.of_player if task.teams else range(task.n_players))
        self._n_sides = len(self._side.unique())
        # Some vector environments cannot reset one episode alone, so we stop playing instead.
        needs_limit = task.is_vector and not task.has_time_limit
        self._truncate_at = default_limit if needs_limit else math.inf
        n_envs = min(n_episodes, _MAX_ENVS)
        frames = flatten_space(task.spaces[0], "frame").values()
        values_per_step = n_envs * (16 + sum(math.prod(part.shape or ()) for part in frames))
        self._n_timesteps = min(max(100, _SEGMENT_VALUES // values_per_step), default_limit)
        self.batcher = SegmentBatcher(
            self._agent, n_envs=n_envs, n_timesteps=self._n_timesteps, autoreset=False,
            max_episode_steps=task.time_limit(None if task.is_vector else default_limit),
            env=task.env_with_success(training=False),
            info_keys=[*task.info_keys, *task.success_keys], **settings,
        )  # fmt: skip

    def start(self, against_random: bool = False) -> None:
        """Begin an evaluation of the agent's current weights."""
        self.batcher.update(self._agent.state_dict())
        self._evaluation = self._evaluate(against_random)
        next(self._evaluation)

    def poll(self, blocking: bool) -> tuple[DictTensor, Tensor | None] | None:
        """Advance the evaluation. Returns `None` until it has ended, and then a pair.

        The pair's first item has `return`, `length`, `game`, `player`, and what `success_rate`
        reads, with one value for each episode or each player. The second is the mean return against
        random opponents `[n_sides]`, if any. The sides are the teams, or else the players.
        """
        self._blocking = blocking
        try:
            next(self._evaluation)
        except StopIteration as end:
            return end.value
        return None

    def _evaluate(self, against_random: bool) -> Waiting[tuple[DictTensor, Tensor | None]]:
        episodes = yield from self._play(self._n_episodes, random_opponents=False)
        if not against_random:
            return episodes, None
        # The policy plays each side in turn, and equally often.
        n_games = self._n_sides * math.ceil(self._n_episodes / self._n_sides)
        games = yield from self._play(n_games, random_opponents=True)
        side = self._side[games["player"]]
        is_policy = side == games["game"] % self._n_sides
        means = [games["return"][is_policy & (side == i)].mean() for i in range(self._n_sides)]
        return episodes, torch.stack(means)

    def _play(self, n: int, random_opponents: bool) -> Waiting[DictTensor]:
        batcher, n_players, final_steps = self.batcher, self._task.n_players, []
        columns = {"return": "_episode_return", "length": "_episode_length"}
        if self._task.success_keys:
            columns |= {"success": f"_{SUCCESS}", "has_outcome": f"_{SUCCESS}?"}
        for first in range(0, n, batcher.n_envs):
            agent_info: dict[str, Any] = dict(GREEDY)
            if n_players:
                policy_side = torch.arange(first, first + batcher.n_envs) % self._n_sides
                is_opponent = self._side != policy_side[:, None]
                agent_info["random"] = is_opponent.flatten() & random_opponents
            batcher.reset(agent_info)
            for steps in itertools.count(0, self._n_timesteps):
                if not batcher.n_running or steps >= self._truncate_at:
                    break
                batcher.execute()
                if not (first or steps or random_opponents):
                    yield  # return to `start`, which must not step the environments itself
                while (batch := batcher.get(self._blocking)) is None:
                    yield
                if not batch.n_elems():
                    continue
                game, length = first + batch.info["env_index"], batch["_episode_length"]
                limit = self._truncate_at
                is_end = (batch["_done"] & (length < limit)) | (length == limit)
                row, t = (is_end & (game < n)[:, None]).nonzero(as_tuple=True)
                ids = {"game": game[row], "player": batch.info.get("player", 0 * game)[row]}
                values = {name: batch[key][row, t] for name, key in columns.items()}
                final_steps.append(DictTensor(ids | values))
        return DictTensor.cat(final_steps)


def success_rate(episodes: DictTensor) -> float | None:
    """The fraction of episodes that ended with a true `is_success`; `None` if none reported it."""
    if "success" not in episodes or not episodes["has_outcome"].any():
        return None
    return episodes["success"].double().mean().item()


def returns_by_player(episodes: DictTensor, players: Sequence[str]) -> dict[str, float]:
    """The mean return of each player who has moved."""
    by_player = {
        name: episodes["return"][episodes["player"] == i] for i, name in enumerate(players)
    }
    return {name: returns.mean().item() for name, returns in by_player.items() if len(returns)}


def returns_by_team(
    episodes: DictTensor, against_random: Tensor | None, teams: Teams | None
) -> dict[str, float]:
    """Each team's mean return per player, as `team_0/return` and `team_0/return_against_random`."""
    if teams is None:
        return {}
    scores = {}
    for i, name in enumerate(teams.names):
        is_member = torch.tensor(teams.of_player)[episodes["player"]] == i
        scores[f"{name}/return"] = episodes["return"][is_member].mean().item()
        if against_random is not None:
            scores[f"{name}/return_against_random"] = against_random[i].item()
    return {name: score for name, score in scores.items() if not math.isnan(score)}


def is_cooperative(episodes: DictTensor) -> bool | None:
    """Whether all players' returns are strongly correlated, or `None` if they are all zero."""
    game, player = episodes["game"], episodes["player"]
    returns = torch.zeros(int(player.max()) + 1, int(game.max()) + 1, dtype=torch.float64)
    returns[player, game] = episodes["return"].double()
    if not returns.any():
        return None
    if (returns == returns[0]).all():
        return True
    return returns.shape[1] > 2 and bool((returns.corrcoef() > 0.5).all())


class _WithRandomPlayers(Agent):
    """Plays as `agent`, but takes a random legal action in the rows of `agent_info["random"]`."""

    def __init__(self, agent: Agent, task: Task) -> None:
        super().__init__()
        self.agent = agent
        with exclusive_rng():
            self.random = _random_agent(task)

    def initial_state(self, agent_info: DictTensor, n: int) -> Mapping[str, Tensor]:
        return self.agent.initial_state(agent_info, n)

    def forward(self, state: DictTensor, observation: DictTensor, agent_info: DictTensor) -> Any:
        random, _ = self.random({}, observation, {})
        output, state = self.agent(state, observation, agent_info)
        keys = (key for key in random if key.partition("/")[0] == "action")
        return {k: per_row(agent_info["random"], random[k], output[k]) for k in keys}, state


def _random_agent(task: Task) -> Agent:
    if task.teams:
        return task.team_agent([_random_agent(team_task) for team_task in task.team_tasks])
    # With no features and no biases, every choice is equally likely.
    return ActorCritic(*task.spaces, critic=False, encoder=_NoFeatures, net_arch=[])


class _NoFeatures(nn.Module):
    size = 1

    def __init__(self, observation_space: object) -> None:
        super().__init__()

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        return torch.zeros_like(observation["reward"], dtype=torch.float32)[:, None]
