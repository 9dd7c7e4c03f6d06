"""Diagnoses the mistakes that show in the gradients of a recorded run.

Each test fails an answer only on evidence of its mistake. If an answer's last layers cannot be
identified, or its loss has terms that are not expected here, only the probes judge it.
"""

import numpy as np
import torch

from ..assertions import Answer, CheckFailed
from .answer_outputs import Array
from .gradient_recorder import Indices, Recording, Rows, record
from .training_runs import Assignment

_ROUNDING = 2e-4  # the relative error up to which a formula explains a gradient
_MIN_ROWS = 6  # fewer could fit a formula by chance
_LONG, _SHORT = 50, 3  # mean lengths of an episode


def critic_target(assignment: Assignment, answer: Answer) -> None:
    """Fail if a gradient reaches the value of a frame that was so far used only to bootstrap."""
    run = record(assignment, answer, _LONG)
    if (
        run.values
        and (run.step_of[run.values.with_gradient.frame] >= run.values.with_gradient.played).any()
    ):
        raise CheckFailed(
            "The critic's target is not detached: a gradient reaches the value that it bootstraps "
            "from. Detach the whole target, or compute it under `torch.no_grad()`."
        )


def segment_end(assignment: Assignment, answer: Answer) -> None:
    """Fail if a segment's last step does not bootstrap.

    With no rewards, that step's error should be V(s) - gamma V(s'), not a multiple of V(s).
    """
    run = record(assignment, answer, _LONG)
    if run.values is None:
        return
    rows = _acted_on(run, run.values.with_gradient)
    step = run.step_of[rows.frame]
    _, segment = np.unique([run.steps["env"][step], rows.played], axis=1, return_inverse=True)
    last_step = np.zeros(len(step), np.int64)
    np.maximum.at(last_step, segment, step)
    ends = _select(rows, (step == last_step[segment]) & ~run.steps["done"][step])
    if _fit(ends, [run.outputs.values[ends.frame, None]]) is not None:
        raise CheckFailed(
            "The last step of a segment does not bootstrap from the frame that follows it. A "
            "segment ends where you stop to update, but its episode goes on: add gamma times the "
            "critic's value of the observation that this last `step` returned."
        )


def actor_loss(assignment: Assignment, answer: Answer) -> None:
    """Check the policy gradient, and that the advantage is detached.

    Every step terminates here, so the advantage is r - V(s) for any n-step return or lambda.
    """
    run = record(assignment, answer, None)
    if run.preferences:
        _policy_gradient(run, _acted_on(run, run.preferences.with_gradient))
    if run.values:
        _advantage_is_detached(run, _acted_on(run, run.values.with_gradient))


def _policy_gradient(run: Recording, rows: Rows) -> None:
    if np.abs(rows.gradient.sum(1)).sum() > 0.3 * np.abs(rows.gradient).sum():
        raise CheckFailed(
            "The actor's loss does not use the log-probability of the action: it changes when the "
            "same number is added to all of a frame's logits. Take `log_softmax` over the actions, "
            "the last axis, and then pick the action's entry. A logit is no log-probability."
        )
    steps = run.steps[run.step_of[rows.frame]]
    reward, value = steps["reward"][:, None], run.outputs.values[rows.frame, None]
    logits = torch.tensor(run.outputs.preferences[rows.frame], requires_grad=True)
    action = torch.tensor(steps["action"].tolist(), dtype=torch.int64)[:, None]

    def loss_gradient(objective: torch.Tensor) -> Array:
        """The gradient of the loss `-objective.sum()` with respect to the logits."""
        return -torch.autograd.grad(objective.sum(), logits, retain_graph=True)[0].numpy()

    def fit(scores: torch.Tensor, *policies: torch.Tensor) -> Array | None:
        """Fit the gradient's coefficients for the reward, the value, a constant and the entropy."""
        score = loss_gradient(scores.gather(1, action))
        entropies = [loss_gradient(-log_probs.exp() * log_probs) for log_probs in policies]
        return _fit(rows, [reward * score, value * score, score, *entropies])

    log_probs, twice = logits.log_softmax(1), logits.softmax(1).log_softmax(1)
    coefficients = fit(log_probs, log_probs)
    if coefficients is None:
        if fit(log_probs.exp(), log_probs) is not None:
            raise CheckFailed(
                "The actor's loss uses the probability of the action where its logarithm belongs. "
                "Multiply the advantage by the log-probability."
            )
        if fit(twice, log_probs, twice) is not None:
            raise CheckFailed(
                "The softmax is taken twice: probabilities are given where logits belong. Pass "
                "the actor's outputs to `Categorical(logits=...)` or `log_softmax` as they are."
            )
        return
    reward_weight, value_weight, _, entropy_weight = coefficients
    if reward_weight < -_ROUNDING:
        raise CheckFailed(
            "The actor learns to avoid rewards: the sign of its loss is flipped. The loss is minus "
            "the advantage times the log-probability, and the advantage is target minus value."
        )
    if reward_weight > _ROUNDING and value_weight > -1e-3 * reward_weight:
        raise CheckFailed(
            "The actor's loss has no baseline: the critic's value is not subtracted. Weigh the "
            "log-probability by the advantage, which is the target minus V(s), not by the return."
        )
    if entropy_weight < -1e-5:
        raise CheckFailed(
            "The sign of the entropy bonus is flipped, so it discourages exploration. Subtract the "
            "entropy from the loss. The library's `entropy_loss` is already negated: add that."
        )


