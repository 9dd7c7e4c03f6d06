"""Lesson 14: self-play."""

import torch
from torch import Tensor

from .assertions import Answer, CheckFailed, Trial, floats

_PAYOFF = [[0, -1, 3], [1, 0, -2], [-3, 2, 0]]  # not the lesson's, so that it must be read
_ROCK = floats([[1, 0, 0]])
_OTHER_GAME = "This uses the lesson's game. Use the argument `payoff`."


def expected_payoffs(answer: Answer) -> None:
    # Against the three opponents, my moves earn (0, 1, -3), (1, -1, 1) and (3, -2, 0).
    Trial(
        answer,
        mine=floats([[1, 0, 0], [0.25, 0.75, 0]]),
        theirs=floats([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]]),
        payoff=floats(_PAYOFF),
    ).expect(
        [[0, 1, 3], [0.75, -0.5, -0.75]],
        [
            (
                [[0, -1, -3], [-0.75, 0.5, 0.75]],
                "This is the opponent's payoff. My move picks the row of A, and theirs the column.",
            ),
            (
                [[0, 0.75], [1, -0.5], [3, -0.75]],
                "The result is transposed. Give each of my policies a row.",
            ),
            (
                [[0, -0.5, 2.5], [0.75, -0.125, -0.875]],
                "`theirs` is not transposed. Its policies are rows, and q must be a column.",
            ),
            ([[0, 0.5, 2], [0.75, -0.25, -0.25]], _OTHER_GAME),
        ],
    )
    Trial(answer, mine=_ROCK, theirs=_ROCK.flip(1), payoff=floats(_PAYOFF) / 4).expect([[0.75]])


def exploitability(answer: Answer) -> None:
    # Against the four policies, the moves earn
    # (0, 1, -3), (-0.5, 0.5, -0.5), (2, -1.5, 0.5) and (0, 0, 0).
    Trial(
        answer,
        policies=floats([[1, 0, 0], [0.5, 0.5, 0], [0, 0.25, 0.75], [1 / 3, 1 / 2, 1 / 6]]),
        payoff=floats(_PAYOFF),
    ).expect(
        [1, 0.5, 2, 0],
        [
            (
                [3, 0.5, 1.5, 0],
                "This is the most that the policy can win. We want the most that its opponent can: "
                "the opponent's move picks the row of A.",
            ),
            ([-1, -0.5, -2, 0], "The sign is flipped. Return what the opponent wins."),
            ([-3, -0.5, -1.5, 0], "This is the opponent's worst move. Take its best."),
            (
                [3, 0.5, 2, 0],
                "This is the payoff of largest size, which may be the opponent's loss.",
            ),
            ([-2 / 3, -1 / 6, 1 / 3, 0], "This opponent plays at random. Take its best move."),
            ([0, 0, 0, 0], "This is the payoff of each policy against itself, which is always 0."),
            (2, "This is one maximum over everything. Each policy has its own."),
            (
                [2, 1, 0.5],
                "This is a maximum over the policies. Take it over the opponent's moves.",
            ),
            ([1, 0.5, 1.25, 1 / 6], _OTHER_GAME),
        ],
    )
    Trial(answer, policies=_ROCK, payoff=floats(_PAYOFF) / 4).expect([0.25])


def _draws(answer: Answer, pool: Tensor, n_games: int) -> Tensor:
    """The index in `pool` of each game's opponent."""
    opponents = Trial(answer, pool=pool, n_games=n_games).tensor([n_games, 3])
    is_member = torch.isclose(opponents[:, None].float(), pool).all(2)
    if not is_member.any(1).all():
        raise CheckFailed("Some opponents are not in the pool. Give each game one whole row of it.")
    return is_member.int().argmax(1)


def draw_opponents(answer: Answer) -> None:
    pool = floats([[1, 0, 0], [0.2, 0.8, 0], [0, 0.3, 0.7], [0.1, 0.1, 0.8], [0.4, 0, 0.6]])
    drawn = _draws(answer, pool, 2000)
    frequencies = drawn.bincount(minlength=5) / 2000  # each is 0.2, with a standard error of 0.009
    # One draw that all games share may pick the latest policy by chance.
    if frequencies[-1] == 1 and all(_draws(answer, pool, 4).eq(4).all() for _ in range(20)):
        raise CheckFailed("Every game is against the latest self. Draw from the whole pool.")
    if frequencies.max() == 1:
        raise CheckFailed("All games have the same opponent. Draw anew for each game.")
    if (frequencies == 0).any():
        raise CheckFailed(
            f"Row {int(frequencies.argmin())} of a pool of 5 is never drawn. "
            "`torch.randint(k, ...)` draws from 0 to k - 1."
        )
    if (frequencies - 0.2).abs().max() > 0.05:
        raise CheckFailed("Some members are drawn more often than others. Make all equally likely.")
    if drawn.equal(_draws(answer, pool, 2000)):
        raise CheckFailed("Two calls give the same opponents. Draw them at random.")
    _draws(answer, pool[:1], 4)


def mixtures(answer: Answer) -> None:
    Trial(answer, pool=floats([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0], [0.1, 0.1, 0.8]])).expect(
        [[1, 0, 0], [0.5, 0.5, 0], [0.5, 0.5, 0], [0.4, 0.4, 0.2]],
        [
            (
                [[1, 0, 0], [1, 1, 0], [1.5, 1.5, 0], [1.6, 1.6, 0.8]],
                "These are sums. Divide each by its number of members.",
            ),
            (
                [[1, 1, 1], [0, 0.5, 0.5], [1 / 6, 1 / 3, 1 / 3], [0.025, 0.05, 0.25]],
                "This adds over the moves. Add over the pool's members, along axis 0.",
            ),
            (
                [[0.25, 0, 0], [0.25, 0.25, 0], [0.375, 0.375, 0], [0.4, 0.4, 0.2]],
                "Every row is divided by the size of the whole pool. Row k has k + 1 members.",
            ),
            (
                [
                    [torch.inf, torch.nan, torch.nan],
                    [1, 1, 0],
                    [0.75, 0.75, 0],
                    [8 / 15] * 2 + [4 / 15],
                ],
                "The count starts at 0. Row k has k + 1 members.",
            ),
            (
                [[1, 0, 0], [0.5, 0.5, 0], [0.5, 0.5, 0], [0.3, 0.3, 0.4]],
                "The newest member gets half of the weight. All members count equally.",
            ),
            ([0.4, 0.4, 0.2], "This is the last mixture only. Return one for each row."),
        ],
    )


CHECKS = {
    "14.expected_payoffs": expected_payoffs,
    "14.exploitability": exploitability,
    "14.draw_opponents": draw_opponents,
    "14.mixtures": mixtures,
}
