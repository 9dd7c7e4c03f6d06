"""Runs an agent again over a batch, this time with gradients."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from .._utils.validation import whole_number
from ..data import schema
from ..data.dict_tensor import DictTensor, take_rows, unchecked
from ..data.temporal import TemporalDictTensor
from .agent import Agent, reset_rows
from .random_streams import is_compiling
from .sequences import pieces_of

Tensors = dict[str, Tensor]
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


class Tracker(Protocol):
    """Distinguishes the caller's changes to an agent from those that its `forward` makes."""

    def tracks(self, agent: Agent) -> bool:
        """Whether calling `agent` may change the agent that this tracker watches."""

    def forward_runs(self) -> contextlib.AbstractContextManager[None]:
        """A context in which every change to the agent is attributed to its `forward`."""


# Each open batcher registers a tracker here, keyed by `id`.
trackers: weakref.WeakValueDictionary[int, Tracker] = weakref.WeakValueDictionary()


def replay(
    agent: Agent, trajectories: TemporalDictTensor, bootstrap: bool = False, *, burn_in: int = 0
) -> TemporalDictTensor:
    """The agent's outputs at every step of a batch, `[B, T, ...]`, with gradients.

    Each row starts from its stored hidden state, which is reset wherever an episode starts. The
    agent never sees the batch's padding, where the result is zero. Random samples are not
    reproduced, so `action` is left out: have the agent output its distribution's parameters. A
    recurrent agent is replayed with its `forward_sequence`, if it has one.

    Args:
        agent: is run in its current mode, train or eval.
        trajectories: a batch, or some of its rows.
        bootstrap: also return, for each output `k`, a key `_k` without gradient: the output at the
            step's true next observation. At an episode's end that is the final observation, with
            the hidden state that the episode had reached.
        burn_in: the number of steps at the start of each row that only warm up the hidden state,
            which is stale if older weights computed it. Their outputs are returned, but no gradient
            reaches them or flows through them.
    """
    _check_batch(trajectories, bootstrap)
    burn_in = min(whole_number("burn_in", burn_in, 0), trajectories.n_timesteps())
    with contextlib.ExitStack() as stack:
        for reference in (
            [] if torch.compiler.is_compiling() or is_compiling() else trackers.valuerefs()
        ):
            if (tracker := reference()) and tracker.tracks(agent):
                stack.enter_context(tracker.forward_runs())
        return _replay(agent, trajectories, bootstrap, burn_in)


def _replay(
    agent: Agent, trajectories: TemporalDictTensor, bootstrap: bool, burn_in: int
) -> TemporalDictTensor:
    agent_info = trajectories.info.strip_prefix("agent_info/")
    state = initial = dict(agent.initial_state(agent_info.clone(), trajectories.n_elems()))
    if initial:
        again = agent.initial_state(agent_info.clone(), trajectories.n_elems())
        random = [key for key, value in initial.items() if not value.equal(again[key])]
        del again
        state = _first_state(trajectories, initial, random)
        if random:
            _require_one_episode_per_row(trajectories)
            initial = state
        initial = {key: value.to(state[key].device) for key, value in initial.items()}

    if is_compiling():
        arguments = agent, trajectories, state, initial, agent_info, bootstrap
        return TemporalDictTensor(_with_fixed_shapes(*arguments, burn_in), trajectories.lengths)

    def run(batch: TemporalDictTensor, state: Tensors) -> Tensors:
        arguments = agent, batch, state, initial, agent_info, bootstrap
        outputs = _by_sequence(*arguments) if initial and _has_forward_sequence(agent) else None
        return _by_step(*arguments)[0] if outputs is None else outputs

    if not burn_in:
        return TemporalDictTensor(run(trajectories, state), trajectories.lengths)
    head, tail = trajectories.time_slice(0, burn_in), trajectories.time_slice(burn_in)
    with torch.no_grad():
        burn_in_outputs, states = _by_step(agent, head, state, initial, agent_info, bootstrap)
    if tail.lengths.any():
        continuing = (head.lengths == burn_in,)  # the rows that last through the whole burn-in
        state = {
            k: v.detach().index_put(continuing, states[-1][k].detach()) for k, v in state.items()
        }
        tail_outputs = run(tail, state)
    else:
        tail_outputs = {
            k: v.new_zeros(*tail.mask().shape, *v.shape[2:]) for k, v in burn_in_outputs.items()
        }
    outputs = {
        key: torch.cat([burn_in_outputs[key].detach(), value], 1)
        for key, value in tail_outputs.items()
    }
    return TemporalDictTensor(outputs, trajectories.lengths)


