"""The first part of assignment H4. Plain SGD on a table of logits has a result that is known."""

from typing import Any

import torch
from torch import Tensor, nn

from ..assertions import Answer, CheckFailed, floats

_TOLERANCE = 0.015  # the last step before the clip takes effect may overshoot by this much


def improve_actor(answer: Answer) -> None:
    # The policy starts at 0.5, and action 1 is better. The clip stops it at 0.5 (1 + epsilon).
    good_and_bad = [0, 0], [1, 0], [1, -1]  # the states, actions and advantages
    (probability,), _ = _run(answer, *good_and_bad, n_epochs=100, batch_size=2)
    mistakes = [
        (
            probability == 0.5,
            "The actor has not changed. Call `backward()` and `optimizer.step()`.",
        ),
        (probability < 0.5, "The actor prefers the worse action. The sign of the loss is flipped."),
        (
            probability < 0.52,
            "The actor has hardly moved. Repeat the update for `n_epochs` epochs.",
        ),
        (
            probability > 0.65,
            "Nothing stops the policy at the clip. Compute the old log-probabilities once, before "
            "the first epoch. Clip the ratio, and call `zero_grad()` before every `backward()`.",
        ),
    ]
    _expect(probability, 0.6, mistakes, "The policy stops at the wrong place. Look at the ratio.")
    (probability,), _ = _run(answer, *good_and_bad, n_epochs=100, batch_size=2, clip_range=0.1)
    _expect(probability, 0.55, [], "With a clip range of 0.1, the policy must stop sooner.")

    # The first step overshoots to 0.731, and only the step with a negative advantage pulls back.
    conflict = [0, 0], [1, 1], [3, -1]
    (probability,), _ = _run(answer, *conflict, n_epochs=2, batch_size=2, lr=1.0)
    mistakes = [
        (
            abs(probability - 0.731) < _TOLERANCE,
            "A ratio that has moved too far against its advantage gets no gradient. Take the "
            "minimum of the clipped and the unclipped term.",
        ),
        (probability > 0.8, "The loss is a sum. Take the mean over the minibatch."),
    ]
    _expect(
        probability, 0.647, mistakes, "Use the advantages as they are, and only the clipped loss."
    )

    actions, signs = [0, 1, 1, 0, 1, 0, 0], [1, 1, -1, -1, 1, -1, 1]
    result, n_steps = _run(
        answer, list(range(7)), actions, signs, n_epochs=100, batch_size=3, lr=0.1
    )
    if n_steps != 300:
        raise CheckFailed(
            f"With 7 steps, a `batch_size` of 3 and 100 epochs, you take {n_steps} gradient steps. "
            "Each epoch has three minibatches, of 3, 3 and 1 steps, which makes 300."
        )
    favoured = [
        p if (a == 1) == (s > 0) else 1 - p for p, a, s in zip(result, actions, signs, strict=True)
    ]
    if not all(0.59 < probability < 0.63 for probability in favoured):
        raise CheckFailed(
            "With minibatches, some actions do not end at the clip. Index the frames, actions, "
            "advantages and old log-probabilities with the same shuffled rows."
        )


def _run(
    answer: Answer,
    states: list[int],
    actions: list[int],
    advantages: list[int],
    n_epochs: int,
    batch_size: int,
    clip_range: float = 0.2,
    lr: float = 0.02,
) -> tuple[list[float], int]:
    """Each state's probability of action 1 after the update, and the number of gradient steps."""
    one_hot: Tensor = torch.eye(max(states) + 1)
    actor = nn.Linear(len(one_hot), 2, bias=False)
    nn.init.zeros_(actor.weight)
    optimizer, calls = torch.optim.SGD(actor.parameters(), lr), list[Any]()
    optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments))
    rollout = one_hot[states], torch.tensor(actions), floats(advantages)
    answer(actor, optimizer, *rollout, n_epochs, batch_size, clip_range)
    return actor(one_hot).softmax(1)[:, 1].tolist(), len(calls)


def _expect(found: float, right: float, mistakes: list[tuple[bool, str]], otherwise: str) -> None:
    if not abs(found - right) <= _TOLERANCE:
        advice = next((message for applies, message in mistakes if applies), otherwise)
        raise CheckFailed(
            f"{advice}\n\nIn a task with one state, the probability of the better action went from "
            f"0.5 to {found:.3f}, and should end at {right}."
        )
