"""An answer that leaves its work to the library is refused, and other uses of the library pass."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import gymnasium as gym
import pytest
import torch

import batchers
from batchers import TemporalDictTensor, agents, losses, returns
from batchers.distributions import Categorical, Gaussian, SquashedGaussian
from batchers.exploration import epsilon_greedy as choose
from batchers.tutorials import EXERCISES, CheckFailed, check
from batchers.tutorials.checks import library_calls
from batchers.tutorials.handout import lessons, number_of

from .answers import RIGHT

REFUSED = "a library's own answer to the exercise. Write .* yourself"


def batch(reward, lengths=None):
    never = torch.zeros_like(reward, dtype=torch.bool)
    return TemporalDictTensor(
        {"_reward": reward, "_terminated": never, "_truncated": never}, lengths
    )


def in_a_thread(*arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(losses.masked_mean, *arguments).result()


def with_a_fallback(values, mask):
    with suppress(Exception):
        return losses.masked_mean(values, mask)
    return values[mask].mean()


def imported_late(value, target, mask):
    from batchers.losses import value_loss as mine

    return mine(value, target, mask)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("00.masked_mean", losses.masked_mean),
        ("00.masked_mean", partial(batchers.losses.masked_mean)),
        ("00.masked_mean", in_a_thread),
        ("00.masked_mean", with_a_fallback),
        ("00.make_mask", lambda lengths, n: batch(torch.zeros(len(lengths), n), lengths).mask()),
        ("00.last_values", lambda values, lengths: batch(values, lengths).last_step()["_reward"]),
        ("01.explore", lambda greedy, epsilon: choose(torch.eye(2)[greedy], epsilon)),
        ("02.discounted_returns", lambda r, gamma: returns.discounted_returns(batch(r), gamma)),
        ("04.critic_loss", imported_late),
        ("04.actor_loss", lambda p, v, y, mask: losses.policy_gradient_loss(p, y - v, mask)),
        ("06.unroll", lambda *_: batchers.replay(None, None)),
        ("07.advantages", lambda d, *_: returns.gae(batch(d), 0 * d, 0 * d, 0.5, 0.5)),
        ("08.log_density", lambda a, mean, std: Gaussian(mean=mean, std=std).log_prob(a)),
        ("08.clipped_loss", losses.clipped_policy_loss),
        ("08.mean_kl", lambda a, b, c, d: Gaussian(mean=a, std=b).kl(Gaussian(mean=c, std=d))),
        ("09.best_legal", lambda q, legal: Categorical(logits=q, action_mask=legal).mode),
        ("09.q_target", lambda r, d, q, *_: returns.q_target({"_reward": r, "_discount": d}, q)),
        ("09.n_step_rewards", lambda reward, gamma, n: batchers.NStep(n, gamma)),
        ("12.squash", lambda mean, std, noise: SquashedGaussian(mean=mean, std=std)),
        ("13.frame_stack", gym.wrappers.FrameStackObservation),
        ("13.convolve", lambda x, w: torch.nn.functional.conv2d(x, w[None])[0]),
        ("13.convolve", lambda x, w: torch.nn.Conv2d(len(w), 1, w.shape[1:])(x)),
        ("H2.reward", lambda *_: agents.a2c.losses(None, None, None)),
        ("H2.action", lambda *_: agents.ppo.Learner(None, None)),
        ("H3.score", lambda make_env, *_: agents.dqn.train(None)),
    ],
)
def test_the_librarys_own_answer_is_refused(name, answer):
    with pytest.raises(CheckFailed, match=REFUSED):
        check(name, answer)
    assert sys.getprofile() is None


def test_the_installed_solution_is_refused():
    def answer(*arguments):
        (path,) = (path for path in lessons() if number_of(path) == "00")
        sources = ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"]]
        exec(next(s for s in sources if s.startswith("def masked_mean")), names := {})
        return names["masked_mean"](*arguments)

    with pytest.raises(CheckFailed, match="reads the course's own solution"):
        check("00.masked_mean", answer)
    assert answer(torch.ones(1), torch.tensor([True])) == 1  # outside a check it may be read


def test_other_parts_of_the_library_may_be_used(capsys):
    def whole_loss(log_prob, entropy, value, advantage, mask, vf_coef, ent_coef):
        loss = losses.policy_gradient_loss(log_prob, advantage, mask)
        loss = loss + vf_coef * losses.value_loss(value, advantage + value, mask)
        return loss + ent_coef * losses.entropy_loss(entropy, mask)

    check("07.a2c_loss", whole_loss)
    check("04.critic_loss", lambda v, y, mask: losses.masked_mean((v - y.detach()) ** 2, mask))
    check("00.masked_mean", RIGHT["00.masked_mean"])
    assert capsys.readouterr().out.count("is right") == 3


def test_an_assignment_may_import_an_algorithm_and_use_the_librarys_networks(monkeypatch):
    monkeypatch.delitem(sys.modules, "batchers.agents.a2c")
    monkeypatch.delattr(agents, "a2c")
    with library_calls.forbid_library_answers("H2.reward"):
        import batchers.agents.a2c  # noqa: F401

        agent = agents.ActorCritic(gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2))
    assert list(agent.parameters())


def test_the_tables_name_real_exercises_and_every_algorithm():
    assert set(library_calls.COUNTERPARTS) <= set(EXERCISES)
    trainers = {name for name in agents.__all__ if hasattr(getattr(agents, name), "Config")}
    assert trainers == set(library_calls.ALGORITHMS)
