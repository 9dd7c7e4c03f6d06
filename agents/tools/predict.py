"""`load_policy`: a run's agent, for playing one observation at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from batchers import Agent, DictTensor, flatten_space

from ..runs.folder import Folder
from ..runs.global_rng import exclusive_rng
from ..runs.task import Task
from .loading import Checkpoint, load_run, policy_of

State = dict[str, DictTensor]


class Policy:
    """A trained agent that acts on one observation at a time. `load_policy` returns one.

    Attributes:
        agent: the run's agent, in eval mode.
    """

    def __init__(self, agent: Agent, task: Task) -> None:
        self.agent, self._example = agent.eval(), task.example[:1]
        self._actor = policy_of(agent, task)
        self._spaces = task.critic_keys.policy_space, task.spaces[1]
        hidden = task.critic_keys.info_keys
        self._info_keys = [key for key in task.info_keys if key.removesuffix("?") not in hidden]
        self._is_read: dict[str, bool] = {}

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: State | None = None,
        deterministic: bool = True,
        *,
        info: Mapping[str, Any] | None = None,
        reward: float | None = None,
    ) -> tuple[Any, State]:
        """Return an action for `env.step`, and the `state` for the next call.

        Args:
            observation: a single observation, as the environment returns it with the run's
                wrappers.
            state: what the last call returned, or `None` at an episode's start.
            deterministic: whether to act greedily. Otherwise the action is sampled from the policy.
            info: the environment's info dict. A run with `action_mask` or `info_keys` needs it. In
                a game, add the acting player's index as `player` if the agent reads it, or if the
                run has teams.
            reward: the last step's reward. It is needed if the agent reads it.
        """
        if reward is None and state is not None and self._reads("reward"):
            raise ValueError(
                "This agent reads the last reward. Pass it along: "
                "predict(observation, state, reward=reward)."
            )
        given = dict(_flattened(self._spaces[0], observation, "frame"))
        given |= self._info_entries(info, state is None) | {
            "reward": 0.0 if reward is None else reward
        }
        agent_info = DictTensor({"stochastic": torch.tensor([not deterministic])})
        if state is None:
            hidden = DictTensor(self._actor.initial_state(agent_info, 1))
            state = {"memory": hidden, "seen": self._example}
        inputs = state["seen"] | {key: self._as_row(key, value) for key, value in given.items()}
        output, hidden = self._actor(state["memory"].clone(), inputs.clone(), agent_info)
        actions = within_bounds(self._spaces[1], output)
        for_next_step = {f"last_{key}": action for key, action in actions.items()}
        for_next_step["episode_start"] = torch.tensor([False])
        state = {"memory": DictTensor(hidden or {}), "seen": inputs | for_next_step}
        return _nested(self._spaces[1], actions, "action"), state

    def _info_entries(self, info: Mapping[str, Any] | None, is_first: bool) -> dict[str, Any]:
        """The observation keys that come from `info`, as a batcher would fill them."""
        names = list(dict.fromkeys(key.removesuffix("?") for key in self._info_keys))
        if "action_mask" in names and _entry(info or {}, "action_mask") is None:
            raise ValueError(
                "This agent respects an action mask. Pass the environment's info dict along: "
                "predict(observation, state, info=info). If the mask comes from an action_masks() "
                'method, add it: info=info | {"action_mask": env.unwrapped.action_masks()}.'
            )
        if names and info is None:
            raise ValueError(
                f"This run has the info keys {names}. Pass the environment's info dict along: "
                "predict(observation, state, info=info)."
            )
        entries: dict[str, Any] = {}
        for name in names:
            value, example = _entry(info or {}, name), self._example[name][0]
            if name not in self._info_keys and not _is_numeric(value):
                value = None
            # As in training, a key reads as zero at a step that does not give it.
            if value is None and is_first and name in self._info_keys and example.any():
                raise ValueError(
                    f'info has no "{name}", which the environment gives at reset and this run has '
                    "among its info keys. Pass the info dict as the environment returned it."
                )
            entries[name] = torch.zeros_like(example) if value is None else value
            if f"{name}?" in self._example:
                entries[f"{name}?"] = value is not None
        if "player" in self._example:
            if "player" not in (info or {}) and self._reads("player"):
                raise ValueError(
                    'This agent reads "player". Give the index of the player who moves: '
                    'predict(observation, state, info=info | {"player": index}).'
                )
            entries["player"] = (info or {}).get("player", 0)
        return entries

    def _reads(self, key: str) -> bool:
        """Whether the agent's results depend on this key, which is 0 in the example."""

        def results(value: int) -> list[Tensor]:
            inputs = self._example | {key: torch.full_like(self._example[key], value)}
            inputs |= {"episode_start": torch.tensor([False])}
            greedy = DictTensor({"stochastic": torch.tensor([False])})
            with exclusive_rng():
                hidden = DictTensor(self._actor.initial_state(greedy, 1))
                output, next_hidden = self._actor(hidden.clone(), inputs.clone(), greedy)
            return [*output.values(), *(next_hidden or {}).values()]

        if key not in self._is_read:
            pairs = zip(results(0), results(1), strict=True)
            self._is_read[key] = not all(a.isclose(b, 0, 0, True).all() for a, b in pairs)
        return self._is_read[key]

    def _as_row(self, key: str, value: Any) -> Tensor:
        like, tensor = self._example[key], torch.from_numpy(np.asarray(value).copy())[None]
        if tensor.squeeze().shape != like.squeeze().shape:
            raise ValueError(
                f'"{key}" has shape {list(tensor.shape[1:])}, but the agent was trained on '
                f"{list(like.shape[1:])}. Give one observation, as it is with the run's wrappers "
                "applied."
            )
        is_info = key in self._info_keys or f"{key}?" in self._info_keys
        widens = is_info and tensor.is_floating_point() > like.is_floating_point()
        return tensor.reshape(like.shape).to(torch.float32 if widens else like.dtype)


