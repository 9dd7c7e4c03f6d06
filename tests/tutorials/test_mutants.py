"""A check accepts no wrong answer that lies one slip away from the lesson's solution.

A mutant that passes its check must agree with the solution on the random inputs of `inputs.py`,
in values and in gradients. An exercise that has no inputs yet is skipped if any mutant passes:
`pytest tests/tutorials/test_mutants.py -m course -rs` lists those.
"""

from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from batchers.tutorials import EXERCISES, CheckFailed, check

from .answers.making import ALSO_RIGHT
from .inputs import INPUTS
from .mutating import Program, mutants
from .test_checks import CELLS, keep_thread_count  # noqa: F401

MUTATED = [name for name in EXERCISES if name in CELLS and name[0] != "H"]  # assignments train
N_INPUTS = 30

pytestmark = pytest.mark.filterwarnings("ignore")  # mutants do odd things


def answer_of(program, check_cell):
    return eval(check_cell, program.names | {"check": lambda name, answer: answer})


def leaves(value):
    """The numbers in a result or an argument, as a flat list of tensors."""
    if isinstance(value, nn.Module):
        value = list(value.parameters())
    if isinstance(value, str):
        value = list(value.encode())
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | int | float):
        return [torch.as_tensor(value)]
    return []


def behaviour(name, answer, seed):
    """What a call returns, what it leaves in its arguments, and the gradients that they get."""
    torch.default_generator.manual_seed(seed)
    arguments = INPUTS[name].draw()
    results, given = leaves(INPUTS[name].call(answer, *arguments)), leaves(arguments)
    weighted = [(x * torch.rand_like(x)).sum() for x in results if x.requires_grad]
    if weighted:
        sum(weighted).backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in given if x.is_leaf]
    return [x.detach().double() for x in results + given + gradients]


def agrees(name, answer, expected):
    def same(x, y):
        return x.shape == y.shape and x.allclose(y, 1e-4, INPUTS[name].tolerance, equal_nan=True)

    for seed, wanted in enumerate(expected):
        try:
            found = behaviour(name, answer, seed)
        except Exception:
            return False
        if len(found) != len(wanted) or not all(map(same, found, wanted)):
            return False
    return True


def search(name, cells, check=check):
    """The labels of all mutants, of those that pass, and of those not shown to be right."""
    imports, cell, check_cell = cells
    exec(imports, names := {})
    solution = Program(cell, names)
    check(name, right := answer_of(solution, check_cell))
    expected = [behaviour(name, right, seed) for seed in range(N_INPUTS * (name in INPUTS))]

    labels, passed, suspects = [], [], []
    for label, code in mutants(cell, assumptions=name in INPUTS):
        labels.append(label)
        try:
            answer = answer_of(Program(code, names, 10 * solution.turns + 1000), check_cell)
            check(name, answer)
        except Exception:  # an error of its own stops a student too
            continue
        passed.append(label)
        if not (expected and agrees(name, answer, expected)):
            suspects.append(label)
    return labels, passed, suspects


@pytest.mark.parametrize("name", MUTATED)
@pytest.mark.course
def test_no_wrong_mutant_passes(name):
    labels, _, suspects = search(name, CELLS[name])
    assert labels
    if suspects and name not in INPUTS:
        pytest.skip(f"No inputs show whether these mutants of {name} are right: {suspects}")
    assert suspects == []


@pytest.mark.parametrize(
    ("name", "right", "wrong", "words"),
    [
        ("02.discounted_returns", "= returns[:, t] =", "=", "all zeros"),
        ("04.critic_loss", "** 2", "", "not squared"),
        ("05.segment_returns", "where(terminated[:, t], 0, future)", "clone(future)", "must end"),
        ("07.td_errors", "reward + ", "", "reward is missing"),
        ("07.td_errors", "0, next_value)", "0, 0)", "next value is missing"),
        ("07.a2c_loss", "(advantage + value)", "value", "term is 0"),
        ("07.a2c_loss", "** 2", "", "not squared"),
        ("08.log_density", "math.pi) / 2", "math.pi)", "constant is not halved"),
        ("08.log_density", "sum(-1)", "sum(0)", "sums over the steps"),
        ("08.mean_kl", "mean) ** 2", "mean)", "means is not squared"),
        ("09.best_legal", "argmax(-1)", "argmax(0)", "along axis 1"),
        ("09.n_step_rewards", "range(1, n)", "range(0)", "own reward alone"),
        ("12.soft_target", "next_value.detach()", "0", "reward alone"),
        ("12.squash", "math.pi) / 2", "math.pi)", "constant is not halved"),
        ("12.squash", "(noise**2) / 2", "(noise**2)", "noise is not halved"),
        ("13.frame_stack", "env.step(action)", "env.step(0)", "pass its action on"),
        ("14.mixtures", "cumsum(0)", "cumsum(1)", "adds over the moves"),
        ("16.dpo_loss", ") - (rejected", ") + (rejected", "h is added"),
        (
            "17.uct_scores",
            "math.log(parent_visits) / visits",
            "visits / math.log(22)",
            "upside down",
        ),
    ],
)
def test_a_common_slip_is_named(name, right, wrong, words):
    imports, cell, check_cell = CELLS[name]
    with pytest.raises(CheckFailed, match=words):
        exec("\n".join([imports, cell.replace(right, wrong), check_cell]), {})


@pytest.mark.parametrize("name", ALSO_RIGHT)
def test_right_answers_in_other_styles_pass(name):
    for answer in ALSO_RIGHT[name]:
        check(name, answer)


def test_inputs_belong_to_exercises():
    assert set(INPUTS) <= set(EXERCISES)


def test_the_search_finds_the_gaps_of_a_lax_check():
    def values_only(name, answer):
        assert answer(torch.tensor([3.0]), torch.tensor([1.0]), torch.tensor([True])) == 4

    cell = """def loss(value, target, mask):
        ### BEGIN SOLUTION
        return ((value - target.detach()) ** 2)[mask].mean()
        ### END SOLUTION
    """
    cells = "", cell, "check('04.critic_loss', loss)"
    _, passed, suspects = search("04.critic_loss", cells, values_only)
    assert {"target.detach() -> target", "value is never negative"} <= set(suspects)
    swapped = "value - target.detach() -> target.detach() - value"
    assert swapped in passed
    assert swapped not in suspects


def test_an_endless_mutant_is_ended():
    def counts(name, answer):
        assert answer(3) == 0

    cell = """def count_down(n):
        ### BEGIN SOLUTION
        while n > 0:
            n -= 1
        return n
        ### END SOLUTION
    """
    labels, passed, _ = search("count_down", ("", cell, "check('', count_down)"), counts)
    assert "n -= 1 -> n += 1" in set(labels) - set(passed)
