"""Lesson 06: recurrent policies."""

import torch
from torch import Tensor

from batchers import DictTensor

from .assertions import Answer, CheckFailed, Trial, flags, floats, matches, step


def speedometer(answer: Answer) -> None:
    agent = answer()

    def velocities(angles: Tensor) -> Tensor:
        """What the agent reports over episodes `[n, T]`, from its initial state."""
        state, found = agent.initial_state(DictTensor(), len(angles)), []
        if not state:
            raise CheckFailed(
                "The state is empty. Memory must live there: a batcher cannot store or reset "
                "what is kept on `self`."
            )
        if any(tensor.shape[:1] != (len(angles),) for tensor in state.values()):
            raise CheckFailed("The initial state needs one row for each of the n environments.")
        for angle in angles.T:
            frame = torch.stack([torch.ones_like(angle), angle], 1)
            output, next_state = step(agent, state, frame)
            if set(next_state) != set(state):
                raise CheckFailed(f"The next state must have the first one's keys, {list(state)}.")
            for key, old in state.items():
                if (new := next_state[key]).dtype != old.dtype or new.shape != old.shape:
                    raise CheckFailed(
                        f'The state\'s "{key}" goes from {old.dtype} {list(old.shape)} to '
                        f"{new.dtype} {list(new.shape)}. A batcher needs both to stay the same."
                    )
            state = next_state
            found.append(output["velocity"])
        return torch.stack(found, 1)

    angles = floats([[0.02, 0.06, 0.04], [0, -0.02, -0.1]])
    right = [[1, 2, -1], [0, -1, -4]]
    Trial(velocities, angles=angles).expect(
        right,
        [
            ([[1, 3, 2], [0, -1, -5]], "The state never changes. Return the new one."),
            ([[-1, -2, 1], [0, 1, 4]], "The sign is flipped: subtract the old angle from the new."),
            ([[0, 0, 0], [0, 0, 0]], "The state is overwritten before it is read."),
            ([[0.02, 0.04, -0.02], [0, -0.02, -0.08]], "Divide by the 0.02 seconds of a step."),
        ],
    )
    if not matches(velocities(angles), right):
        raise CheckFailed(
            "State is kept across episodes: a second one starts from the end of the first. Read "
            "the memory from `state`, and keep nothing on `self`."
        )
    Trial(velocities, angles=floats([[0.01, 0.04], [-0.03, 0], [0, 0.05]])).expect(
        [[0.5, 1.5], [-1.5, 1.5], [0, 2.5]]
    )


def unroll(answer: Answer) -> None:
    trial = Trial(
        answer,
        cell=lambda frame, hidden: frame + hidden,
        hidden=floats([[10], [20]]),
        frames=floats([[[1], [2], [3]], [[4], [5], [6]]], requires_grad=True),
        episode_start=flags([[0, 1, 0], [0, 0, 0]]),
    )
    mistakes = [
        ([[11, 13, 16], [24, 29, 35]], "State is kept across episodes. Reset it where one starts."),
        ([[1, 2, 5], [4, 9, 15]], "The rows start from zeros. Start from the stored `hidden`."),
        ([[11, 13, 3], [24, 29, 35]], "The reset comes too late. Do it before calling the cell."),
        ([[11, 2, 5], [24, 5, 11]], "One row's new episode resets every row."),
        ([[11, 12, 15], [24, 29, 35]], "A new episode starts from zeros, not the stored state."),
        ([[11, 2, 13], [24, 25, 26]], "The state is not carried from one step to the next."),
        (
            [[0, 2, 5], [24, 29, 35]],
            "The reset is in place, and wipes the state of the step before. Make a new tensor.",
        ),
    ]
    trial.expect(
        floats([[11, 2, 5], [24, 29, 35]])[..., None],
        [(floats(wrong)[..., None], message) for wrong, message in mistakes],
        note="This check's cell adds the frame to the state.",
    )
    # A frame counts once for each step of its episode that comes at or after it.
    if not matches(trial.gradient("frames")[..., 0], [[1, 2, 1], [3, 2, 1]]):
        raise CheckFailed(
            "The state is detached between steps, so the network could not learn what to remember."
        )
    Trial(
        answer,
        cell=lambda frame, hidden: 2 * frame + hidden,
        hidden=floats([[-4, 0.5]]),
        frames=floats([[[1], [-2], [0.5]]]),
        episode_start=flags([[0, 0, 1]]),
    ).expect(
        [[[-2, 2.5], [-6, -1.5], [1, 1]]],
        [
            (
                [[[-7, 2], [-16, 2], [0.5, 0.5]]],
                "The cell's arguments are swapped: the frame is first.",
            )
        ],
        note="This check's cell adds twice the frame to each number of the state.",
    )


CHECKS = {
    "06.speedometer": speedometer,
    "06.unroll": unroll,
}
