"""PettingZoo wrappers that give all players the common spaces of their `Teams`.

PettingZoo is optional, so this module is imported only by a run that has teams.
"""

from typing import Any

from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from .teams import Teams


def padded_game(game: Any, teams: Teams) -> Any:
    """Wrap a parallel or a turn-based `game`."""
    return (_Parallel if isinstance(game, ParallelEnv) else _TurnBased)(game, teams)


class _Padded:
    def __init__(self, game: Any, teams: Teams) -> None:
        super().__init__(game)  # type: ignore[call-arg]
        self._teams = teams

    def observation_space(self, agent: Any) -> Any:
        return self._teams.common[0]

    def action_space(self, agent: Any) -> Any:
        return self._teams.common[1]

    def _padded(self, observation: Any) -> Any:
        return self._teams.padded_observation(observation, self._teams.common[0])

    def _with_masks(self, infos: dict[Any, Any], players: Any) -> dict[Any, Any]:
        teams = self._teams
        return {p: teams.with_mask(p, infos.get(p, {}), teams.common[1]) for p in players}


class _Parallel(_Padded, BaseParallelWrapper):  # type: ignore[misc]
    def reset(self, seed: int | None = None, **options: Any) -> Any:
        return self._result(*self.env.reset(seed=seed, **options))

    def step(self, actions: dict[Any, Any]) -> Any:
        own = {player: self._teams.own_action(player, a) for player, a in actions.items()}
        return self._result(*self.env.step(own))

    def _result(self, observations: dict[Any, Any], *rest: Any) -> Any:
        padded = {player: self._padded(frame) for player, frame in observations.items()}
        return padded, *rest[:-1], self._with_masks(rest[-1], self.possible_agents)


class _TurnBased(_Padded, BaseWrapper):  # type: ignore[misc]
    @property
    def infos(self) -> dict[Any, Any]:
        return self._with_masks(self.env.infos, self.env.infos)

    def observe(self, agent: Any) -> Any:
        return self._padded(self.env.observe(agent))

    def step(self, action: Any) -> None:
        self.env.step(self._teams.own_action(self.agent_selection, action))
