import math

import pytest
import torch

from batchers.agents.networks.trust_region import (
    conjugate_gradients,
    hessian_product,
    trust_region_step,
)
from batchers.distributions import Categorical
from tests.helpers import close

OLD = Categorical(logits=torch.tensor([0.5, 0.3, 0.2]).double().log())
FISHER = OLD.probs.diag() - OLD.probs.outer(OLD.probs)
ADVANTAGE = torch.tensor([1.0, -2, 0.5]).double()


class Policy:
    """Its weights are its logits."""

    def __init__(self, advantage=ADVANTAGE):
        self.logits, self.advantage, self.tried = OLD.logits.clone().requires_grad_(), advantage, []

    def loss_and_kl(self):
        self.tried.append(self.logits.detach() - OLD.logits)
        new = Categorical(logits=self.logits)
        return -new.probs @ self.advantage, OLD.kl(new)

    def step(self, loss_and_kl=None, **more):
        return trust_region_step(
            [self.logits], loss_and_kl or self.loss_and_kl, 0.05, 0.1, 9, **more
        )


def test_conjugate_gradients_match_a_direct_solve():
    root, b = torch.randn(6, 6).double(), torch.randn(6).double()
    matrix = root @ root.T + torch.eye(6)
    close(conjugate_gradients(matrix.mv, b, 20), torch.linalg.solve(matrix, b))


def test_the_divergence_starts_flat_and_its_hessian_is_the_fisher_matrix():
    policy, v = Policy(), torch.randn(3).double()
    kl = policy.loss_and_kl()[1]
    close(kl, 0)
    close(torch.autograd.grad(kl, policy.logits, retain_graph=True)[0], [0, 0, 0])
    close(hessian_product(kl, [policy.logits], 0.1)(v), FISHER @ v + 0.1 * v)


def test_the_full_step_reaches_the_edge_and_the_accepted_one_improves_within_it():
    policy = Policy()
    before, found = policy.loss_and_kl()[0], policy.step()
    full = policy.tried[2]
    close(full @ (FISHER @ full + 0.1 * full) / 2, 0.05)
    loss, kl = policy.loss_and_kl()
    assert loss < before and 0 < kl == found < 0.05


@pytest.mark.parametrize(("scale", "share"), [(1e-6, 1), (1e6, 1), (1, 0.7)])
def test_the_scale_of_the_advantages_changes_nothing_and_a_share_shortens_the_step(scale, share):
    plain, other = Policy(), Policy(scale * ADVANTAGE)
    plain.step(), other.step(share=share)
    close(other.logits - OLD.logits, share * (plain.logits - OLD.logits))


@pytest.mark.parametrize("advantage", [0, math.nan, math.inf])
def test_without_a_gradient_there_is_no_step(advantage):
    policy = Policy(advantage * ADVANTAGE)
    assert policy.step() == 0 and policy.logits.equal(OLD.logits)


def test_a_failed_search_tries_ten_steps_and_restores_every_bit():
    policy = Policy()

    def worse_anywhere_else():
        loss, kl = policy.loss_and_kl()
        return loss + policy.tried[-1].any(), kl

    assert policy.step(worse_anywhere_else) == 0 and policy.logits.equal(OLD.logits)
    close(torch.stack(policy.tried[1:]), 0.8 ** torch.arange(10)[:, None] * policy.tried[1])
