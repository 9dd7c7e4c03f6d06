"""The user's network stays as it was given, through training, resuming, evaluation and export."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from batchers import DictTensor, env_spaces, read_runs
from batchers.agents import (
    ActorCritic,
    evaluate,
    export_policy,
    load_agent,
    load_policy,
    resume,
)
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.runs.attributes import module_attributes
from tests.agents import encoder_zoo as zoo
from tests.agents.probes import SMALL, config, train
from tests.agents.test_resume import assert_same, assert_same_run

pytestmark = pytest.mark.usefixtures("elsewhere")


def env_of(algorithm):
    return "Pendulum-v1" if algorithm in ("ddpg", "td3", "sac") else "CartPole-v1"


def encoder_of(agent):
    return next(m for m in agent.modules() if type(m).__module__ == zoo.__name__)


def stopped_and_resumed(algorithm, **settings):
    """A run's first weights, and its folder after it has been stopped halfway and resumed."""

    def on_log(step, row, agent):
        return step < 100

    own = config(algorithm, env_of(algorithm), steps=150, **settings)
    frozen = config(algorithm, env_of(algorithm), steps=1, **settings | {"learning_rate": 0})
    first = encoder_of(load_agent(ALGORITHMS[algorithm].train(frozen))).state_dict()
    return first, resume(ALGORITHMS[algorithm].train(own, on_log=on_log))


@pytest.mark.parametrize("algorithm", SMALL)
@pytest.mark.course
def test_every_kind_of_layer_trains_resumes_and_evaluates(algorithm):
    first, folder = stopped_and_resumed(algorithm, encoder=zoo.Everything)
    assert_same_run(folder, train(algorithm, env_of(algorithm), steps=150, encoder=zoo.Everything))
    last = encoder_of(load_agent(folder)).state_dict()
    changed = {key.removeprefix("parts.") for key in last if not last[key].equal(first[key])}
    fixed = ("Frozen.fixed", "Frozen.unused", "Frozen.index", "AllFrozen", "Pretrained.fixed")
    assert not [key for key in changed if key.startswith((*fixed, "Pretrained.kept.running"))]
    assert {"Frozen.layer.weight", "Regularised.norm.running_mean", "Shared.first.weight"} < changed
    assert (last["parts.Pretrained.fixed.running_mean"] == 3).all()
    assert evaluate(folder, 1, n_workers=0)["mean_length"] > 5


@pytest.mark.compiled
@pytest.mark.parametrize("algorithm", SMALL)
def test_every_kind_of_layer_is_exported(algorithm):
    import onnxruntime

    folder = train(algorithm, env_of(algorithm), steps=150, encoder=zoo.Everything)
    session = onnxruntime.InferenceSession(export_policy(folder))
    frames = np.random.default_rng(0).normal(size=(8, *env_spaces(env_of(algorithm))[0].shape))
    (actions,) = session.run(["action"], {"frame": frames.astype(np.float32)})
    policy = load_policy(folder)
    np.testing.assert_allclose(actions, [policy.predict(f)[0] for f in frames], atol=1e-4)


@pytest.mark.parametrize("algorithm", ["ppo", "trpo", "sac"])
def test_a_wholly_frozen_and_shared_encoder_trains(algorithm):
    first, folder = stopped_and_resumed(algorithm, encoder=zoo.AllFrozen, share_encoder=True)
    assert_same(encoder_of(load_agent(folder)).state_dict(), first)


def test_a_ratio_and_a_kl_compare_the_same_network():
    folder = train("ppo", "CartPole-v1", steps=144, encoder=zoo.Regularised, learning_rate=0)
    assert read_runs(folder).query("name == 'train/approx_kl'")["value"].max() < 1e-12
    folder = train("trpo", "CartPole-v1", steps=480, encoder=zoo.Regularised, target_kl=1e-4)
    assert read_runs(folder).query("name == 'train/kl'")["value"].between(1e-5, 1e-4).all()


@pytest.mark.parametrize("checkpoint", ["last", "best"])
def test_what_an_encoder_holds_outside_its_state_dict_is_saved(checkpoint):
    trained, observation = [], DictTensor({"frame": torch.randn(3, 4)})
    own = config("dqn", "CartPole-v1", steps=48, encoder=zoo.RandomConstants, eval_episodes=1)
    folder = ALGORITHMS["dqn"].train(own, on_log=lambda *given: trained.append(given[2]))
    expected = encoder_of(trained[0])(observation)
    assert encoder_of(load_agent(folder, checkpoint))(observation).equal(expected)
    before, after = (
        module_attributes(load_agent(f), set()) for f in map(resume, [folder] * 2, [48, 96])
    )
    assert_same(after, before)


@pytest.mark.parametrize(
    ("encoder", "name"), [(zoo.InADict, "InADict.layers.top"), (zoo.InAClosure, "features.top")]
)
def test_a_layer_that_no_optimizer_would_find_is_refused(encoder, name, tmp_path):
    with pytest.raises(ValueError, match=f"{name}.*nn.ModuleDict"):
        train("ppo", "CartPole-v1", encoder=encoder)
    assert not list(tmp_path.iterdir())


def test_loading_only_the_heads_changes_only_the_heads():
    agent, other = (ActorCritic(*env_spaces("CartPole-v1")) for _ in range(2))
    heads = {key: value for key, value in other.state_dict().items() if key.startswith("heads")}
    expected = {key: value.clone() for key, value in agent.state_dict().items()} | heads
    agent.load_state_dict(heads, strict=False)
    assert_same(dict(agent.state_dict()), expected)


@pytest.mark.parametrize(
    "shape", [(7, 6, 5), (7, 6, 3), (10, 10, 4), (3, 8, 9), (4, 84, 84), (50, 41, 3), (45, 38, 12)]
)
def test_every_number_of_an_observation_reaches_the_policy(shape):
    agent = ActorCritic(gym.spaces.Box(0, 1, shape), gym.spaces.Discrete(2))
    frame = torch.rand(16, *shape, requires_grad=True)
    agent.policy({"frame": frame})["logits"][:, 0].sum().backward()
    assert frame.grad.abs().sum(0).all()
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in agent.modules())
    assert has_convolutions == (shape != (7, 6, 5))


def test_a_large_shape_that_leaves_its_sides_open_is_refused():
    with pytest.raises(ValueError, match=r"\[40, 50, 60\].*--image-layout"):
        ActorCritic(gym.spaces.Box(0, 1, (40, 50, 60)), gym.spaces.Discrete(2))


@pytest.mark.course
def test_a_pretrained_resnet_keeps_all_but_its_last_block():
    pytest.importorskip("huggingface_hub")
    pretrained = zoo.ResNet(None).state_dict()
    settings = {"encoder": zoo.ResNet, "share_encoder": True, "n_epochs": 1, "learning_rate": 1e-4}
    folder = resume(train("ppo", "tests/Lamp-v0", steps=48, **settings), 96)
    last = encoder_of(load_agent(folder)).state_dict()
    changed = {key for key in last if not last[key].equal(pretrained[key])}
    assert changed and all("layer4.1." in key and "running" not in key for key in changed)
    assert evaluate(folder, 4, n_workers=0)["mean_length"] == 1
    assert export_policy(folder).stat().st_size > 40e6
