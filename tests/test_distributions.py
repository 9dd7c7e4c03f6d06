import contextlib
import math

import pytest
import torch

from batchers.core.random_streams import Streams
from batchers.distributions import Beta, Categorical, Gaussian, SquashedGaussian, rand, randn
from tests.helpers import close

N = 20_000


def streams_of(seeds):
    streams = Streams(len(seeds))
    for env, seed in enumerate(seeds):
        streams.seed(env, seed)
    streams.select(list(range(len(seeds))))
    return streams


@contextlib.contextmanager
def drawing(streams):
    with streams:
        streams.begin_draws()
        yield


@pytest.fixture(params=["global", "streams"])
def source(request):
    in_batcher = request.param == "streams"
    with drawing(streams_of(range(N))) if in_batcher else contextlib.nullcontext():
        yield


def test_categorical_by_hand():
    logits = torch.tensor([[1.0, 3, 1e6]]).log().requires_grad_()
    policy = Categorical(logits=logits, action_mask=torch.tensor([[1, 1, 0]], dtype=torch.int8))
    close(policy.probs, [[0.25, 0.75, 0]])
    close(policy.log_prob(torch.tensor([0])), [math.log(0.25)])
    close(policy.entropy(), [0.562335])
    (1000 * policy.entropy()).sum().backward()
    assert policy.mode.tolist() == [1] and logits.grad.isfinite().all() and logits.grad[0, 2] == 0


def test_a_row_with_no_legal_action_stays_finite():
    policy = Categorical(logits=torch.randn(1, 3), action_mask=torch.zeros(1, 3))
    assert policy.entropy().isfinite() and policy.log_prob(policy.sample()).isfinite()


def test_gaussian_and_beta_by_hand():
    gaussian = Gaussian(mean=torch.tensor([[0.0, 1]]), std=torch.tensor([1.0, 2]))
    close(gaussian.log_prob(torch.tensor([[1.0, 1]])), [-0.5 - math.log(4 * math.pi)])
    close(gaussian.entropy(), [1 + math.log(4 * math.pi)])
    beta = Beta(alpha=torch.tensor([[2.0, 1]]), beta=torch.tensor([[2.0, 1]]))
    close(beta.log_prob(torch.tensor([[0.5, 0.3]])), [math.log(1.5)])
    close(beta.entropy(), [5 / 3 - math.log(6)])
    assert beta.log_prob(torch.tensor([[1.0, 0]])).isfinite()


@pytest.mark.parametrize(
    "make", [lambda p: Gaussian(mean=p, std=p), lambda p: Beta(alpha=p, beta=p)]
)
def test_nan_in_padded_actions_stays_out_of_shared_gradients(make):
    shared = torch.ones(1, requires_grad=True)
    log_prob = make(shared.expand(2, 1)).log_prob(torch.tensor([[0.3], [math.nan]]))
    log_prob[0].backward()
    assert shared.grad.isfinite() and log_prob[1].isnan()


def test_samples_have_the_right_frequencies_and_moments(source):
    logits = torch.tensor([0.1, 0.6, 9.0, 0.3]).log().expand(N, 4)
    actions = Categorical(logits=logits, action_mask=torch.tensor([1, 1, 0, 1])).sample()
    close(actions.bincount() / N, [0.1, 0.6, 0, 0.3], 0.01)
    normal = Gaussian(mean=torch.full((N, 2), 3.0), std=2.0).sample()
    close(normal.mean(0), [3, 3], 0.02)
    close(normal.T.cov() / 4, torch.eye(2), 0.03)
    a, b = torch.tensor([2, 0.5, 30]), torch.tensor([5, 0.5, 1])
    beta = Beta(alpha=a.expand(N, 3), beta=b.expand(N, 3)).sample()
    close(beta.mean(0), [2 / 7, 0.5, 30 / 31], 0.006)
    close(beta.var(0) / (a * b / (a + b) ** 2 / (a + b + 1)), [1, 1, 1], 0.04)