def _by_step(
    agent: Agent,
    batch: TemporalDictTensor,
    state: Tensors,
    initial: Tensors,
    agent_info: DictTensor,
    bootstrap: bool,
) -> tuple[Tensors, list[Tensors]]:
    """Call `forward` step by step. Returns the outputs `[B, T, ...]`, and `_unroll`'s states."""
    mask = batch.mask()
    t, row = mask.T.nonzero(as_tuple=True)  # the valid steps, ordered by time
    observation, states = _observation(batch, row, t), list[Tensors]()
    if initial:
        outputs, states = _unroll(agent, state, initial, observation, agent_info, mask, bootstrap)
    else:
        outputs, _ = _step(agent, {}, observation, agent_info[row])
    if bootstrap:
        with torch.no_grad():
            after, _ = _step(agent, _join(states), _successor(batch, row, t), agent_info[row])
        outputs |= {f"_{key}": value.detach() for key, value in after.items()}
    return _padded(outputs, mask, row, t), states


def _by_sequence(
    agent: Agent,
    batch: TemporalDictTensor,
    state: Tensors,
    initial: Tensors,
    agent_info: DictTensor,
    bootstrap: bool,
) -> Tensors | None:
    """The outputs `[B, T, ...]` of `forward_sequence`, or `None` if it cannot be used here."""
    mask = batch.mask()
    row, t = mask.nonzero(as_tuple=True)  # the valid steps, row after row
    observation = _observation(batch, row, t)
    starts = observation["episode_start"].bool()
    firsts = starts | (t == 0)
    if bootstrap:
        # Within a piece, a step's successor is the next step. Only the last needs one more step.
        successor, inner = _successor(batch, row, t), ~firsts[1:]
        if not all(v[:-1][inner].equal(observation[k][1:][inner]) for k, v in successor.items()):
            return None  # the batch has been edited, for example with a different "_reward"

    groups, order = [], []
    for steps, lengths in pieces_of(firsts):
        n, first = torch.arange(len(steps), device=steps.device), steps[:, 0]
        piece_state, piece_initial = (
            {k: v[row[first]] for k, v in part.items()} for part in (state, initial)
        )
        is_valid = torch.arange(steps.shape[1], device=steps.device) < lengths[:, None]
        input_steps = torch.cat([steps, steps[:, -1:]], 1) if bootstrap else steps
        inputs = {key: values[input_steps] for key, values in observation.items()}
        for key, values in successor.items() if bootstrap else ():
            inputs[key][n, lengths] = values[steps[:, -1]]
        piece_state = reset_rows(piece_state, piece_initial, starts[first])
        output = agent.forward_sequence(
            unchecked(piece_state), unchecked(inputs), agent_info[row[first]]
        )
        output = _checked_sequence(output, input_steps.shape)
        group = {key: value[:, : steps.shape[1]][is_valid] for key, value in output.items()}
        if bootstrap:
            group |= {f"_{key}": value.detach()[:, 1:][is_valid] for key, value in output.items()}
        groups.append(group)
        order.append(steps[is_valid])
    index = torch.cat(order)
    return _padded(_join(groups), mask, row[index], t[index])


def _with_fixed_shapes(
    agent: Agent,
    batch: TemporalDictTensor,
    state: Tensors,
    initial: Tensors,
    agent_info: DictTensor,
    bootstrap: bool,
    burn_in: int,
) -> Tensors:
    """The outputs `[B, T, ...]`, computed in shapes that do not depend on the rows' lengths.

    A compiled update needs that. In the padding the agent repeats its row's last valid step, and an
    empty row repeats the longest one. Those outputs are then replaced by zeros.
    """
    mask, lengths = batch.mask(), batch.lengths
    n, n_timesteps = mask.shape
    layers = (layer for layer in agent.modules() if isinstance(layer, _BATCH_NORMS))
    if any(layer.training for layer in layers) and not mask.all():
        raise ValueError(
            "A compiled replay also computes the padding, which would enter the statistics of this "
            "agent's batch norm. Put that layer in eval mode, or leave compile_update out."
        )
    row = torch.where(lengths > 0, torch.arange(n), lengths.argmax())
    t = torch.arange(n_timesteps).minimum(lengths[row, None] - 1)
    index = (row[:, None] * n_timesteps + t).T.flatten()  # ordered by time
    steps = unchecked({k: take_rows(v.flatten(0, 1), index) for k, v in batch.items()})
    agent_info, each_step = agent_info[row], torch.arange(n).repeat(n_timesteps)
    observation, states = _observation(steps), []
    if initial:
        state, initial = ({k: v[row] for k, v in part.items()} for part in (state, initial))
        columns, results = {key: values.split(n) for key, values in observation.items()}, []
        for i in range(n_timesteps):
            step = {key: values[i].clone() for key, values in columns.items()}
            with torch.set_grad_enabled(torch.is_grad_enabled() and i >= burn_in):
                before = reset_rows(state, initial, step["episode_start"].bool())
                output, after = _step(agent, before, step, agent_info.clone())
                state = reset_rows(state, after, lengths[row] > i + 1)
            results.append(output)
            states.append(after)
        outputs = _join(results)
    else:
        outputs, _ = _step(agent, {}, observation, agent_info[each_step])
        if burn_in:
            outputs = {
                k: torch.cat([v[: n * burn_in].detach(), v[n * burn_in :]])
                for k, v in outputs.items()
            }
    if bootstrap:
        with torch.no_grad():
            after, _ = _step(agent, _join(states), _successor(steps), agent_info[each_step])
        outputs |= {f"_{key}": value.detach() for key, value in after.items()}
    return {
        key: value.unflatten(0, (n_timesteps, n))
        .transpose(0, 1)
        .masked_fill(~mask.view(n, n_timesteps, *[1] * (value.ndim - 1)), 0)
        .contiguous()
        for key, value in outputs.items()
    }


