"""Lesson 15: learning from people."""

from math import log

from torch import Tensor

from batchers import DictTensor

from .assertions import Answer, CheckFailed, Trial, floats, matches


def cloning_loss(answer: Answer) -> None:
    # The errors are (1, 2), (0, 0) and (-3, 4), whose squares add up to 5, 0 and 25.
    trial = Trial(
        answer,
        predicted=floats([[0, -1], [2, 2], [1, -1]], requires_grad=True),
        labels=floats([[1, 1], [2, 2], [-2, 3]]),
    )
    trial.expect(
        10,
        [
            (
                5,
                "This is half of L. Sum over an action's D numbers, and average over the N labels.",
            ),
            (15, "The axes are swapped. Sum over the D numbers, and average over the N labels."),
            (30, "This is a sum, which grows with the data. Take the mean over the labels."),
            (-10, "The sign is flipped: a loss is minimised, so it grows with the error."),
            (4 / 3, "The errors are not squared, so they cancel."),
            (10 / 3, "Square each error, then add. Do not use absolute values, or square the sum."),
            ((5**0.5 + 5) / 3, "This is the distance. Take its square."),
            ([5, 0, 25], "This is one loss per label. Take their mean."),
        ],
    )
    trial.expect_gradient("predicted")
    Trial(answer, predicted=floats([[0.25]]), labels=floats([[-0.25]])).expect(0.25)


def aggregate(answer: Answer) -> None:
    def expert(frames: Tensor) -> Tensor:
        return frames[:, :1] - frames[:, 2:]

    old, visited = [[-3, 0, 1.5]], [[2, 1, 5], [-1, 2, -2]]
    later = [[-1, 2, -2], [6, 0, 0]]
    trial = Trial(
        answer,
        frames=floats(old),
        labels=floats([[-4.5]]),
        steps=DictTensor(
            {"frame": floats(visited), "action": floats([[7], [-8]]), "_frame": floats(later)}
        ),
        expert=expert,
    )
    if not isinstance(trial.result, tuple | list) or len(trial.result) != 2:
        raise CheckFailed("Return two things: the frames, and their labels.")
    frames, labels = trial.result

    trial.result = frames
    trial.expect(
        old + visited,
        [
            (
                visited,
                "The old data is gone, so the learner would forget it. Keep it, and add the new.",
            ),
            (old, "Nothing is added. `torch.cat` returns a new tensor: return that one."),
            (visited + old, "The new frames come first. Put them after the old."),
            (old + later, 'These are the frames after the steps. Actions were chosen in "frame".'),
            ([[-4.5], [-3], [1]], "The pair is the wrong way round. Return the frames first."),
        ],
        note="These are the frames.",
    )
    trial.result = labels
    trial.expect(
        [[-4.5], [-3], [1]],
        [
            (
                [[-4.5], [7], [-8]],
                "These are the learner's own actions, so it would copy itself. Ask the expert.",
            ),
            (
                [[-4.5], [1], [6]],
                "The expert labels the next frames. Show it those that you add.",
            ),
            ([[-3], [1]], "The old labels are gone. Keep a label for every frame."),
            ([[-3], [1], [-4.5]], "The new labels come first, so they do not match their frames."),
        ],
        note="These are the labels. This expert answers with column 0 minus column 2.",
    )


def preference_loss(answer: Answer) -> None:
    # Segment a leads by log 9, -log 4 and log 16, so P(a) is 9/10, 1/5 and 16/17.
    two, three = log(2), log(3)
    trial = Trial(
        answer,
        reward_a=floats([[3 * three, -three], [1, -1], [two - 1, two]], requires_grad=True),
        reward_b=floats([[2, -2], [0, 2 * two], [-1, -2 * two]], requires_grad=True),
        a_preferred=floats([1, 0, 0.5]),
    )
    decided, tie = -log(9 / 10 * 4 / 5), -log(4 / 17)
    total = decided + tie
    trial.expect(
        total / 3,
        [
            (-total / 3, "The sign is flipped: the loss is minus the log-probability."),
            (total, "This is a sum, which grows with the data. Take the mean over the pairs."),
            ((log(50) + tie) / 3, "The segments are swapped: y = 1 means that a was preferred."),
            (
                -log(3 / 4 * 2 / 3 * 2 / 5) / 3,
                "This compares mean rewards. R is the sum over a segment's steps.",
            ),
            (
                -log(9 / 10 * 4 / 17**0.5) / 3,
                "The term with 1 - y is missing, so a preference for b teaches nothing.",
            ),
            ((decided - log(16 / 17)) / 3, "A tie counts as a win for a. Weight both terms by y."),
            ((decided + log(17)) / 3, "A tie counts as a win for b. Weight both terms by y."),
            (-(0.9 + 0.8 + 0.5) / 3, "These are probabilities. Take their logarithms."),
        ],
        note="The model gives a the probabilities 9/10, 1/5 and 16/17.",
    )
    slopes = [[(p - y) / 3] * 2 for p, y in [(9 / 10, 1), (1 / 5, 0), (16 / 17, 0.5)]]
    for name, sign in [("reward_a", 1), ("reward_b", -1)]:
        trial.expect_gradient(name)
        if not matches(sign * trial.gradient(name), slopes):
            raise CheckFailed("The loss is right, but its gradient is not. Detach nothing.")

    confident = Trial(
        answer,
        reward_a=floats([[200], [0]]),
        reward_b=floats([[0], [200]]),
        a_preferred=floats([0, 1]),
    )
    if not matches(confident.result, 200):
        raise CheckFailed(
            f"When the model is sure and wrong, with a lead of 200, the loss is "
            f"{confident.result:.4g} in place of 200. The sigmoid has rounded to 0 or 1: use "
            "`logsigmoid`."
        )


CHECKS = {
    "15.cloning_loss": cloning_loss,
    "15.aggregate": aggregate,
    "15.preference_loss": preference_loss,
}