def test_a_stream_is_uniform_and_unrelated_across_steps_draws_and_seeds():
    streams, numbers = streams_of([0, 1]), []
    for _ in range(5000):
        with drawing(streams):
            numbers.append(torch.cat([rand(2), rand(2)]))
        streams.advance()
    x = torch.stack(numbers)
    close(torch.cat([x[1:], x[:-1]], 1).T.corrcoef(), torch.eye(8), 0.05)
    close(x.histc(4, 0, 1) / x.numel(), [0.25] * 4, 0.01)


def test_a_stream_depends_on_its_seed_alone():
    crowd, alone = streams_of([3, 4, 5]), streams_of([9])
    alone.advance()
    alone.seed(0, 5)
    alone.select([0])
    for _ in range(30):
        crowd.begin_draws()
        alone.begin_draws()
        assert (crowd.draw("normal", (3, 2))[2] == alone.draw("normal", (1, 2))[0]).all()
        crowd.advance()
        alone.advance()


def test_bad_input():
    with drawing(streams_of([0, 1])), pytest.raises(ValueError, match="whole batch"):
        randn(1, 3)
    with drawing(streams_of([0, 1])), pytest.raises(ValueError, match="no action is legal"):
        Categorical(logits=torch.tensor([[0, -math.inf], [-math.inf, -math.inf]])).sample()
    with pytest.raises(ValueError, match=r"shape \[2, 1\]"):
        Categorical(logits=torch.zeros(2, 3)).log_prob(torch.zeros(2, 1))


def test_actions_that_would_broadcast_over_the_last_dimension_are_refused():
    ones = torch.ones(5, 1)
    for distribution in (Gaussian(mean=ones, std=1.0), Beta(alpha=ones, beta=ones)):
        with pytest.raises(ValueError, match=r"shape \[5\], but the distribution has \[5, 1\]"):
            distribution.log_prob(torch.ones(5) / 2)


def test_divergences_by_hand():
    ones, legal = torch.ones(2), torch.tensor([1, 1, 0])
    p, q = (Categorical(logits=torch.tensor([x, 1, 9]).log(), action_mask=legal) for x in (1, 3.0))
    close(p.kl(q), math.log(4 / 3) / 2)
    close(Gaussian(mean=ones, std=1.0).kl(Gaussian(mean=0 * ones, std=2.0)), math.log(4) - 0.5)
    close(Beta(alpha=ones, beta=ones).kl(Beta(alpha=2 * ones, beta=ones)), 2 - math.log(4))


def test_a_squashed_gaussians_density_by_hand():
    policy = SquashedGaussian(mean=torch.tensor([[0.0, 1.0]]), std=2.0)
    # atanh(0.6) = log 2, and the tanh's slope is 1 - 0.6² there.
    expected = -(math.log(2) ** 2 + 1) / 8 - math.log(4 * 2 * math.pi) - math.log(0.64)
    close(policy.log_prob(torch.tensor([[0.6, 0.0]])), [expected])
    close(policy.mode, [[0, math.tanh(1)]])
    action, log_prob = SquashedGaussian(mean=torch.zeros(9, 2), std=0.5).rsample_with_log_prob()
    close(log_prob, SquashedGaussian(mean=torch.zeros(9, 2), std=0.5).log_prob(action))


def test_a_saturated_draw_stays_inside_and_keeps_its_density_and_gradient():
    mean = torch.tensor([[30.0]], requires_grad=True)
    policy = SquashedGaussian(mean=mean, std=1e-3)
    action, log_prob = policy.rsample_with_log_prob()
    assert action < 1 and policy.log_prob(torch.ones(1, 1)).isfinite()
    close(torch.autograd.grad(log_prob, mean)[0], [[2]])  # the log-slope is about log 4 - 2x
    assert not policy.sample().requires_grad


@pytest.mark.parametrize("kind", [Gaussian, SquashedGaussian])
def test_rsample_passes_gradients_to_both_parameters(kind):
    mean, std = torch.zeros(3, 1, requires_grad=True), torch.ones(3, 1, requires_grad=True)
    draw = kind(mean=mean, std=std).rsample()
    noise, slope = (draw, 1 + 0 * draw) if kind is Gaussian else (draw.atanh(), 1 - draw**2)
    by_mean, by_std = torch.autograd.grad(draw.sum(), [mean, std])
    close(by_mean, slope)
    close(by_std, slope * noise, 1e-4)
