"""`compile_update` leaves what the eager function would have left."""

import copy
import math
from dataclasses import dataclass
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from batchers import (
    DictTensor,
    EpisodeBatcher,
    compile_update,
    distributions,
    env_spaces,
    losses,
    replay,
    returns,
)
from batchers.agents import ActorCritic
from batchers.compile.update import compiled
from batchers.normalization import ObservationNormalizer
from tests.compiling.updates import Regression, assert_follows, assert_same, data, state_of

pytestmark = pytest.mark.compiled

OPTIMIZERS = {
    "adam": lambda w: torch.optim.Adam(w, 0.01, eps=1e-4),
    "amsgrad": lambda w: torch.optim.Adam(w, 0.01, eps=1e-4, amsgrad=True, weight_decay=0.1),
    "fused": lambda w: torch.optim.Adam(w, 0.01, (0.0, 0.99), 1e-4, fused=True),
    "adamw": lambda w: torch.optim.AdamW(
        [{"params": w[:1], "lr": 0.1}, {"params": w[1:]}], eps=1e-4
    ),
    "rmsprop": lambda w: torch.optim.RMSprop(w, 0.003, eps=1e-4, momentum=0.5, centered=True),
    "sgd": lambda w: torch.optim.SGD(w, 0.05),
    "nesterov": lambda w: torch.optim.SGD(w, 0.05, 0.9, weight_decay=0.01, nesterov=True),
}
SCHEDULES = {
    "constant": lambda o: lr_scheduler.ConstantLR(o, 1.0),
    "linear": lambda o: lr_scheduler.LinearLR(o, 1.0, 0.1, 4),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, 9),  # which changes the momentum too
}
LAYERS = [nn.Tanh, nn.ReLU, nn.GELU, nn.ELU, nn.SiLU, nn.LeakyReLU, nn.Softplus, nn.Dropout]
LAYERS += [lambda: nn.LayerNorm(5), lambda: nn.BatchNorm1d(5)]


def ppo_loss(out, y, coef):
    policy = distributions.Categorical(logits=out)
    log_prob = policy.log_prob((y > 0).long())
    loss = losses.clipped_policy_loss(log_prob, torch.full_like(y, -0.7), y, clip_range=coef)
    return loss + coef * losses.entropy_loss(policy.entropy())


def sac_loss(out, y, coef):
    policy = distributions.SquashedGaussian(mean=out[:, :1], std=out[:, 1:].clamp(-1, 1).exp())
    action, log_prob = policy.rsample_with_log_prob()
    return (coef * log_prob - action[:, 0] * y).mean()


def torch_distributions_loss(out, y, coef):
    choice = torch.distributions.Categorical(logits=out)
    normal = torch.distributions.Normal(out[:, 0], out[:, 1].exp())
    log_prob = choice.log_prob(choice.sample()) + normal.log_prob(normal.sample())
    return (log_prob * y + coef * normal.rsample()).mean()


LOSSES = [
    lambda out, y, coef: coef * nn.functional.mse_loss(out[:, 0], y),
    lambda out, y, coef: losses.huber_loss(out.amax(1), y * coef),
    lambda out, y, coef: nn.functional.cross_entropy(out / coef, (y > 0).long()),
    ppo_loss,
    sac_loss,
    torch_distributions_loss,
]


@settings(max_examples=3, phases=[Phase.generate])  # shrinking would export hundreds of graphs
@pytest.mark.parametrize("loss_of", LOSSES)
@given(
    layers=st.lists(st.sampled_from(LAYERS), max_size=2),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    schedule=st.sampled_from(list(SCHEDULES)),
    clips=st.booleans(),
)
def test_any_small_update_is_the_eager_one(loss_of, layers, optimizer, schedule, clips):
    class Learner:
        def __init__(self):
            self.net = nn.Sequential(nn.Linear(3, 5), *(make() for make in layers), nn.Linear(5, 2))
            self.target = copy.deepcopy(self.net)
            self.optimizer = OPTIMIZERS[optimizer](list(self.net.parameters()))

        def learn(self, x, y, coef):
            loss = loss_of(self.net(x), y, coef)
            self.optimizer.zero_grad()
            loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
            self.optimizer.step()
            for old, new in zip(self.target.parameters(), self.net.parameters(), strict=True):
                old.data.mul_(1 - coef).add_(new.data, alpha=coef)
            return {"loss": loss}

    def script(learner, learn):
        scheduler = SCHEDULES[schedule](learner.optimizer)
        for i in range(6):
            yield learn(*data(seed=i), 0.2 + i / 20)
            scheduler.step()

    assert len(assert_follows(Learner, script, 3e-4)._graphs) == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_a_schedule(name):
    def script(learner, learn):
        learner.optimizer = OPTIMIZERS[name](list(learner.net.parameters()))
        scheduler = SCHEDULES["one cycle"](learner.optimizer)
        for i in range(6):
            yield learn(*data(seed=i))
            scheduler.step()

    assert_follows(Regression, script)