class _TeamPolicy(Policy):
    """Passes each observation to the policy of the team whose player is to move."""

    def __init__(self, agent: Any, task: Task) -> None:
        assert task.teams is not None
        self.agent, self._teams, self._players = agent.eval(), task.teams, task.players
        self._policies = list(map(Policy, agent.teams, task.team_tasks))

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        deterministic: bool = True,
        *,
        info: Mapping[str, Any] | None = None,
        reward: float | None = None,
    ) -> tuple[Any, State]:
        if info is None or info.get("player") not in range(len(self._players)):
            raise ValueError(
                f"This run has teams. Give the index in {self._players} of the player who moves: "
                'predict(observation, state, info=info | {"player": index}).'
            )
        teams, player = self._teams, self._players[info["player"]]
        team = teams.of_player[info["player"]]
        observation = teams.padded_observation(observation, teams.spaces[team][0])
        info = teams.with_mask(player, info, teams.spaces[team][1])
        action, state = self._policies[team].predict(
            observation, state, deterministic, info=info, reward=reward
        )
        return teams.own_action(player, action), state


def load_policy(
    folder: Folder, checkpoint: Checkpoint = "last", *, trust: bool = False, **parts: Any
) -> Policy:
    """Load a run's agent to use in your own loop. The arguments are those of `load_agent`."""
    agent, task = load_run(folder, checkpoint, trust, parts)
    return (_TeamPolicy if task.teams else Policy)(agent, task)


def within_bounds(space: Space[Any], output: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The actions among `output`, clipped and in their spaces' dtypes."""
    actions = {}
    for key, part in flatten_space(space, "action").items():
        action, dtype = output[key], torch.from_numpy(np.zeros(0, part.dtype)).dtype
        if isinstance(part, spaces.Box):
            wide = dtype if dtype.is_floating_point else torch.int64  # so that nothing wraps around
            low, high = (torch.tensor(bound).to(wide) for bound in (part.low, part.high))
            action = action.to(wide).clamp(low, high)
        actions[key] = action.to(dtype)
    return actions


def _entry(info: Mapping[str, Any], key: str) -> Any:
    """`info.get(key)`, where a slash may reach into a nested dict."""
    outer, _, inner = key.partition("/")
    if key not in info and isinstance(info.get(outer), Mapping):
        return _entry(info[outer], inner)
    return info.get(key)


def _is_numeric(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # a ragged list
        return False


def _flattened(space: Space[Any], value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, part in parts:
            yield from _flattened(part, value[name], f"{key}/{name}")
    else:
        yield key, value


def _nested(space: Space[Any], actions: Mapping[str, Tensor], key: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _nested(part, actions, f"{key}/{name}") for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, actions, f"{key}/{i}") for i, part in enumerate(space.spaces))
    action = actions[key][0]
    return action.item() if isinstance(space, spaces.Discrete) else action.numpy().copy()
