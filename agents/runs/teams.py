"""The teams of a game: who plays in which, and the spaces that each team's networks are built for.

A batcher needs all players to have the same spaces, so the game is padded to spaces that fit every
player. Each team's networks read only as much of that as the team's own players need.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

Spaces = tuple[Space[Any], Space[Any]]


class Teams:
    """Checks the `teams` setting against a PettingZoo `game`.

    Attributes:
        names: `team_0`, `team_1` and so on, as logs and exported files call the teams.
        of_player: for each player, in the order of `possible_agents`, the index of its team.
        spaces: for each team, the observation space and the action space of its networks.
        common: the spaces of the padded game.
        need_mask: whether players of one team have different numbers of `Discrete` actions.
    """

    def __init__(self, teams: Sequence[Sequence[str]], game: Any, game_name: str) -> None:
        if not hasattr(game, "possible_agents"):
            raise ValueError(
                f"teams is set, but {game_name} is not a PettingZoo game. Leave teams out."
            )
        self._own = {
            str(player): (game.observation_space(player), game.action_space(player))
            for player in game.possible_agents
        }
        _require_each_player_once(teams, list(self._own), game_name)
        self.names = [f"team_{i}" for i in range(len(teams))]
        self.of_player = [next(i for i, t in enumerate(teams) if p in t) for p in self._own]
        self.common = self._fitting(list(self._own))
        self.spaces = [self._fitting(team) for team in teams]
        self.need_mask = isinstance(self.common[1], spaces.Discrete) and any(
            own[1] != self.spaces[team][1]
            for own, team in zip(self._own.values(), self.of_player, strict=True)
        )

    def padded_observation(self, observation: Any, space: Space[Any]) -> Any:
        """A player's `observation`, with zeros after it up to the size of `space`."""
        if observation is None or not _is_flat_box(space) or np.shape(observation) == space.shape:
            return observation
        padded = np.zeros(space.shape or (), space.dtype)
        padded[: np.size(observation)] = np.ravel(observation)
        return padded

    def with_mask(self, player: Any, info: Any, space: Any) -> Any:
        """A player's `info`, with an `action_mask` for the action `space` if it needs one."""
        own: Any = self._own[str(player)][1]
        if not (isinstance(own, spaces.Discrete) and (self.need_mask or "action_mask" in info)):
            return info
        mask = np.zeros(space.n, np.int8)
        mask[: own.n] = info.get("action_mask", 1)
        return {**info, "action_mask": mask}

    def own_action(self, player: Any, action: Any) -> Any:
        """The part of a padded `action` that is in the player's own action space."""
        own: Any = self._own[str(player)][1]
        if action is None or not _is_flat_box(own):
            return action
        return action[: len(own.low)].clip(own.low, own.high).astype(own.dtype)

    def _fitting(self, players: Sequence[str]) -> Spaces:
        """The smallest spaces that hold the observations and the actions of these `players`."""
        observations, actions = ({p: self._own[p][i] for p in players} for i in (0, 1))
        return _union("observation", observations), _union("action", actions)


def _require_each_player_once(
    teams: Sequence[Sequence[str]], players: list[str], game: str
) -> None:
    listed = [player for team in teams for player in team]
    for player in dict.fromkeys([*listed, *players]):
        if player not in players:
            problem = f"is not a player of {game}"
        elif listed.count(player) != 1:
            problem = "is listed more than once" if player in listed else "is in no team"
        else:
            continue
        raise ValueError(
            f'In teams, "{player}" {problem}. Put each of {players} into exactly one team.'
        )


def _union(kind: str, by_player: dict[str, Any]) -> Space[Any]:
    (name, first), parts = next(iter(by_player.items())), list(by_player.values())
    for other_name, other in by_player.items():
        are_boxes = _is_flat_box(first) and _is_flat_box(other)
        if kind == "action" and are_boxes:
            can_pad = first.dtype.kind == other.dtype.kind == "f"
        elif kind == "action" and {type(first), type(other)} == {spaces.Discrete}:
            can_pad = first.start == other.start
        else:
            can_pad = are_boxes
        if other != first and not can_pad:
            raise ValueError(
                f'The {kind} space of "{name}" is {first}, and that of "{other_name}" is {other}. '
                "teams can pad only flat Boxes, of floats if they are actions, and Discrete "
                "actions with the same start. Give the players such spaces in a wrapper."
            )
    if all(part == first for part in parts):
        return first
    if isinstance(first, spaces.Discrete):
        return spaces.Discrete(max(part.n for part in parts), start=first.start)
    # An observation's padding is zero. An action's is dropped, so it does not affect the bounds.
    size = max(len(part.low) for part in parts)
    bounds = np.full((2, len(parts), size), 0.0 if kind == "observation" else np.nan)
    for i, part in enumerate(parts):
        bounds[:, i, : len(part.low)] = part.low, part.high
    dtype: Any = np.result_type(*(part.dtype for part in parts))
    low, high = np.nanmin(bounds[0], 0).astype(dtype), np.nanmax(bounds[1], 0).astype(dtype)
    return spaces.Box(low, high, dtype=dtype)


def _is_flat_box(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1
