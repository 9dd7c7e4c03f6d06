"""Runs an agent again over a batch, this time with gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .agent import Agent, reset_rows
from .data import schema
from .data.dict_tensor import DictTensor, unchecked
from .data.temporal import TemporalDictTensor

Tensors = dict[str, Tensor]


def replay(
    agent: Agent, trajectories: TemporalDictTensor, bootstrap: bool = False
) -> TemporalDictTensor:
    """The agent's outputs at every step of a batch, `[B, T, ...]`, with gradients.

    Each row starts from its stored state, which is reset wherever an episode starts. The agent
    never sees the padding, where the result is zero. Random draws are not repeated, so `action`
    is left out: have the agent output its distribution's parameters.

    Args:
        agent: stays in the mode, train or eval, that it is in.
        trajectories: a batch, or some of its rows.
        bootstrap: also give each output `k` as `_k`, without gradient: the output at the step's
            true successor. At an episode's end that is the final observation, with the state that
            the episode had reached.
    """
    _check_batch(trajectories, bootstrap)
    mask = trajectories.mask()
    t, row = mask.T.nonzero(as_tuple=True)  # the real steps, ordered by time
    agent_info = trajectories.info.strip_prefix("agent_info/")

    def observe(sources: Mapping[str, str]) -> Tensors:
        return {key: trajectories[source][row, t] for key, source in sources.items()}

    keys = [key for key in trajectories if schema.is_observed(key, trajectories)]
    observation = observe({key: key for key in keys})
    initial = dict(agent.initial_state(agent_info.clone(), trajectories.n_elems()))
    states_after: list[Tensors] = []
    if initial:
        stored = _stored_state(trajectories, initial)
        again = agent.initial_state(agent_info.clone(), trajectories.n_elems())
        if not all(value.equal(again[key]) for key, value in initial.items()):  # it is random
            _require_one_episode_per_row(trajectories)
            initial = stored
        initial = {key: value.to(stored[key].device) for key, value in initial.items()}
        outputs, states_after = _unroll(agent, stored, initial, observation, agent_info, mask)
    else:
        outputs, _ = _step(agent, {}, observation, agent_info[row])

    if bootstrap:
        changing = [key for key in keys if key != "episode_start"]
        successor = observe({key: schema.successor(key, trajectories) for key in changing})
        successor = {key: value.to(observation[key].dtype) for key, value in successor.items()}
        successor["episode_start"] = torch.zeros_like(row, dtype=torch.bool)
        with torch.no_grad():
            after, _ = _step(agent, _join(states_after), successor, agent_info[row])
        outputs |= {f"_{key}": value.detach() for key, value in after.items()}

    padded = {
        key: value.new_zeros(*mask.shape, *value.shape[1:]).index_put((row, t), value)
        for key, value in outputs.items()
    }
    return TemporalDictTensor(padded, trajectories.lengths)


def _unroll(
    agent: Agent,
    state: Tensors,
    initial: Tensors,
    observation: Tensors,
    agent_info: DictTensor,
    mask: Tensor,
) -> tuple[Tensors, list[Tensors]]:
    """Step through time. Returns the outputs `[real steps, ...]` and the state after each step."""
    counts = [n for n in mask.sum(0).tolist() if n]
    steps = {key: value.split(counts) for key, value in observation.items()}
    rows = torch.arange(len(mask), device=mask.device)
    outputs, states = [], []
    for t, n in enumerate(counts):
        if n < len(rows):  # some rows have ended
            kept = mask[rows, t]
            rows, agent_info = rows[kept], agent_info[kept]
            state, initial = ({k: v[kept] for k, v in part.items()} for part in (state, initial))
        # The agent gets copies throughout, so that it may edit its inputs in place.
        step = {key: values[t].clone() for key, values in steps.items()}
        if step["episode_start"].any():
            state = reset_rows(state, initial, step["episode_start"])
        else:
            state = {key: value.clone() for key, value in state.items()}
        output, state = _step(agent, state, step, agent_info.clone())
        outputs.append(output)
        states.append(state)
    return _join(outputs), states


def _step(
    agent: Agent, state: Tensors, observation: Tensors, agent_info: DictTensor
) -> tuple[Tensors, Tensors]:
    output, next_state = agent(unchecked(state), unchecked(observation), agent_info)
    kept = {key: value for key, value in output.items() if not schema.is_action(key)}
    n = len(next(iter(observation.values())))
    for key, value in kept.items():
        if value.shape[:1] != (n,):
            raise ValueError(
                f'The output "{key}" has shape {list(value.shape)} for {n} observations. Return '
                "one row per observation: read n from the observation, and prefer squeeze(-1) "
                "to squeeze()."
            )
    return kept, dict(next_state or {})


def _join(steps: list[Tensors]) -> Tensors:
    return {key: torch.cat([step[key] for step in steps]) for key in (steps[0] if steps else ())}


def _stored_state(trajectories: TemporalDictTensor, initial: Tensors) -> Tensors:
    stored = trajectories.info.strip_prefix("agent_state/")
    if "episode_start" not in trajectories:
        raise ValueError('The batch has no "episode_start", which a stateful agent needs. Keep it.')
    for key, value in initial.items():
        if key not in stored:
            raise ValueError(
                f'The agent has the state "{key}", but the batch has no "agent_state/{key}" in its '
                "info. Replay a batch that this agent collected, from its first step: a time "
                "slice that starts later has no stored state."
            )
        if stored[key].shape != value.shape:
            raise ValueError(
                f'The stored state "{key}" has shape {list(stored[key].shape)}, but this agent '
                f"starts from {list(value.shape)}. Replay a batch that this agent collected."
            )
    return {key: stored[key] for key in initial}


def _require_one_episode_per_row(trajectories: TemporalDictTensor) -> None:
    if (trajectories["episode_start"].bool() & trajectories.mask())[:, 1:].any():
        raise ValueError(
            "initial_state draws random numbers, and an episode starts in the middle of a row, "
            "where its draw was not stored. Use an EpisodeBatcher, or draw the value in the "
            "environment's reset and name it in info_keys."
        )


def _check_batch(trajectories: TemporalDictTensor, bootstrap: bool) -> None:
    if not isinstance(trajectories, TemporalDictTensor):
        raise TypeError(
            f"replay got a {type(trajectories).__name__}. Give it the agent, then the "
            "TemporalDictTensor that a batcher returned. For transitions from a buffer, call the "
            'agent\'s network on "frame" and "_frame" yourself.'
        )
    for needed in ("frame", "_frame") if bootstrap else ("frame",):
        if not any(schema.family(key) == needed for key in trajectories):
            raise ValueError(f'The batch has no "{needed}", only {list(trajectories)}. Keep it.')
    if not trajectories.lengths.any():
        raise ValueError("The batch has no step to replay. Skip it when lengths.sum() is 0.")
