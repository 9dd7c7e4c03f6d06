"""Tests a user's agent before training, and rejects one whose actions do not match its outputs.

A trainer computes its loss from the distribution or the Q-values that the agent outputs. If the
agent's actions do not come from those, the gradient is wrong, and no later error would show it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from batchers import DictTensor

from .heads import ChoiceHead
from .user_agent import UserActorCritic, UserAgent, UserQAgent
from .user_encoder import UsedParameters

_N_SAMPLES = 32  # sampled actions per example observation
Shapes = Mapping[str, Sequence[tuple[int, ...]]]  # for each output, the shapes that a row may have


def check_actor_critic(model: UserActorCritic, example: DictTensor, needs_value: bool) -> None:
    """Raise `ValueError` unless the agent's actions follow the distribution that it outputs."""
    heads: Any = model.heads
    shapes = {key: each for head in heads for key, each in head.expected().items()}
    shapes |= {head.key: [] for head in heads} | ({"value": [(), (1,)]} if needs_value else {})
    observation = _repeated(example)
    greedy = _checked_outputs(model, observation, shapes, stochastic=False)
    sampled = _checked_outputs(model, observation, shapes, stochastic=True)
    for head in heads:
        if isinstance(head, ChoiceHead):
            _check_choices(model, head, greedy, sampled)
        else:
            _check_gaussian(model, head, greedy, sampled)


def check_q_agent(model: UserQAgent, example: DictTensor) -> None:
    """Raise `ValueError` unless the agent is epsilon-greedy with respect to its own `q`."""
    observation, shapes = _repeated(example), {"q": [(model.n_actions,)], "action": []}
    greedy = _checked_outputs(model, observation, shapes, stochastic=True, epsilon=0.0)
    random = _checked_outputs(model, observation, shapes, stochastic=True, epsilon=1.0)
    mask = model.action_mask(observation)
    legal = torch.ones_like(greedy["q"], dtype=torch.bool) if mask is None else mask.bool()
    q = greedy["q"].masked_fill(~legal, -torch.inf)
    best, explored = (_values_of(q, output["action"] - model.start) for output in (greedy, random))
    fix = 'Use batchers.exploration.epsilon_greedy(q, agent_info["epsilon"], action_mask).'
    if explored.isneginf().any() or best.isneginf().any():
        raise _agent_error(model, f"takes an action that is not legal. {fix}")
    if not best.isclose(q.amax(1)).all():
        raise _agent_error(
            model, f'does not take the action with the largest "q" at epsilon 0. {fix}'
        )
    if (legal.sum(1) > 1).any() and random["action"].equal(greedy["action"]):
        raise _agent_error(model, f"does not explore at epsilon 1. {fix}")


def _check_choices(model: UserAgent, head: ChoiceHead, greedy: Any, sampled: Any) -> None:
    fix = (
        "Sample from Categorical(logits=..., action_mask=...), or take its mode where "
        'agent_info["stochastic"] is false.'
    )
    logits, n = greedy[head.logits_key], len(greedy[head.key])
    best, drawn = (
        _values_of(
            output[head.logits_key], output[head.key].reshape(n, *head.shape[:-1]) - head.start
        )
        for output in (greedy, sampled)
    )
    if (drawn.minimum(best) < -1e30).any():
        raise _agent_error(model, f'takes an "{head.key}" that is not legal. {fix}')
    if not best.isclose(logits.amax(-1)).all():
        raise _agent_error(model, f'does not take the most likely "{head.key}" when greedy. {fix}')
    is_uncertain = (logits.softmax(-1).amax(-1) < 0.6).any()
    if is_uncertain and sampled[head.key].equal(greedy[head.key]):
        raise _agent_error(model, f'does not sample its "{head.key}". {fix}')


def _check_gaussian(model: UserAgent, head: Any, greedy: Any, sampled: Any) -> None:
    fix = (
        "Sample from Gaussian(mean=mean, std=log_std.exp()), or take the mean where "
        'agent_info["stochastic"] is false. Do not squash, scale or clip: the batcher clips.'
    )
    mean, std = sampled[head.mean_key], sampled[head.std_key].exp()
    best, drawn = (output[head.key].reshape(mean.shape) for output in (greedy, sampled))
    if not best.isclose(greedy[head.mean_key], atol=1e-6).all():
        raise _agent_error(model, f'does not take the "{head.mean_key}" when greedy. {fix}')
    # The noise should be standard normal, so its variance is near 1 and no two samples are equal.
    noise = (drawn - mean) / std
    is_measurable = (std > 1e-3 * mean.abs()).all()  # otherwise rounding would hide the noise
    is_clipped = (drawn == drawn.amax(0)).sum(0).maximum((drawn == drawn.amin(0)).sum(0)).max() > 2
    if is_measurable and (is_clipped or not 0.3 < noise.square().mean() < 2.5):
        raise _agent_error(
            model, f'does not sample its "{head.key}" from the Gaussian that it outputs. {fix}'
        )


def _checked_outputs(
    model: UserAgent, observation: DictTensor, shapes: Shapes, **settings: float
) -> dict[str, Tensor]:
    """Run one step in eval mode, and check the outputs' `shapes`. An empty list allows any."""
    n = observation.n_elems()
    agent_info = model.completed({k: torch.full([n], v) for k, v in settings.items()}, n)
    try:
        with torch.no_grad(), UsedParameters() as used:
            state = DictTensor(model.eval().agent.initial_state(agent_info, n))
            output, _ = model.agent(state, observation.clone(), agent_info)
            found = {key: tuple(values.shape) for key, values in output.items()}
    except Exception as error:
        inputs = {key: ["n", *values.shape[1:]] for key, values in observation.items()}
        raise _agent_error(
            model,
            f"failed: {error!r}. Its forward(state, observation, agent_info) gets the observation "
            f"{inputs} and the agent_info {list(agent_info)}, and returns (outputs, state).",
        ) from error
    finally:
        model.train()
    model.unregistered = used.outside(model.agent)
    if missing := [key for key in shapes if key not in found]:
        raise _agent_error(model, f"outputs {list(found)}, but this trainer also needs {missing}.")
    for key, allowed in shapes.items():
        if allowed and found[key] not in [(n, *shape) for shape in allowed]:
            raise _agent_error(
                model,
                f'gives "{key}" the shape {list(found[key])} for {n} observations. This '
                f"environment needs {[n, *allowed[0]]}.",
            )
    return model.interpreted(output, observation)


def _repeated(example: DictTensor) -> DictTensor:
    return example[torch.arange(example.n_elems()).repeat(_N_SAMPLES)]


def _values_of(values: Tensor, index: Tensor) -> Tensor:
    """The entries of `values` `[..., A]` at `index` `[...]`; -inf for an index out of range."""
    inside = index.long().clamp(0, values.shape[-1] - 1).reshape(values.shape[:-1])
    chosen = values.gather(-1, inside[..., None])[..., 0]
    return chosen.masked_fill(inside != index.reshape(inside.shape), -torch.inf)


def _agent_error(model: UserAgent, problem: str) -> ValueError:
    return ValueError(f"The agent {type(model.agent).__name__} {problem}")
