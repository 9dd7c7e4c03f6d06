"""After `update`, the workers' agent acts like the caller's, or `update` raises."""

import argparse
import copy
import dataclasses
import enum
import types
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from batchers import Agent, SegmentBatcher, replay
from tests.helpers import Counter, Does, fails_at

WORKERS = [{"n_workers": 0}, {"backend": "thread"}, {"backend": "process"}]


class Indirect(Agent):
    """Outputs one number, which it reaches in a way that `state_dict` does not see."""

    def __init__(self, how):
        super().__init__()
        self.how, self.net = how, nn.Linear(2, 3)
        self.register_buffer("kept", torch.zeros(3), persistent=False)
        self.plain, self.view = torch.zeros(3), self.net.weight.detach().t()
        self.listed, loose, net = [nn.Linear(2, 3)], nn.Linear(2, 3), self.net
        self.closure = lambda: self.net.bias
        self.default = lambda net=net: net.bias
        self.helper = types.SimpleNamespace(mean=torch.zeros(3), array=np.zeros(2))
        self.table = {"loose": lambda: loose.bias}

    def source(self):
        if self.how in ("closure", "default"):
            return getattr(self, self.how)()
        if self.how == "helper":
            return self.helper.mean
        if self.how == "loose":
            return self.table["loose"]()
        return self.listed[0].bias if self.how == "listed" else getattr(self, self.how)

    def forward(self, state, observation, agent_info):
        zeros = torch.zeros_like(observation["reward"])
        return {"action": zeros.long(), "number": zeros + self.source().mean()}, state


def played(batcher):
    return batcher.collect()["number"].unique().tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "how", ["closure", "default", "kept", "plain", "view", "listed", "loose", "helper"]
)
def test_workers_play_the_last_update_however_the_agent_reaches_a_tensor(how, workers):
    agent = Indirect(how)
    agent.source().data.fill_(1)
    with SegmentBatcher(agent, Counter, n_envs=2, n_timesteps=1, **workers) as batcher:
        agent.source().data.fill_(2)
        assert played(batcher) == [1]
        for value in (2, 1, 1, 4):
            agent.source().data.fill_(value)
            batcher.update(agent.state_dict())
            agent.source().data.fill_(3)
            assert played(batcher) == [value]


def test_a_view_follows_the_weights_of_another_agent():
    other = Indirect("view")
    other.net.weight.data.fill_(5)
    with SegmentBatcher(Indirect("view"), Counter, n_envs=1, n_timesteps=1, n_workers=0) as batcher:
        batcher.update(other.state_dict())
        assert played(batcher) == [5]


def test_an_unsaved_buffer_that_only_the_worker_changes_is_left_alone():
    class Counts(Indirect):
        def source(self):
            return self.kept.add_(1)

    agent = Counts("kept")
    with SegmentBatcher(agent, Counter, n_envs=1, n_timesteps=1, n_workers=0) as batcher:
        assert played(batcher) == [1]
        batcher.update(agent.state_dict())
        assert played(batcher) == [2]


@pytest.mark.compiled
def test_a_compiled_agent_follows_a_buffer_and_raises_if_a_graph_constant_changes():
    class Buffered(Does):
        def forward(self, state, observation, agent_info):
            zeros = torch.zeros_like(observation["reward"])
            return {"action": zeros.long(), "number": zeros + self.kept + self.plain}, state

    agent = Buffered()
    agent.register_buffer("kept", torch.ones(1), persistent=False)
    agent.plain = torch.zeros(1)
    with SegmentBatcher(agent, Counter, n_envs=2, n_timesteps=1, compile=True) as batcher:
        assert played(batcher) == [1]
        agent.kept = torch.tensor([2.0])
        batcher.update(agent.state_dict())
        assert played(batcher) == [2]
        agent.plain += 1
        with pytest.raises(ValueError, match=r'"plain" changes.*register_buffer'):
            batcher.update(agent.state_dict())


class Mode(enum.Enum):
    SOFT, HARD = "soft", "hard"


@dataclasses.dataclass(frozen=True)
class Config:
    epsilon: float = 1.0
    mode: Mode = Mode.SOFT


