"""Lesson 00: batches and masks."""

from math import inf, nan

import torch

from .assertions import (
    NO_MASK,
    PADDED_COUNT,
    SUMMED,
    ZERO_AS_PADDING,
    Answer,
    CheckFailed,
    Trial,
    flags,
    floats,
)


def make_mask(answer: Answer) -> None:
    trial = Trial(answer, lengths=torch.tensor([3, 1]), n_timesteps=4)
    trial.expect(
        [[1, 1, 1, 0], [1, 0, 0, 0]],
        [
            ([[1, 1, 1, 1], [1, 1, 0, 0]], "Each row is one step too long: steps count from 0."),
            ([[0, 0, 0, 1], [0, 1, 1, 1]], "The mask is inverted: true must mean a real step."),
            ([[1, 1, 1], [1, 0, 0]], "The width must be n_timesteps, whatever the longest row."),
        ],
    )
    if trial.result.dtype != torch.bool:
        raise CheckFailed(
            f"The mask is {trial.result.dtype}, not bool. Only a bool mask selects the real "
            "steps when it is used as an index."
        )
    Trial(answer, lengths=torch.tensor([1, 2, 0]), n_timesteps=2).expect([[1, 0], [1, 1], [0, 0]])


def masked_mean(answer: Answer) -> None:
    mask = flags([[1, 1, 1], [1, 0, 0]])
    Trial(answer, values=floats([[1, 2, 3], [10, 50, 50]]), mask=mask).expect(
        (1 + 2 + 3 + 10) / 4,
        [
            (116 / 6, NO_MASK),
            (116 / 4, "The sum includes the padding, which is not always zero."),
            (16 / 6, PADDED_COUNT),
            (16, SUMMED),
            ((2 + 10) / 2, "This is a mean of row means, where a short row's steps weigh more."),
        ],
    )
    Trial(answer, values=floats([[0, -2.5, 4], [6, nan, nan]]), mask=mask).expect(
        7.5 / 4,
        [
            (nan, "NaN times 0 is still NaN. Select the real steps, in place of multiplying."),
            (7.5 / 3, ZERO_AS_PADDING),
        ],
    )
    Trial(answer, values=floats([[1, 2, 3], [4, inf, -inf]]), mask=mask).expect(
        10 / 4, [(nan, "Infinity times 0 is NaN. Select the real steps, in place of multiplying.")]
    )


def last_values(answer: Answer) -> None:
    values = floats([[1, 2, 3, -1], [4, -2, -3, -4], [5, 6, -5, -6]])
    Trial(answer, values=values, lengths=torch.tensor([3, 1, 2])).expect(
        [3, 4, 6],
        [
            ([-1, -4, -6], "This is the last column, which is padding in every short row."),
            ([-1, -2, -5], "This is one step too far: a row of length L ends at index L - 1."),
            (
                [[3, 1, 2], [-3, 4, -2], [-5, 5, 6]],
                "Every row got every index. Pair each row with its own: index the rows too.",
            ),
        ],
    )
    values = floats([[9, -7.5], [8, 0], [5, 0]])
    Trial(answer, values=values, lengths=torch.tensor([2, 1, 2])).expect(
        [-7.5, 8, 0],
        [([-7.5, 8, 5], "A real step can hold a 0. Only `lengths` says where rows end.")],
    )


CHECKS = {
    "00.make_mask": make_mask,
    "00.masked_mean": masked_mean,
    "00.last_values": last_values,
}
