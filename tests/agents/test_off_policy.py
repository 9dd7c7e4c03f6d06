"""The agents and losses of DQN, DDPG and Distillation Policy Optimization, by hand."""

import math

import pytest
import torch
from torch import nn

from batchers import DictTensor, NStep, SegmentBatcher, env_spaces, read_runs
from batchers.agents import DeterministicAgent, QAgent, ddpg, dpo, dqn, impala, resume, td3
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.networks import (
    Critic,
    adam,
    gradient_step,
    minibatches,
    polyak_update,
    target_of,
    updates_due,
)
from batchers.agents.runs import Task
from batchers.returns import td_target
from tests.agents.probes import BOX, SMALL, Aim, Forbidden, config, play, train
from tests.agents.test_resume import assert_same_run, saved
from tests.helpers import Counter, close, counter, spoiled, steps


def constant(layers, outputs):
    layers[-1].weight.data.zero_()
    layers[-1].bias.data.copy_(torch.tensor(outputs))


def reached(module):
    """The children of `module` that have a gradient."""
    return {name.partition(".")[0] for name, p in module.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(("double", "first_target"), [(False, 4.5), (True, 2.7)])
def test_dqn_neither_takes_nor_values_an_illegal_action(double, first_target):
    agent, target = (QAgent(*env_spaces(Forbidden)) for _ in range(2))
    constant(agent.layers, [1.0, 2, 1e9])
    constant(target.layers, [5.0, 3, 1e9])
    request = {"agent_info": {"epsilon": 1.0, "stochastic": False}, "info_keys": ["action_mask"]}
    sample = NStep(1, 0.9).push(play(agent, Forbidden, 1, **request))
    q, y = dqn.q_and_target(agent, target, sample, double)
    assert sample["action"].tolist() == [7, 6] and q.tolist() == [1e9, 2]
    close(y, [2 + first_target, 1])
    assert q.requires_grad and not y.requires_grad


def test_exploration_schedules():
    settings = dqn.Config("", steps=1000, n_envs=2, exploration_final_eps=0.2)
    close(torch.stack([dqn.epsilon_at(k, settings) for k in (0, 100, 999)]).T[1], [1, 0.6, 0.2])
    close(dqn.epsilon_at(5, dqn.Config("", n_envs=2, epsilon_ladder=True)), [0.4, 0.4**8])
    settings = ddpg.Config("", sigma=0.5, final_sigma=0.0, sigma_steps=4000)
    assert [ddpg.exploration_at(k, settings) for k in (0, 2000)] == [
        {"sigma": 0.5, "uniform": True},
        {"sigma": 0.25, "uniform": False},
    ]
    with pytest.raises(ValueError, match="does nothing without final_sigma"):
        ddpg.Config("", sigma_steps=4000)


def test_ddpg_stores_the_clipped_action_that_was_done():
    steps = play(DeterministicAgent(*env_spaces(Aim)), Aim, 30, agent_info={"sigma": 2.0})
    assert (steps["unit_action"].min(), steps["unit_action"].max()) == (-1, 1)
    close(steps["action"], 3.5 + 1.5 * steps["unit_action"])
    close(steps["_last_action"], steps["action"])


def test_drifting_noise_starts_from_zero_with_each_episode():
    env = counter(30, action_space=BOX)
    agent = DeterministicAgent(*env_spaces(env), noise="ornstein-uhlenbeck")
    constant(agent.layers, [0.0, 0])
    noise = play(agent, env, 40, agent_info={"sigma": 0.1})["unit_action"]
    assert noise[:, 0].std() == pytest.approx(0.1, rel=0.2)
    assert noise[:, 20:].std() == pytest.approx(0.19, rel=0.2)


def test_ddpgs_policy_loss_leaves_the_critic_alone_and_its_critic_loss_the_policy():
    frames, actions = env_spaces(Aim)
    agent = DeterministicAgent(frames, actions, 8)
    both = nn.ModuleDict({"a": agent, "c": Critic(frames, agent)})
    sample = NStep(1, 0.9).push(play(both["a"], Aim))
    gradient_step(adam(both["a"], 0.1), ddpg.policy_loss(both["a"], both["c"], sample))
    assert reached(both) == {"a"}
    both.zero_grad()
    ddpg.critic_loss(both["c"], both["a"], both["c"], sample).backward()
    assert reached(both) == {"c"}


@pytest.mark.parametrize(("limit", "moved"), [(1.0, [-0.6, -0.8, 0]), (9.0, [-3, -4, 0])])
def test_a_gradient_is_clipped_as_a_whole_and_never_scaled_up(limit, moved):
    a, b, unused = weights = [nn.Parameter(torch.zeros(())) for _ in range(3)]
    gradient_step(torch.optim.SGD(weights, lr=1.0), 3 * a + 4 * b, limit)
    close(torch.stack([a, b, unused]), moved)


def test_a_target_follows_by_its_share():
    network = nn.Linear(1, 1)
    target, before = target_of(network), network.weight.item()
    network.weight.data += 1
    polyak_update(target, network, 0.25)
    close(target.weight, [[before + 0.25]])


def test_updates_depend_on_the_steps_alone_and_minibatches_cover_each_epoch():
    assert [n for step in range(0, 70, 7) for n in updates_due(step, 7, 0.3, 20)] == [*range(15)]
    steps = play(QAgent(*env_spaces(Counter)), counter(7), 1).valid_steps()
    parts = [part["frame"][:, 1] for part in minibatches(steps, 3, 2)]
    assert [len(part) for part in parts] == [3, 2, 2] * 2
    assert torch.cat(parts).view(2, 7).sort().values.tolist() == [[*range(7)]] * 2


def learner_and_batch(space=BOX, terminates=True, **settings):
    env = counter(3, terminates, action_space=space)
    settings = config("dpo", env, gamma=0.9, **settings)
    learner = dpo.Networks(settings, Task(settings))
    return learner, play(learner.agent, env, env_info={"length": [3, 1, 2]})


@pytest.mark.parametrize("space", [BOX, Counter.action_space])
@pytest.mark.parametrize("name", ["ppo", "a2c", "trpo"])
def test_each_of_dpos_losses_reaches_its_own_network_and_ignores_the_padding(space, name):
    learner, batch = learner_and_batch(space, learner=name)
    targets = []
    for version in (batch, spoiled(batch, math.nan)):
        torch.manual_seed(0)
        targets.append(dict(learner.with_targets(version)))
    torch.testing.assert_close(*targets)
    sample, steps = NStep(1, 0.9).push(batch), learner.with_targets(batch)
    for loss, own in [
        (learner.replay_loss(sample), "critic"),
        (learner.rollout_loss(steps), "critic"),
        (learner.baseline_loss(sample), "residual"),
        (learner.off_policy_loss(sample), "agent"),
        (learner.on_policy_loss(steps), "agent"),
    ]:
        learner.zero_grad()
        loss.backward()
        assert reached(learner) == {own}


@pytest.mark.parametrize("terminates", [True, False])
def test_the_final_observation_matters_to_a_target_only_after_a_time_limit(terminates):
    learner, batch = learner_and_batch(terminates=terminates)
    critic = Critic(
        Counter.observation_space, DeterministicAgent(Counter.observation_space, BOX, 8)
    )
    agent = QAgent(*env_spaces(Counter))

    def targets():
        torch.manual_seed(0)
        sample = NStep(2, 0.9).push(batch)
        return (
            learner.with_targets(batch)["returns"],
            td_target(sample, critic(sample.strip_prefix("_"), sample["choice"])),
            dqn.q_and_target(agent, agent, sample | {"action": 0 * sample["_done"]}, True)[1],
        )

    before = targets()
    batch["_frame"][batch["_done"]] = -5
    assert [a.equal(b) for a, b in zip(before, targets(), strict=True)] == [terminates] * 3


def test_dpos_replay_loss_by_hand():
    learner, batch = learner_and_batch(terminates=False)
    for critic, std in [(learner.critic, 1.5), (learner.target, 1)]:
        constant(critic.network.layers, [2, math.log(math.expm1(std - 1e-3))])
    close(learner.replay_loss(NStep(1, 0.9).push(batch)), 0.333048)


def test_the_baseline_averages_q_over_actions_on_the_scale_of_the_stored_ones():
    learner, batch = learner_and_batch(n_actions=3000)
    steps = batch.valid_steps()
    close(steps["action"], 2 + 3 * steps["choice"])
    constant(learner.agent.layers, [0.0] * 4)  # a symmetric Beta
    constant(learner.residual.layers, [0.0])
    constant(learner.critic.network.layers, [7.0, 0])
    close(learner.baseline(steps), [7] * 6)
    learner.critic.network.layers.forward = lambda x: x[..., -2:]  # Q is the action, centred
    close(learner.critic(steps, steps["choice"])[0], (steps["action"][:, 0] - 3.5) / 1.5)
    close(learner.baseline(steps), [0] * 6, 0.04)


def test_the_discrete_baseline_is_an_exact_sum_over_the_legal_actions():
    learner = dpo.Networks(config("dpo", Forbidden), Task(config("dpo", Forbidden)))
    constant(learner.agent.layers, [0, math.log(3), math.log(4)])
    constant(learner.residual.layers, [1.0, 0, -0.5])
    constant(learner.critic.network.layers, [2.0, 0, 4, 0, 80, 0])
    steps = play(learner.agent, Forbidden, 1, ["action_mask"]).valid_steps()
    close(learner.baseline(steps), [(4 + 3 * 4 + 4 * 40) / 8, (4 + 3 * 4) / 4])
    learner.off_policy_loss(steps[1:]).backward()
    assert learner.agent.layers[-1].bias.grad.sign().tolist() == [-1, 1, 0]  # only the entropy


def test_a_choice_at_the_edge_has_a_finite_log_probability():
    learner, batch = learner_and_batch()
    steps = learner.with_targets(batch | {"choice": batch["choice"].round()})
    assert steps["old_log_prob"].isfinite().all()


def test_with_all_weight_on_policy_dpo_ignores_its_off_policy_term(tmp_path, monkeypatch):
    def weights(name):
        settings = config(
            "dpo", "tests/Aim-v0", steps=96, on_policy_share=1, logdir=tmp_path / name
        )
        return torch.load(dpo.train(settings) / "last.pt")["agent"]

    plain, loss = weights("plain"), dpo.Networks.off_policy_loss
    monkeypatch.setattr(dpo.Networks, "off_policy_loss", lambda *arguments: -9 * loss(*arguments))
    torch.testing.assert_close(weights("changed"), plain, rtol=0, atol=0)


@pytest.mark.usefixtures("elsewhere")
def test_with_trpo_the_off_policy_term_is_taken_at_the_weights_that_it_changes(monkeypatch):
    calls = []
    for name in ("trust_region_step", "off_policy_loss", "rollout_loss"):

        def noted(learner, steps, name=name, method=getattr(dpo.Networks, name)):  # noqa: B008
            calls.append(name)
            return method(learner, steps)

        monkeypatch.setattr(dpo.Networks, name, noted)
    dpo.train(config("dpo", "tests/Aim-v0", steps=1, learner="trpo", n_epochs=1))
    assert calls == ["trust_region_step", "off_policy_loss", *["rollout_loss"] * 10]


def test_n_step_returns_within_rows_by_hand():
    rows = steps([1, 2, 4, 8, 16], terminated=[2])
    next_value = torch.tensor([[10.0, 20, 0, 40, 50]])
    found = dqn.n_step_returns(rows, next_value, dqn.Config("", n_steps=2, gamma=0.5))
    close(found, [[1 + 1 + 5, 2 + 2, 4, 8 + 8 + 12.5, 16 + 25]])


def test_td3_moves_its_policy_and_its_targets_at_every_second_update_only():
    settings = config("td3", "Pendulum-v1")
    learner = td3.Learner(settings, Task(settings))
    learner.store(play(learner.agent, "Pendulum-v1", 1))
    for number, moves in enumerate([False, True, False]):
        networks = learner.agent, learner.target_critic.second, learner.critic.second
        before = [each.layers[-1].bias.clone() for each in networks]
        learner.learn(learner.buffer.sample(8), number)
        moved = [not a.equal(b.layers[-1].bias) for a, b in zip(before, networks, strict=True)]
        assert moved == [moves, moves, True]


def test_impala_lags_by_its_requests_in_flight_on_any_back_end(tmp_path):
    folders = [
        train("impala", "CartPole-v1", steps=140, logdir=tmp_path / backend, n_workers=2, **own)
        for backend, own in {"process": {}, "thread": {"backend": "thread"}}.items()
    ]
    assert_same_run(*folders)
    lags = read_runs(folders[0]).query("name == 'train/policy_lag'")["value"]
    assert lags.tolist() == [0, 1, 2, 2, 2]


def with_two_batches(algorithm, **own):
    settings = config(algorithm, "CartPole-v1", **own)
    learner = ALGORITHMS[algorithm].Learner(settings, Task(settings))
    with SegmentBatcher(
        learner.actor, "CartPole-v1", n_envs=2, n_timesteps=16, n_workers=0, seed=0
    ) as b:
        return learner, b.collect(), b.collect()


def test_impala_weights_a_step_by_how_likely_the_acting_policy_made_it():
    learner, batch, _ = with_two_batches("impala", gamma=0.0)
    certain = batch | {"logits": 99.0 * torch.nn.functional.one_hot(batch["action"], 2)}
    own, older = (impala.losses(learner.agent, each, learner.config) for each in (batch, certain))
    close(older["policy_loss"] / own["policy_loss"], 0.5, 0.02)  # an untrained π gives each a half


@pytest.mark.parametrize("recurrent", [False, True])
def test_dqn_sets_the_priorities_of_what_it_learned_from(recurrent):
    learner, *batches = with_two_batches("dqn", prioritized=True, recurrent=recurrent)
    for step, batch in zip((48, 80), batches, strict=True):
        learner.store(batch)
        learner.update(step + 32, 32)
    assert len(learner.buffer.state_dict()["masses"].unique()) > 1


@pytest.mark.parametrize("buffer_size", [300, 10**15])
def test_a_learner_that_stores_five_transitions_per_step_keeps_buffer_size(
    tmp_path, monkeypatch, buffer_size
):
    add = dqn.ReplayBuffer.add
    monkeypatch.setattr(dqn.ReplayBuffer, "add", lambda b, x: add(b, DictTensor.cat([x] * 5)))
    own = {"buffer_size": buffer_size, "n_steps": 1, "prioritized": True, "logdir": tmp_path}
    for run in (
        lambda: train("dqn", "CartPole-v1", steps=96, **own),
        lambda: resume(tmp_path, 144),
    ):
        last = saved(run())
        assert len(last["buffer"]["items"]["action"]) == min(buffer_size, 5 * last["step"])


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_buffer_that_the_run_would_fill_beyond_the_memory_is_refused_at_once(tmp_path, recurrent):
    own = {"steps": 10**15, "buffer_size": 10**15, "recurrent": recurrent, "logdir": tmp_path}
    with pytest.raises(MemoryError, match="--buffer-size"):
        train("dqn", "CartPole-v1", compile=False, **own)


def test_a_burn_in_adds_nothing_to_dqns_loss():
    def loss(reward):
        torch.manual_seed(0)
        learner, *batches = with_two_batches("dqn", recurrent=True, burn_in=4)
        batches[0]["_reward"][:, :4] = reward
        for batch in batches:
            learner.store(batch)
        return learner.loss_on_rows(1.0)[0]

    assert loss(0.0) == loss(50.0)


@pytest.mark.parametrize("algorithm", SMALL)
@pytest.mark.usefixtures("elsewhere")
def test_the_workers_get_each_update_and_the_agent_observes_each_step(algorithm):
    env = "Pendulum-v1" if algorithm in ("ddpg", "td3", "sac") else "CartPole-v1"
    folder = train(algorithm, env, steps=150)
    last, lags = saved(folder), read_runs(folder).query("name == 'train/policy_lag'")["value"]
    assert {v.item() for k, v in last["agent"].items() if k.endswith("count")} == {last["step"]}
    assert lags.iloc[-1] == {"impala": 2, "dqn": 1, "ddpg": 1, "td3": 1, "sac": 1}.get(algorithm, 0)