@dataclasses.dataclass(slots=True)
class Slotted:
    epsilon: float = 1.0


class Pair(NamedTuple):
    low: float
    high: float


class Reads(Agent):
    """Outputs `read(self)`, and holds a 1 in each of the places where users keep settings."""

    inherited = 1

    def __init__(self, read=lambda self: self.epsilon):
        super().__init__()
        self.read, self.epsilon, self.whole, self.flag, self.limit = read, 1.0, 1, True, None
        self.net = nn.Sequential(nn.Linear(1, 1), nn.Dropout(1.0), nn.ReLU())
        self.spare = nn.Linear(1, 1)
        self.config, self.slotted, self.pair = Config(), Slotted(), Pair(0, 1)
        self.table, self.listed = {"a": {3: 1}}, [0, (1, 2)]
        self.long, self.args = [1] * 1000, argparse.Namespace(epsilon=1)
        self.array = self.first_array = np.ones(3)
        self.moments = gym.wrappers.utils.RunningMeanStd(shape=(2,))
        self.name, self.tags, self.activation = "soft", {"a"}, torch.relu
        self.scaled, self.rng = scaled_by(1), np.random.default_rng(0)
        self.space = gym.spaces.Box(0, 1, (2,))

    def forward(self, state, observation, agent_info):
        zeros = torch.zeros_like(observation["reward"])
        return {"action": zeros.long(), "number": zeros + self.read(self)}, state


def scaled_by(factor):
    return lambda x: factor * x


def one_step(agent, env=Counter, **settings):
    settings = settings or {"n_workers": 0}
    return SegmentBatcher(agent, env, n_envs=2, n_timesteps=1, **settings)