def test_a_step_worked_out_by_hand():
    weight = torch.tensor([2.0], requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    @compile_update
    def learn(x):
        loss = (weight * x).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss, "text", None

    loss, text, nothing = learn(torch.tensor([3.0]))
    assert (loss.item(), weight.grad.item(), text, nothing) == (36, 36, "text", None)
    assert weight.item() == pytest.approx(-1.6)
    first = weight.grad
    assert learn(torch.tensor([1.0]))[0].item() == pytest.approx(2.56)
    assert (loss.item(), first.item()) == (36, 36)  # a later call overwrites nothing


def test_the_function_runs_only_to_be_recorded_and_checked():
    learner = Regression()
    learn = compile_update(learner.learn)
    for _ in range(compiled.FIRST_CHECKS):
        learn(*data())
    with mock.patch.object(torch.Tensor, "backward", side_effect=AssertionError):
        before = learn(*data())["loss"]
        for _ in range(100):
            after = learn(*data())["loss"]
    assert after < 0.9 * before


SCALE = 1.0


@dataclass(slots=True)
class Settings:
    weight: float = 1.0


class WithManyValues(Regression):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.normalizer, self.settings = ObservationNormalizer(3), Settings()
        self.offset, self.coefs, self.table = torch.zeros(3), {"a": 1.0}, np.ones(2, np.float32)
        self.large = np.zeros(10_000, np.float32)
        self.dropout, self.step, self.last = nn.Dropout(0.5).eval(), 0, None

    def loss(self, x, y):
        scale = SCALE * self.shared * self.settings.weight * math.prod(self.coefs.values())
        x = self.dropout(self.normalizer(x) + self.offset + torch.from_numpy(self.large)[1])
        return scale * super().loss(x, y * torch.from_numpy(self.table).sum())


def load_checkpoint(learner):
    other = Regression()
    other.learn(*data(seed=9))
    learner.net.load_state_dict(other.net.state_dict())
    learner.optimizer.load_state_dict(other.optimizer.state_dict())


def new_network(learner):
    vars(learner).update(vars(Regression()))


def new_memory(learner):
    learner.net[0].weight.data = torch.ones(3, 4).T


CHANGES = {
    "checkpoint": load_checkpoint,
    "network": new_network,
    "memory": new_memory,
    "normaliser": lambda self: self.normalizer.observe(data()[0] * 3),
    "reset optimizer": lambda self: self.optimizer.state.clear(),
    "frozen layer": lambda self: self.net[0].requires_grad_(False),
    "tensor": lambda self: setattr(self, "offset", torch.ones(3)),
    "slot": lambda self: setattr(self.settings, "weight", 2.0),
    "class attribute": lambda self: setattr(self, "shared", 2.0),
    "global": lambda self: globals().update(SCALE=2.0),
    "new key": lambda self: self.coefs.update(b=2.0),
    "array": lambda self: self.table.fill(3),
    "mode": lambda self: self.dropout.train(),
    "hook": lambda self: self.net[1].register_forward_hook(lambda _, __, out: 2 * out),
    "gradient hook": lambda self: self.net[0].weight.register_hook(torch.neg),
    "large array": lambda self: self.large.put(1, 5),
    "optimizer hook": lambda self: self.optimizer.register_step_post_hook(
        lambda *_: self.net[0].bias.data.zero_()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(change, monkeypatch):
    def script(learner, learn):
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        for i in range(8):
            if i == 5:  # after the first checks
                CHANGES[change](learner)
            yield learn(*data(seed=i))

    assert_follows(WithManyValues, script)


def test_new_tensors_and_unread_attributes_need_no_new_trace(monkeypatch):
    rehearse = mock.Mock(wraps=compiled.rehearse)
    monkeypatch.setattr(compiled, "rehearse", rehearse)

    def script(learner, learn):
        for i in range(30):
            learner.offset, learner.step = torch.full([3], i / 10), i  # as in `optimizer.step`
            learner.net[0].bias.data = learner.net[0].bias.data / 2
            learner.last = learn(*data(seed=i))
            yield learner.last

    assert_follows(WithManyValues, script)
    assert rehearse.call_count == 2  # without and with earlier gradients


def test_only_the_keys_that_are_read_count_however_they_are_named():
    class Weighted(Regression):
        def __init__(self):
            super().__init__()
            self.options, self.mode = {"loss": 1.0, "up": 1.0, "down": 1.0, "calls": 0}, "down"

        def loss(self, x, y):
            scale = math.prod(self.options[key] for key in "up loss".split())  # noqa: SIM905
            return super().loss(x, y) * scale * self.options[self.mode]

    def script(learner, learn):
        for i in range(9):
            learner.options |= {"calls": i, "up": 1 + (i > 4), "down": 1 + (i > 6)}
            yield learn(*data(seed=i))

    assert len(assert_follows(Weighted, script)._plans) == 4


def test_a_mode_that_is_set_inside_and_reset_outside_needs_no_new_trace():
    class Training(WithManyValues):
        def learn(self, x, y):
            self.dropout.train()
            return super().learn(x, y)

    def script(learner, learn):
        for i in range(8):
            learner.dropout.eval()
            yield learn(*data(seed=i)) | {"mode": torch.tensor(learner.dropout.training)}

    assert [plan.graph.n_calls for _, plan in assert_follows(Training, script)._plans] == [8, 8]


def test_a_function_that_needs_a_trace_for_each_call_runs_eagerly_and_says_so(monkeypatch):
    monkeypatch.setattr(compiled, "_MAX_TRACES_IN_A_ROW", 4)

    def script(learner, learn):
        for i in range(8):
            learner.table = learner.table + 1
            yield learn(*data(seed=i))

    with pytest.warns(RuntimeWarning, match='"self.table", which keeps changing.*runs eagerly'):
        assert len(assert_follows(WithManyValues, script)._plans) == 4


def test_numbers_are_followed_into_calls_that_take_python_numbers():
    class Learner(Regression):
        def __init__(self):
            super().__init__()
            self.target = copy.deepcopy(self.net)

        def learn(self, x, y, v, step):
            y = y.clamp(0.0, v) + torch.full_like(y, v) + torch.tensor([[v, 1]]).sum()
            (slope,) = torch.autograd.grad(self.net(x.requires_grad_()).sum(), x)
            terms = super().learn(x, y + slope[:, 0] + (step % 1e4 == 0))
            for old, new in zip(self.target.parameters(), self.net.parameters(), strict=True):
                torch.add(old.data * (1 - v), new.data, alpha=v, out=old.data)
            return terms

    def script(learner, learn):
        for i in range(8):
            yield learn(*data(seed=i), i / 10, 40_000_000 - 6 + i)

    assert len(assert_follows(Learner, script)._graphs) == 1


def test_an_optimizer_of_ones_own_follows_a_schedule():
    class Own(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.1})
            self.count = 0

        def step(self):
            self.count += 1
            for weight in self.param_groups[0]["params"]:
                weight.data -= self.param_groups[0]["lr"] * weight.grad / self.count

    def script(learner, learn):
        learner.optimizer = Own(learner.net.parameters())
        for i in range(8):
            learner.optimizer.param_groups[0]["lr"] *= 0.9
            yield learn(*data(seed=i))

    assert len(assert_follows(Regression, script)._plans) == 2


def test_numbers_and_flags_choose_between_two_optimizers():
    class ActorAndCritic(Regression):
        def __init__(self):
            super().__init__()
            self.actor = nn.Linear(3, 3)
            self.actor_optimizer = torch.optim.RMSprop(self.actor.parameters(), 0.01)

        def learn(self, batch, number, *, halves):
            terms = super().learn(batch["x"], batch["y"] / (2 if halves else 1))
            if number % 2:  # the critic's new weights are used, and it gets gradients again
                terms["policy"] = -self.net(self.actor(batch["x"])).mean() * number
                self.actor_optimizer.zero_grad()
                terms["policy"].backward()
                self.actor_optimizer.step()
            return terms

    def script(learner, learn):
        for i in range(12):
            batch = DictTensor(dict(zip("xy", data(seed=i), strict=True)))
            yield learn(batch, np.int64(i) if i > 6 else i, halves=i == 4)

    assert len(assert_follows(ActorAndCritic, script)._graphs) == 3


def test_gradients_accumulate_over_calls_and_an_argument_is_edited():
    class Accumulating(Regression):
        def learn(self, x, y):
            x *= 2
            self.loss(x, y).backward()
            return {}

    def script(learner, learn):
        for i in range(9):
            x, y = data(seed=i)
            yield learn(x, y) | {"x": x}
            if i % 3 == 2:
                learner.optimizer.step()
                learner.optimizer.zero_grad(set_to_none=i > 3)

    assert_follows(Accumulating, script)


def test_a_first_call_may_set_things_up():
    class Lazy(Regression):
        total = None

        def loss(self, x, y):
            if self.total is None:
                self.total = torch.zeros(())
            self.total += y.sum()
            count = torch.tensor(0.0)
            count += 2
            return super().loss(x, y + self.total / count)

    assert_follows(Lazy)


def test_several_steps_in_one_call_see_old_and_new_weights():
    class TwoSteps(Regression):
        def learn(self, x, y):
            before = self.net[0].weight.detach().clone()
            for part in torch.randperm(16).chunk(2):
                terms = super().learn(x[part], y[part])
                self.net[0].weight.data.clamp_(-0.4, 0.4)
            return terms | {"moved": (self.net[0].weight - before).norm()}

    assert_follows(TwoSteps)


@pytest.mark.parametrize("kind", ["embedding", "lstm", "attention"])
def test_other_layers(kind):
    class Learner(Regression):
        def __init__(self):
            self.net = {
                "embedding": lambda: nn.Embedding(2, 4),
                "lstm": lambda: nn.LSTM(3, 2),
                "attention": lambda: nn.MultiheadAttention(3, 1, bias=False),
            }[kind]()
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)

        def loss(self, x, y):
            if kind == "embedding":
                index = (y > 0).long()
                return (self.net(index)[:, :2] * nn.functional.one_hot(index, 2)).square().mean()
            x = x.view(2, 8, 3)
            out = self.net(x) if kind == "lstm" else self.net(x, x, x, need_weights=False)
            return out[0].square().mean()

    assert_follows(Learner)


def test_draws_are_new_at_each_call_and_seeded():
    draw = compile_update(lambda x: x + torch.randn_like(x) + distributions.rand(*x.shape))
    torch.manual_seed(3)
    first, second = draw(torch.zeros(4)), draw(torch.zeros(4))
    torch.manual_seed(3)
    assert draw(torch.zeros(4)).equal(first) and not first.equal(second)


@pytest.mark.parametrize("cell", [None, "gru"])
def test_replay_returns_and_losses_on_batches_with_other_padding(cell):
    agent = ActorCritic(*env_spaces("CartPole-v1"), 4, cell)
    with EpisodeBatcher(agent, "CartPole-v1", n_workers=0, max_episode_steps=3) as batcher:
        batches = [batcher.collect(4) for _ in range(3)]
    for batch, lengths in zip(batches, [[3, 3, 3, 3], [1, 3, 2, 3], [2, 0, 3, 1]], strict=True):
        batch.lengths = torch.tensor(lengths)
        batch["frame"][~batch.mask()] = math.nan

    class Learner(Regression):
        def __init__(self):
            self.net = copy.deepcopy(agent)
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)

        def loss(self, batch, gamma):
            out, mask = replay(self.net, batch, bootstrap=True, burn_in=1), batch.mask()
            log_prob, values = self.net.log_prob(out, batch), (out["value"], out["_value"])
            advantage = losses.masked_normalize(returns.gae(batch, *values, gamma, 0.9), mask)
            target, _ = returns.vtrace(batch, *values, log_prob + 0.7, gamma)
            target = target + returns.discounted_returns(batch, gamma)
            loss = losses.policy_gradient_loss(log_prob, advantage, mask)
            return loss + losses.value_loss(out["value"], target, mask)

    def script(learner, learn):
        for i, batch in enumerate(batches * 2):
            yield learn(batch, 0.5 + i / 20)

    assert len(assert_follows(Learner, script)._graphs) == 1


def test_a_decorated_method_and_its_copy_use_their_own_weights():
    class Decorated(Regression):
        learn = compile_update(Regression.learn)

    first = Decorated()
    first.learn(*data())
    second, before = copy.deepcopy(first), state_of(first)
    second.learn(*data())
    assert_same(state_of(first), before, 0)
    first.learn(*data())
    assert_same(state_of(second), state_of(first), 0)


def test_memory_stays_flat_and_denormals_are_left_as_they_were():
    learn, (x, y), sizes = compile_update(Regression().learn), data(), []
    for _ in range(3):
        for _ in range(5000):
            learn(x, y)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[2] - sizes[1] < 2**20
    assert torch.tensor(1e-40) * 2 > 0