def _has_forward_sequence(agent: Agent) -> bool:
    """Whether `forward_sequence` is defined, and no subclass has overridden only `forward`."""
    for kind in (agent, *type(agent).__mro__):
        if "forward_sequence" in vars(kind) or "forward" in vars(kind):
            return "forward_sequence" in vars(kind) and kind is not Agent
    return False


def _checked_sequence(output: Mapping[str, Tensor], size: torch.Size) -> Tensors:
    if not isinstance(output, Mapping):
        raise TypeError(
            f"forward_sequence returned a {type(output).__name__}. Return a dict of the outputs, "
            "without a state."
        )
    for key, value in output.items():
        if value.shape[:2] != size:
            raise ValueError(
                f'forward_sequence gave "{key}" the shape {list(value.shape)}, for {size[0]} rows '
                f"of {size[1]} steps. Return [n, L, ...]; batch_first=True may be missing."
            )
    return {key: value for key, value in output.items() if not schema.is_action(key)}


def _observation(batch: DictTensor, *index: Tensor) -> Tensors:
    return {key: batch[key][index] for key in batch if schema.is_observed(key, batch)}


def _successor(batch: DictTensor, *index: Tensor) -> Tensors:
    keys = [key for key in batch if schema.is_observed(key, batch) and key != "episode_start"]
    after = {k: batch[schema.successor(k, batch)][index].to(batch[k].dtype) for k in keys}
    n = len(next(iter(after.values())))
    return after | {"episode_start": next(iter(after.values())).new_zeros(n, dtype=torch.bool)}


def _padded(outputs: Tensors, mask: Tensor, row: Tensor, t: Tensor) -> Tensors:
    return {
        key: value.new_zeros(*mask.shape, *value.shape[1:]).index_put((row, t), value)
        for key, value in outputs.items()
    }


def _unroll(
    agent: Agent,
    state: Tensors,
    initial: Tensors,
    observation: Tensors,
    agent_info: DictTensor,
    mask: Tensor,
    keeps_states: bool,
) -> tuple[Tensors, list[Tensors]]:
    """Step through time.

    Returns:
        The outputs `[valid steps, ...]`, and the state after each step if `keeps_states`, or else
        after the last step only.
    """
    counts = [n for n in mask.sum(0).tolist() if n]
    steps = {key: value.split(counts) for key, value in observation.items()}
    rows = torch.arange(len(mask), device=mask.device)
    outputs, states = [], list[Tensors]()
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
        if not keeps_states:
            states.clear()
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


def _first_state(trajectories: TemporalDictTensor, initial: Tensors, random: list[str]) -> Tensors:
    """Each row's state before its first step. Whole episodes need only its `random` keys stored."""
    stored = dict(trajectories.info.strip_prefix("agent_state/"))
    if "episode_start" not in trajectories:
        raise ValueError(
            'The batch has no "episode_start", which a recurrent agent needs. Keep it.'
        )
    for key, value in initial.items():
        if key not in stored and key not in random and _rows_start_episodes(trajectories):
            stored[key] = value.to(trajectories["episode_start"].device)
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


def _rows_start_episodes(trajectories: TemporalDictTensor) -> bool:
    return bool((trajectories["episode_start"][:, 0].bool() | (trajectories.lengths == 0)).all())


def _require_one_episode_per_row(trajectories: TemporalDictTensor) -> None:
    if (trajectories["episode_start"].bool() & trajectories.mask())[:, 1:].any():
        raise ValueError(
            "initial_state draws random numbers, and an episode starts in the middle of a row, "
            "where that random state was not stored. Use an EpisodeBatcher, or draw the value in "
            "the environment's reset and name it in info_keys."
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
