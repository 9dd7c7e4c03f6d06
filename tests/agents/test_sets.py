"""`PadObservation`, and the encoder that reads its result as a set."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from hypothesis import given, settings
from hypothesis import strategies as st

from batchers import DictTensor, EpisodeBatcher, env_spaces, flatten_space
from batchers.agents import ActorCritic, evaluate, export_policy, load_policy
from batchers.wrappers import PadObservation
from tests.agents.probes import train
from tests.helpers import Counter, Does, close, counter

pytestmark = pytest.mark.usefixtures("elsewhere")
POINT, KIND = spaces.Box(2, 9, (2,)), spaces.Discrete(3, start=5)
ITEM = spaces.Dict(point=POINT, kind=KIND, bits=spaces.MultiBinary(2))
SPACES = [
    spaces.Sequence(POINT),
    spaces.Sequence(KIND, stack=True),
    spaces.Sequence(ITEM),
    spaces.Sequence(spaces.Tuple([POINT, spaces.MultiDiscrete([2, 3])]), stack=True),
    spaces.Graph(POINT, KIND),
    spaces.Graph(KIND, None),
]


def wrapper(space, max_length):
    return PadObservation(counter(observation_space=space)(), max_length)


def as_row(env, observation):
    """One padded observation, with the keys that an agent gets."""

    def flat(value, key):
        if not isinstance(value, dict | tuple):
            return {key: torch.as_tensor(value)[None]}
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for name, part in parts for k, v in flat(part, f"{key}/{name}").items()}

    padded = env.observation(observation)
    assert padded in env.observation_space
    return DictTensor(flat(padded, "frame"))


def stacked(space, items):
    out = gym.vector.utils.create_empty_array(space, len(items))
    return gym.vector.utils.concatenate(space, items, out) if items else out


def in_two_orders(space, n, rng):
    """One random set or graph of n items, and the same one shuffled."""
    space, order = copy.deepcopy(space), rng.permutation(n)
    item_space = space.node_space if isinstance(space, spaces.Graph) else space.feature_space
    item_space.seed(int(rng.integers(1000)))
    items = [item_space.sample() for _ in range(n)]
    both = items, [items[i] for i in order]
    if isinstance(space, spaces.Sequence):
        return [stacked(item_space, each) if space.stack else tuple(each) for each in both]
    links, edge_order = rng.integers(max(n, 1), size=(n, 2)), rng.permutation(n)
    edges = 5 + rng.integers(3, size=n) if space.edge_space else None
    nodes = [stacked(item_space, each) for each in both]
    shuffled = None if edges is None else edges[edge_order], order.argsort()[links][edge_order]
    return GraphInstance(nodes[0], edges, links), GraphInstance(nodes[1], *shuffled)


@pytest.mark.parametrize("part", SPACES, ids=str)
@settings(max_examples=8)
@given(n=st.integers(0, 5), extra=st.integers(1, 4), seed=st.integers(0, 99))
def test_padding_and_order_change_nothing_but_the_items_do(part, n, extra, seed):
    space, rng = spaces.Dict(set=part, other=POINT), np.random.default_rng(seed)
    tight, loose = wrapper(space, max(n, 1)), wrapper(space, n + extra)
    agent, other = (ActorCritic(env.observation_space, KIND) for env in (tight, loose))
    other.load_state_dict(agent.state_dict())
    plain, shuffled, larger = (
        {"set": each, "other": POINT.low}
        for each in [*in_two_orders(part, n, rng), in_two_orders(part, n + 1, rng)[0]]
    )
    value, row = agent.values(as_row(tight, plain)), as_row(loose, shuffled)
    close(other.values(row), value)
    loose.observation_space.seed(seed)
    for key, leaf in flatten_space(loose.observation_space, "frame").items():
        if key.startswith("frame/set/") and "mask" not in key:  # any padding that the space allows
            row[key][0, n:] = torch.as_tensor(leaf.sample()[n:])
    close(other.values(row), value)
    assert (other.values(as_row(loose, larger)) - value).abs() > 1e-4


def test_a_sequence_and_a_graph_are_padded_as_documented():
    env = wrapper(spaces.Tuple([spaces.Sequence(KIND), spaces.Graph(POINT, KIND)]), 3)
    graph = GraphInstance(np.array([[3, 4], [5, 6]]), np.array([7]), np.array([[1, 0]]))
    row = as_row(env, ([7, 6], graph))
    assert {key: values[0].tolist() for key, values in row.items()} == {
        "frame/0/items": [7, 6, 5],
        "frame/0/mask": [True, True, False],
        "frame/1/nodes": [[3, 4], [5, 6], [2, 2]],
        "frame/1/node_mask": [True, True, False],
        "frame/1/edges": [7, 5, 5],
        "frame/1/edge_links": [[1, 0], [0, 0], [0, 0]],
        "frame/1/edge_mask": [True, False, False],
    }
    lonely = as_row(env, ((), GraphInstance(graph.nodes, None, None)))
    assert not lonely["frame/0/mask"].any() and not lonely["frame/1/edge_mask"].any()


def test_the_encoder_sees_which_nodes_an_edge_links():
    env = wrapper(spaces.Graph(KIND, None), 3)
    agent, nodes = ActorCritic(env.observation_space, KIND), np.array([5, 6, 7])
    rows = (as_row(env, GraphInstance(nodes, None, [link])) for link in ([0, 1], [0, 2], [1, 0]))
    assert len({round(agent.values(row).item(), 4) for row in rows}) == 3


class Largest(Counter):
    """One step, with one to six numbers. The action that says whether one exceeds 7 pays 1."""

    observation_space = spaces.Sequence(spaces.Box(1, 9, (1,)), stack=True)

    def on_reset(self):
        self.numbers = self.np_random.choice([1.0, 3, 5, 9], (self.np_random.integers(1, 7), 1))

    def frame(self):
        return self.numbers

    def step(self, action):
        return self.numbers, float(action == (self.numbers.max() > 7)), True, False, {}


def padded(max_length):
    return [["batchers.wrappers:PadObservation", {"max_length": max_length}]]


def test_the_statistics_leave_the_padding_out():
    def make():
        return PadObservation(Largest(), 50)

    agent = ActorCritic(*env_spaces(make))
    with EpisodeBatcher(agent, make, n_workers=0) as batcher:
        agent.observe(batch := batcher.collect(10))
    real, state = batch["frame/items"][batch["frame/mask"]], agent.state_dict()
    assert state["actor.encoders.0.item_encoders.0.0.count"] == len(real)
    close(state["actor.encoders.0.item_encoders.0.0.mean"], real.mean(0))


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_trainer_learns_from_a_set_and_plays_with_other_padding(algorithm):
    folder = train(algorithm, Largest, wrappers=padded(6), steps=1000, learning_rate=3e-3)
    assert evaluate(folder, 30, n_workers=0, wrappers=padded(9))["mean_return"] == 1


class Graphs(Counter):
    observation_space = spaces.Dict(graph=spaces.Graph(POINT, KIND), list=spaces.Sequence(ITEM))

    def frame(self):
        n, parts = self.np_random.integers(4), self.observation_space.items()
        return {name: in_two_orders(part, n, self.np_random)[0] for name, part in parts}


@pytest.mark.compiled
def test_sets_and_graphs_compile_and_export():
    folder = train("ppo", Graphs, wrappers=padded(3), steps=100, compile=True)
    assert export_policy(folder).is_file()
    assert load_policy(folder).predict(PadObservation(Graphs(), 3).reset()[0])[0] in (0, 1)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (SPACES[0], [POINT.low] * 3, '"frame/x" has 3 items, but max_length is 2'),
        (SPACES[0], [[1, 2, 3]], r"shape \[1, 3\].*\['n', 2\]"),
        (SPACES[1], [5.5], "dtype float64"),
        (SPACES[2], {"point": [POINT.low], "kind": [], "bits": []}, "have the lengths"),
        (SPACES[5], GraphInstance([5, 5, 5], None, None), "3 nodes, but max_length is 2"),
        (SPACES[5], GraphInstance([5], None, [[0, 0]] * 3), "3 edge_links, but max_length is 2"),
        (SPACES[5], GraphInstance([5], None, [[0, 1]]), "1 nodes, but edge_links from 0 to 1"),
        (SPACES[4], GraphInstance([POINT.low], None, [[0, 0]]), "0 edges, but 1 edge_links"),
        (spaces.Sequence(spaces.Sequence(KIND)), None, 'items of "frame/x" must have a fixed'),
        (spaces.Sequence(spaces.Text(4)), None, 'items of "frame/x" must have a fixed'),
    ],
)
def test_what_cannot_be_padded_is_named(space, value, message):
    with pytest.raises(ValueError, match=message):
        wrapper(spaces.Dict(x=space), 2).observation({"x": value})


@pytest.mark.parametrize("space", [SPACES[0], SPACES[4]])
def test_a_batcher_that_refuses_the_space_names_the_wrapper(space):
    with pytest.raises(ValueError, match=r"batchers\.wrappers\.PadObservation"):
        EpisodeBatcher(Does(), counter(observation_space=space), n_workers=0).collect(1)
