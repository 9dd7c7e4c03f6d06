"""`export_policy`: a run's greedy policy as an ONNX file."""

import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from batchers import Agent, DictTensor, SegmentBatcher, to_onnx

from ..networks import QAgent
from ..networks.heads import per_row
from ..runs.checkpoints import write_atomically
from ..runs.folder import Folder
from ..runs.global_rng import exclusive_rng
from ..runs.task import Task
from .loading import Checkpoint, load_run, policy_of
from .predict import within_bounds

_CHECKED_STEPS = 64  # an export is verified on this many steps in each of two environments


def export_policy(
    folder: Folder,
    out: Folder | None = None,
    checkpoint: Checkpoint = "last",
    *,
    trust: bool = False,
    **parts: Any,
) -> Path:
    """Write a run's greedy policy to `out`, by default its `policy.onnx`, for any batch size.

    The inputs are the observation keys that the policy reads, and `state/*`, which starts as zeros.
    The outputs are `action` and `next_state/*`. The file is written only if it chooses the same
    actions as the agent on sample steps from the run's environment. The other arguments are those
    of `load_agent`.

    A run with teams gets one file per team, such as `policy-team_0.onnx`, for that team's own
    spaces. The result is then their folder, and otherwise the file.
    """
    file = Path(folder, "policy.onnx") if out is None else Path(out)
    if file.suffix.lower() != ".onnx":
        raise ValueError(f"out is {file}, but the policy is ONNX. Give a name that ends in .onnx.")
    agent, task = load_run(folder, checkpoint, trust, parts)
    with exclusive_rng():
        policy: Any = policy_of(agent, task)
        steps = _observations(policy, task)
        if task.teams:
            models, team_of_step = {}, policy.of_player[steps["player"]]
            for i, name in enumerate(task.teams.names):
                own = policy.unpadded(steps[team_of_step == i], i)
                greedy = _Greedy(policy.teams[i], task.team_tasks[i].spaces[1])
                models[file.with_stem(f"{file.stem}-{name}")] = to_onnx(greedy, own)
        else:
            models = {file: to_onnx(_Greedy(policy, task.spaces[1]), steps)}
    file.parent.mkdir(parents=True, exist_ok=True)
    for path, model in models.items():
        write_atomically(path, operator.methodcaller("write", model))
    return file.parent if task.teams else file


def _observations(agent: Agent, task: Task) -> DictTensor:
    """What `agent` observes while it plays greedily, with one step per row."""
    with SegmentBatcher(
        agent, task.env(training=False), n_envs=2, n_timesteps=_CHECKED_STEPS, n_workers=0, seed=0,
        # Optional, since they may not appear within so few steps.
        info_keys=[f"{key.removesuffix('?')}?" for key in task.info_keys],
    ) as batcher:  # fmt: skip
        batch = batcher.collect({"stochastic": False})
    return DictTensor({key: batch[key][batch.mask()] for key in task.example})


class _Greedy(Agent):
    """Outputs nothing but `agent`'s greedy action, as the environment would receive it.

    The model's user feeds it only observations and states, and the states start as zeros. A
    recurrent `QAgent`'s last action is therefore carried in the state, counted from 1 so that 0
    means none. An agent whose initial state is not zero gets an extra state, `started`, which is 0
    in the rows that need the initial state.
    """

    def __init__(self, agent: Agent, action_space: Space[Any]) -> None:
        super().__init__()
        self.agent, self.action_space = agent, action_space
        self._carries_action = isinstance(agent, QAgent) and agent.memory is not None
        self._starts_at_zero = not any(part.any() for part in self._agent_initial_state(1).values())

    def initial_state(self, agent_info: DictTensor, n: int) -> Mapping[str, Tensor]:
        state = {key: torch.zeros_like(part) for key, part in self._agent_initial_state(n).items()}
        extra = ["last_choice"] * self._carries_action + ["started"] * (not self._starts_at_zero)
        return state | {key: torch.zeros(n) for key in extra}

    def forward(self, state: DictTensor, observation: DictTensor, agent_info: DictTensor) -> Any:
        n, extra = observation.n_elems(), {}
        offset = getattr(self.agent, "start", 0) - 1 if self._carries_action else 0
        if self._carries_action:
            last = state["last_choice"].long()
            observation |= {"last_action": last + offset, "episode_start": last == 0}
        if not self._starts_at_zero:
            started, extra = state["started"], {"started": torch.ones_like(state["started"])}
            initial = self._agent_initial_state(n).items()
            state = DictTensor({key: per_row(started, state[key], part) for key, part in initial})
        output, next_state = self.agent(state, observation, _greedy(n))
        if self._carries_action:
            extra["last_choice"] = (output["action"] - offset).float()
        return within_bounds(self.action_space, output), {**(next_state or {}), **extra}

    def _agent_initial_state(self, n: int) -> Mapping[str, Tensor]:
        return self.agent.initial_state(_greedy(n), n)


def _greedy(n: int) -> DictTensor:
    return DictTensor({"stochastic": torch.zeros(n, dtype=torch.bool)})
