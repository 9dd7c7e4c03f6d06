"""What `compile_update` refuses: it names the line and a remedy, and changes nothing."""

import inspect
import math
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from batchers import Agent, TemporalDictTensor, compile_update, losses, replay
from batchers.compile.update import compiled
from batchers.compile.update.decompositions import DECOMPOSITIONS
from tests.compiling.updates import Regression, assert_same, data, state_of

CALLS = 0


class Faulty(Regression):
    """Each method but `learn` has one line, which a graph cannot follow."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.count, self.history = getattr(self, fault), 0, []
        self.rng, self.generator = np.random.default_rng(0), torch.Generator()
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)
        self.conv, self.lazy = nn.Conv1d(1, 1, 2), [nn.LazyLinear(1)]
        self.recent = deque([torch.zeros(())], maxlen=1)
        self.outside = self.net(torch.ones(3))

    def learn(self, x, y):
        terms = super().learn(x, y)
        self.fault(x, terms["loss"])
        return terms

    def branches(self, x, loss):
        return 1 if loss > 1 else 0

    def logs(self, x, loss):
        return loss.item()

    def leaves_torch(self, x, loss):
        return x.numpy()

    def selects(self, x, loss):
        return x[x > 0]

    def counts(self, x, loss):
        self.count += 1

    def appends(self, x, loss):
        self.history.append(loss)

    def appends_to_a_full_deque(self, x, loss):
        self.recent.append(loss)

    def reads_in_a_constructor(self, x, loss):
        return torch.FloatTensor([loss])

    def stores(self, x, loss):
        self.last_loss = loss

    def counts_globally(self, x, loss):
        global CALLS; CALLS += 1  # noqa: E702  # fmt: skip

    def schedules(self, x, loss):
        self.scheduler.step()

    def draws_from_numpy(self, x, loss):
        return np.random.rand()

    def draws_from_python(self, x, loss):
        return random.random()

    def draws_from_its_own(self, x, loss):
        return self.rng.random()

    def draws_from_a_new_one(self, x, loss):
        return np.random.default_rng().random()

    def draws_from_torchs(self, x, loss):
        return torch.rand(1, generator=self.generator)

    def draws_by_rejection(self, x, loss):
        return torch.poisson(x.abs())

    def assigns_data(self, x, loss):
        self.net[0].bias.data = x[0, 0].repeat(4)

    def gives_a_closure(self, x, loss):
        self.optimizer.step(lambda: loss)

    def convolves(self, x, loss):
        self.conv(x[:, None]).sum().backward()

    def is_lazy(self, x, loss):
        return self.lazy[0](x)

    def uses_an_old_graph(self, x, loss):
        return self.outside * 2


REMEDIES = {
    "branches": "torch.where",
    "logs": "return its tensor",
    "leaves_torch": "leave torch",
    "selects": "fixed shapes",
    "counts": 'changes "self.count"',
    "appends": 'changes "self.history"',
    "appends_to_a_full_deque": 'changes "self.recent',
    "reads_in_a_constructor": "reads a tensor's value",
    "stores": 'changes "self.last_loss"',
    "counts_globally": "CALLS",
    "schedules": "self.scheduler",
    "draws_from_numpy": "NumPy's random numbers",
    "draws_from_python": "Python's random numbers",
    "draws_from_its_own": 'generator "self.rng"',
    "draws_from_a_new_one": "generator of its own",
    "draws_from_torchs": "generator of its own",
    "draws_by_rejection": "poisson",
    "assigns_data": "copy_",
    "gives_a_closure": "closure",
    "convolves": "convolution",
    "is_lazy": "lazy layer",
    "uses_an_old_graph": "Detach",
}


@pytest.mark.parametrize("fault", REMEDIES)
def test_a_refusal_names_the_line_and_changes_nothing(fault):
    learner = Faulty(fault)
    before, random_state = state_of(learner), torch.get_rng_state()
    with pytest.raises(ValueError, match="learn cannot be compiled") as error:
        compile_update(learner.learn)(*data())
    lines, first = inspect.getsourcelines(learner.fault)
    assert f"line {first + 1}\n    {lines[1].strip()}" in str(error.value)
    assert REMEDIES[fault] in str(error.value)
    assert_same(state_of(learner), before, 0)
    assert torch.get_rng_state().equal(random_state)
    assert (learner.count, learner.history, CALLS, learner.scheduler.last_epoch) == (0, [], 0, 0)
    assert not hasattr(learner, "last_loss")


@pytest.mark.parametrize(
    ("argument", "error", "words"),
    [
        (np.zeros(3), TypeError, "is a ndarray.*torch.as_tensor"),
        (nn.Linear(1, 1), TypeError, "is a Linear.*closure"),
        (torch.zeros(3, requires_grad=True), ValueError, r"\[3\] requires a gradient"),
        (torch.zeros(3, device="meta"), ValueError, "on meta.*CPU"),
    ],
)
def test_a_bad_argument_is_explained(argument, error, words):
    with pytest.raises(error, match=words):
        compile_update(lambda x: x * 2)(argument)


def test_a_result_that_is_no_tensor_and_a_function_that_is_none():
    with pytest.raises(ValueError, match="returns a Normal"):
        compile_update(lambda x: torch.distributions.Normal(x, 1))(torch.zeros(3))
    with pytest.raises(TypeError, match="got a dict"):
        compile_update({})


def test_the_functions_own_error_is_raised_as_it_is():
    learner = Regression()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compile_update(learner.learn)(torch.zeros(2, 7), torch.zeros(2))


def test_a_learning_rate_that_is_set_inside_is_refused():
    class Annealing(Regression):
        def learn(self, x, y, rate):
            self.optimizer.param_groups[0]["lr"] = rate
            return super().learn(x, y)

    learner = Annealing()
    with pytest.raises(ValueError, match=r'(?s)changes ".*lr".*\["lr"\] = rate'):
        compile_update(learner.learn)(*data(), 0.5)
    assert learner.optimizer.param_groups[0]["lr"] == 0.01


@pytest.mark.compiled
class TestWithGraphs:
    def test_a_check_of_the_library_still_raises_its_own_error(self):
        loss = compile_update(lambda x, c: losses.clipped_policy_loss(x, x, x, clip_range=c))
        entropy = compile_update(lambda x: torch.distributions.Normal(x, x).entropy())
        pick = compile_update(lambda x, index: x.gather(0, index))
        x = torch.ones(2)
        for _ in range(compiled.FIRST_CHECKS + 1):
            loss(x, 0.2), entropy(x), pick(x, torch.tensor([1]))
        with pytest.raises(ValueError, match=r"clip_range is -1\.0"):
            loss(x, -1.0)
        with pytest.raises(ValueError, match="Expected parameter scale"):
            entropy(-x)
        with pytest.raises(RuntimeError, match="out of bounds"):
            pick(x, torch.tensor([-1]))

    def test_too_many_graphs_are_refused_with_their_cause(self, monkeypatch):
        monkeypatch.setattr(compiled, "MAX_GRAPHS", 2)
        scale = 1
        cases = {
            r"other shapes.*\[3\]": lambda f, i: f(torch.ones(i), 1.0),
            'read "scale"': lambda f, i: f(torch.ones(1), 1.0),
            "(?s)keeps changing.*math.exp": lambda f, i: f(torch.ones(1), float(i)),
        }
        for words, call in cases.items():
            function = compile_update(lambda x, y: x * scale * math.exp(y))  # noqa: B023
            with pytest.raises(ValueError, match=words):
                for i in (1, 2, 3):
                    scale = i if "scale" in words else 1
                    call(function, i)
            assert i == 3

    def test_an_operation_that_onnx_lacks_is_traced_to_its_line(self):
        def learn(x):
            y = x + 1
            return torch.erfinv(y)

        with pytest.raises(ValueError, match=r"(?s)ONNX cannot.*return torch\.erfinv"):
            compile_update(learn)(torch.ones(2))

    def test_a_wrong_gradient_is_found_however_small_and_late(self, monkeypatch, empty_cache):
        def wrong_above_100(grad, x, threshold):
            return grad * (x > threshold) * (1 + (x > 100))

        monkeypatch.setitem(
            DECOMPOSITIONS, torch.ops.aten.threshold_backward.default, wrong_above_100
        )
        monkeypatch.setattr(compiled, "CHECK_EVERY", 7)
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.Adam([weight])

        @compile_update
        def learn(x):
            (1e-9 * (weight * x).relu().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(7):
            learn(torch.ones(2))
        before = weight.clone()
        with pytest.raises(ValueError, match="different values for gradient 0"):
            learn(torch.full([2], 200.0))
        assert weight.equal(before)

    def test_a_relu_that_rounding_tips_is_no_difference(self, monkeypatch, empty_cache):
        def tipped(grad, x, threshold):
            return grad * (x >= threshold)

        monkeypatch.setitem(DECOMPOSITIONS, torch.ops.aten.threshold_backward.default, tipped)
        layer = nn.Linear(2, 1, bias=False)
        nn.init.ones_(layer.weight)
        compile_update(lambda x: layer(x).relu().sum().backward())(torch.tensor([[1.0, -1.0]]))
        assert layer.weight.grad.tolist() == [[1, -1]]


def test_batch_norm_is_refused_in_a_replay_of_padded_rows():
    class Normalising(Agent):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

        def forward(self, state, observation, agent_info):
            return {"value": self.norm(observation["frame"])}, state

    agent, batch = Normalising(), TemporalDictTensor({"frame": torch.randn(2, 3, 1)}, [3, 2])
    with pytest.raises(ValueError, match=r"batch norm\. Put that layer in eval mode"):
        compile_update(lambda batch: replay(agent, batch))(batch)
