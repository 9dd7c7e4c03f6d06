"""One agent that holds an agent for each team, and routes each row by its `player`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import Agent, DictTensor, TemporalDictTensor

from .heads import per_row

Rows = TypeVar("Rows", bound=DictTensor)


class TeamAgent(Agent):
    """Outputs the `action` of each row's team, padded to the game's `action_space`.

    The outputs and the state of team i's agent have the prefix `team_i/`. Every team's agent runs
    on every row, which keeps the shapes fixed for compiling.

    Args:
        agents: an agent for each team.
        team_spaces: the observation space and the action space of each of them.
        of_player: the index of each player's team.
        action_space: the action space of the padded game.

    Attributes:
        teams: the `agents`.
    """

    of_player: Tensor

    def __init__(
        self,
        agents: Sequence[Agent],
        team_spaces: Sequence[tuple[Space[Any], Space[Any]]],
        of_player: Sequence[int],
        action_space: Space[Any],
    ) -> None:
        super().__init__()
        self.teams: Any = nn.ModuleList(agents)
        self._sizes = [_sizes(*pair) for pair in team_spaces]
        self._action_size = _flat_size(action_space)
        self.register_buffer("of_player", torch.tensor(of_player), persistent=False)

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        states = (agent.initial_state(agent_info, n) for agent in self.teams)
        return {f"team_{i}/{k}": v for i, state in enumerate(states) for k, v in state.items()}

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        output: dict[str, Tensor] = {}
        next_state: dict[str, Tensor] = {}
        state, observation = DictTensor(state), DictTensor(observation)
        team_of_row = self.of_player[observation["player"]]
        for i, agent in enumerate(self.teams):
            prefix, is_member = f"team_{i}/", team_of_row == i
            seen = self.unpadded(observation, i)
            if "action_mask" in seen:  # another team's mask may forbid all of this team's actions
                seen |= {"action_mask": seen["action_mask"].bool() | ~is_member[:, None]}
            own, own_state = agent(state.strip_prefix(prefix), seen, agent_info)
            output |= {prefix + key: values for key, values in own.items()}
            next_state |= {prefix + key: values for key, values in (own_state or {}).items()}
            for key in (key for key in own if key.partition("/")[0] == "action"):
                action = own[key]
                if self._action_size:
                    action = nn.functional.pad(action, (0, self._action_size - action.shape[1]))
                output[key] = per_row(is_member, action, output.get(key, action))
        return output, next_state

    def rows_of(self, batch: TemporalDictTensor, team: int) -> TemporalDictTensor:
        """The rows of one team, as if its agent had collected them in its own spaces."""
        rows = batch[self.of_player.to(batch.lengths.device)[batch.info["player"]] == team]
        shared = rows.select(key for key in rows if not self._is_of_a_team(key))
        own = self.unpadded(shared, team) | rows.strip_prefix(f"team_{team}/")
        state = rows.info.strip_prefix(f"agent_state/team_{team}/").add_prefix("agent_state/")
        own.info = (
            rows.info.select(k for k in rows.info if not k.startswith("agent_state/")) | state
        )
        return own

    def unpadded(self, steps: Rows, team: int) -> Rows:
        """`steps`, without the padding that only other teams need."""
        sizes = self._sizes[team]
        padded = (key for key in steps if sizes.get(key.removeprefix("_")))
        return steps | {key: steps[key][..., : sizes[key.removeprefix("_")]] for key in padded}

    def _is_of_a_team(self, key: str) -> bool:
        return key.startswith(tuple(f"team_{i}/" for i in range(len(self.teams))))


def _sizes(observation_space: Space[Any], action_space: Space[Any]) -> dict[str, int]:
    """The size that each key which may be padded has in these spaces, or 0 if it is not padded."""
    n_actions = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
    frame, action = _flat_size(observation_space), _flat_size(action_space)
    return {"frame": frame, "last_action": action, "action_mask": n_actions}


def _flat_size(space: Space[Any]) -> int:
    return space.shape[0] if isinstance(space, spaces.Box) and len(space.shape) == 1 else 0