CARRIED = {  # a change, and the expression that reads it
    "agent.epsilon = 0.25": "self.epsilon",
    "agent.whole = 0.25": "self.whole",
    "agent.whole = np.float32(0.25)": "self.whole",
    "agent.epsilon = torch.tensor(0.5, requires_grad=True) / 2": "self.epsilon",
    "agent.flag = False": "1 if self.flag is True else 0.25",
    "agent.limit = 0.25": "self.limit or 1",
    "agent.inherited = 0.25": "self.inherited",
    "agent.net[1].p = 0.25": "self.net[1].p",
    "agent.config = Config(0.25)": "self.config.epsilon",
    "agent.slotted.epsilon = 0.25": "self.slotted.epsilon",
    "agent.pair = Pair(0, 0.25)": "self.pair.high",
    "agent.table['a'][3] = 0.25": "self.table['a'][3]",
    "agent.listed[1] = (0.25, 2)": "self.listed[1][0]",
    "agent.long[900] = 0.25": "self.long[900]",
    "agent.args.epsilon = 0.25": "self.args.epsilon",
    "agent.array[1] = 0.25": "self.first_array[1]",
    "agent.array = np.full(3, 0.25)": "self.array[1] * self.first_array[1]",
    "agent.moments.var = np.full(2, 0.25)": "self.moments.var[0]",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("given", ["state_dict", "agent", "another agent"])
@pytest.mark.parametrize("change", CARRIED)
def test_update_carries_a_number_wherever_the_agent_keeps_it(change, given):
    read = eval(f"lambda self: {CARRIED[change]}")
    agent = Reads(read)
    with one_step(agent) as batcher:
        agent = Reads(read) if given == "another agent" else agent
        exec(change)
        assert played(batcher) == [1]
        batcher.update(agent.state_dict() if given == "state_dict" else agent)
        assert played(batcher) == [0.25]


@pytest.mark.parametrize("workers", WORKERS)
def test_changes_arrive_in_order_with_the_weights_and_can_be_undone(workers):
    agent = Reads(lambda self: self.whole + self.big[-1] + self.spare.bias)
    agent.big = np.zeros(100_000)  # large enough that the weight memory has to grow
    agent.spare.bias.data.zero_()
    with one_step(agent, max_pending=4, **workers) as batcher:
        for numbers in ([(2, 0, 10), (3, 0, 20), (1, 0, 30)], [(0.5, 100, 40), (1, 0, 50)]) * 2:
            for agent.whole, agent.big[-1], agent.spare.bias.data[0] in numbers:
                batcher.update(agent.state_dict())
                batcher.execute()
            found = [batcher.get()["number"].unique().item() for _ in numbers]
            assert found == list(map(sum, numbers))


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_replacement_worker_gets_every_change_so_far(backend):
    agent = Reads(lambda self: self.epsilon + self.whole)
    env = fails_at("step", lambda: 1 / 0)
    with one_step(agent, env, max_restarts=1, backend=backend) as batcher:
        for name in ("epsilon", "whole"):
            setattr(agent, name, 5)
            batcher.update(agent)
            batcher.collect(env_info={"doomed": [False, True]})
        with pytest.warns(RuntimeWarning, match="Restart 1"):
            assert played(batcher) == [10]


REFUSED = {
    "agent.name = 'hard'": "name",
    "agent.config = Config(mode=Mode.HARD)": "config.mode",
    "agent.net[2] = nn.Tanh()": "net.2",
    "agent.spare = agent.net[0]": "net.0",
    "agent.spare = nn.Linear(1, 2)": "spare.weight",
    "agent.net.register_forward_hook(lambda *_: None)": "net",
    "agent.activation = torch.tanh": "activation",
    "agent.read = lambda self: 2": "read",
    "agent.scaled = scaled_by(2)": "scaled",
    "agent.forward = lambda *_: None": "forward",
    "agent.bonus = 1": "bonus",
    "agent.register_buffer('bonus', torch.ones(1))": "bonus",
    "del agent.whole": "whole",
    "agent.table['b'] = 1": "table.b",
    "agent.listed.append(1)": "listed",
    "agent.tags.add('b')": "tags",
    "agent.array = np.ones(4)": "array",
    "agent.epsilon = torch.ones(2)": "epsilon",
    "agent.limit = np.ones(2)": "limit",
    "agent.rng = np.random.default_rng(1)": "rng",
    "agent.space = gym.spaces.Box(0, 2, (2,))": "space",
}


@pytest.mark.parametrize("change", REFUSED)
def test_any_other_change_is_refused_each_time_and_nothing_is_copied(change):
    agent = Reads()
    with one_step(agent) as batcher:
        agent.epsilon = 2
        exec(change)
        replay(Does(), batcher.collect())
        for _ in range(2):
            with pytest.raises(ValueError, match=f'"{REFUSED[change]}" .*agent_info'):
                batcher.update(agent.state_dict())
        assert batcher.policy_version == 0 and played(batcher) == [1]


def test_a_replay_does_not_hide_a_change_and_a_refused_one_can_be_undone():
    agent = Reads()
    with one_step(agent) as batcher:
        agent.name, agent.epsilon = "hard", 2
        replay(agent, batcher.collect())
        with pytest.raises(ValueError, match="from 'soft' to 'hard'"):
            batcher.update(agent)
        agent.name = "soft"
        batcher.update(agent)
        assert played(batcher) == [2]


def test_changes_that_do_not_affect_the_workers_are_allowed():
    agent = Reads(lambda self: self.spare.bias + self.training)
    agent.lstm, agent.optimizer = nn.LSTM(1, 1), None
    agent.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with one_step(agent) as batcher:
        agent.spare = nn.Linear(1, 1)  # a layer of the same kind, whose weights are carried
        agent.spare.bias.data.fill_(3)
        agent.optimizer = torch.optim.Adam(agent.parameters())
        agent.space.sample(), agent.rng.random(), agent.double().float().eval().train()
        for source in (agent, copy.deepcopy(agent), agent.state_dict()):
            batcher.update(source)
            assert played(batcher) == [3]


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache, self.sizes, self.mask = {}, [], None

    def forward(self, x):
        cache = self.cache
        cache[len(x)] = torch.ones(len(x))
        self.sizes.append(len(x))
        self.keep(x)
        return x

    def keep(self, x):
        self.last, self.mask, self.note = x, x > 0, f"{len(x)} rows"


class Busy(Reads):
    """Counts its steps, fills caches, keeps its last output, and learns a mean in train mode."""

    def __init__(self, read=lambda self: self.steps):
        super().__init__(read)
        self.steps, self.mean, self.part = 0, 0.0, Remembers()

    def forward(self, state, observation, agent_info):
        self.steps += 1
        if self.training:
            self.mean += 0.5
        self.part(observation["reward"] * self.spare.bias)
        return super().forward(state, observation, agent_info)


@pytest.mark.parametrize("call", ["replay", "agent", "part", "another agent"])
def test_what_forward_changes_in_the_learner_is_never_refused(call):
    agent = Busy()
    with one_step(agent) as batcher:
        learner = Busy() if call == "another agent" else agent
        for rows in (2, 1, 2):
            batch = batcher.collect()[:rows]
            if call == "agent":
                agent({}, batch.valid_steps(), {})
            elif call == "part":
                agent.part(torch.ones(rows))
            else:
                replay(learner, batch)
            batcher.update(learner)
        assert batcher.policy_version == 3


def test_a_worker_keeps_its_own_count_until_the_caller_sets_it():
    agent = Busy()
    with one_step(agent) as batcher:
        for expected in (1, 2, 3, 102, 103):
            batch = batcher.collect()
            assert batch["number"].unique().item() == expected
            if expected == 3:
                agent.steps = 100
            for _ in range(1 if expected == 3 else 5):
                replay(agent, batch)
            batcher.update(agent.state_dict())


def test_what_only_the_learners_forward_changes_is_carried():
    agent = Busy(lambda self: self.mean)
    with one_step(agent) as batcher:
        for expected in (0, 0.5, 1):
            batch = batcher.collect()
            assert batch["number"].unique().item() == expected
            replay(agent, batch)
            batcher.update(agent.state_dict())


def test_the_caller_can_clear_a_cache():
    class Caches(Reads):
        def forward(self, *inputs):
            if self.limit is None:
                self.limit = torch.full([2], self.epsilon)
            return super().forward(*inputs)

    agent = Caches(lambda self: self.limit[0])
    with one_step(agent) as batcher:
        replay(agent, batcher.collect())
        batcher.update(agent)
        agent.epsilon, agent.limit = 2.0, None
        batcher.update(agent)
        assert played(batcher) == [2]


@pytest.mark.parametrize("change", ["agent.whole = 2", "agent.array[0] = 2", "agent.flag = False"])
def test_a_change_that_a_graph_would_not_follow_is_refused(change):
    agent = Reads()
    with one_step(agent, n_workers=0, compile=True) as batcher:
        exec(change)
        with pytest.raises(ValueError, match=r"compiled graph would keep.*agent_info"):
            batcher.update(agent)


OUTSIDE = nn.Linear(1, 1)
SETTINGS = types.SimpleNamespace(epsilon=1, learning_rate=1)
SCALE, CALLS = 1, 0


def scale():
    global CALLS
    CALLS += 1
    return SCALE


class Reaches(Reads):
    LEVELS = (1,)

    def forward(self, state, observation, agent_info):
        self.epsilon = OUTSIDE.bias * SETTINGS.epsilon * scale() * Reaches.LEVELS[0]
        return super().forward(state, observation, agent_info)


@pytest.mark.parametrize("name", ["OUTSIDE.bias", "SETTINGS.epsilon", "SCALE", "Reaches.LEVELS"])
def test_a_global_variable_that_the_agent_reads_may_not_change(name, monkeypatch):
    agent = Reaches()
    with one_step(agent) as batcher:
        batcher.collect()
        monkeypatch.setattr(SETTINGS, "learning_rate", 2)
        batcher.update(agent)
        if name == "OUTSIDE.bias":
            OUTSIDE.bias.data += 1
        else:
            monkeypatch.setattr(f"{__name__}.{name}", (2,) if name == "Reaches.LEVELS" else 2)
        with pytest.raises(ValueError, match=f'{name}(.0)?", which has changed.*agent_info'):
            batcher.update(agent)


def test_a_variable_of_an_enclosing_function_may_not_change():
    epsilon = 1
    agent = Reads(lambda self: epsilon)
    with one_step(agent) as batcher:
        epsilon = 2
        with pytest.raises(ValueError, match=r'epsilon", which has changed.*agent_info'):
            batcher.update(agent)