def _advantage_is_detached(run: Recording, rows: Rows) -> None:
    steps = run.steps[run.step_of[rows.frame]]
    error = run.outputs.values[rows.frame] - steps["reward"]
    log_probs = torch.tensor(run.outputs.preferences[rows.frame]).log_softmax(1).numpy()
    log_prob = log_probs[np.arange(len(steps)), steps["action"]]
    coefficients = _fit(rows, [error[:, None], log_prob[:, None]])
    if coefficients is not None and abs(coefficients[1]) > 0.01:
        raise CheckFailed(
            "The advantage is not detached, so the actor's loss also trains the critic. Detach it "
            "before you multiply it by the log-probability."
        )


def target_network(assignment: Assignment, answer: Answer) -> None:
    """Fail if the targets come from the network that is being trained.

    An episode's last frame is evaluated only to compute a target, so the network that evaluates it
    is the target network.
    """
    run = record(assignment, answer, _SHORT)
    if run.preferences is None:
        return
    online, copies = run.preferences.evaluated, run.preferences.in_copies
    last_frames = run.next_frame[run.steps["done"]]
    online_updates = online.update[np.isin(online.frame, last_frames)]
    copy_updates = copies.update[np.isin(copies.frame, last_frames) | (copies.frame < 0)]
    updates = np.unique(run.preferences.with_gradient.update)
    if np.isin(updates, np.setdiff1d(online_updates, copy_updates)).mean() > 0.75:
        raise CheckFailed(
            "There is no target network: the targets come from the network that is being trained. "
            "`target = q` only gives that one a second name. Make a `copy.deepcopy(q)`, take the "
            "next frame's value from the copy, and update it now and then."
        )


def experience_replay(assignment: Assignment, answer: Answer) -> None:
    """Fail unless some transition is trained on again after more steps have been played."""
    run = record(assignment, answer, _SHORT)
    if run.preferences is None:
        return
    rows = run.preferences.with_gradient
    frames, played = np.unique([rows.frame, rows.played], axis=1)
    if len(np.unique(played)) >= _MIN_ROWS and len(np.unique(frames)) == len(frames):
        raise CheckFailed(
            "There is no experience replay: no step is used again once newer ones are played. "
            "Keep the steps in one buffer for the whole run, and draw each batch from all of it."
        )


def _acted_on(run: Recording, rows: Rows) -> Rows:
    """The rows whose frame the agent had already acted on when the gradient was computed."""
    return _select(rows, run.step_of[rows.frame] < rows.played)


def _select(rows: Rows, which: np.typing.NDArray[np.bool_ | np.int64]) -> Rows:
    return Rows(rows.frame[which], rows.update[which], rows.played[which], rows.gradient[which])


def _fit(rows: Rows, terms: list[Array]) -> Array | None:
    """Fit the gradient as a weighted sum of `terms`, by least squares.

    Returns the coefficients of the normalised terms, or None if the fit is not exact. They may
    differ between updates, as they do when advantages are normalised: then their median is
    returned.
    """
    columns = np.stack(terms, -1)  # [N, K, n_terms]

    def solve(which: Indices) -> Array | None:
        x, y = columns[which].reshape(-1, len(terms)), rows.gradient[which].reshape(-1)
        x = x / np.maximum(np.linalg.norm(x, axis=0), 1e-300)
        y = y / np.linalg.norm(y)
        weights: Array = np.linalg.lstsq(x, y, rcond=1e-9)[0]
        return weights if np.linalg.norm(x @ weights - y) < _ROUNDING else None

    if len(columns) < _MIN_ROWS:
        return None
    if (pooled := solve(np.arange(len(columns)))) is not None:
        return pooled
    updates, sizes = np.unique(rows.update, return_counts=True)
    each = [solve(np.flatnonzero(rows.update == u)) for u in updates[sizes >= _MIN_ROWS][:20]]
    fitted = [weights for weights in each if weights is not None]
    return np.median(fitted, 0) if each and len(fitted) == len(each) else None
