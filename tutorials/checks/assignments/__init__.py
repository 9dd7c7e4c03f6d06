"""The four assignments. Each is one function that trains an agent, and is checked in stages."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..assertions import Answer
from . import gradients, ppo_update, stages
from .answer_outputs import read_actor_critic, read_q_network, read_table
from .training_runs import SEEDS, Assignment, Task, score

SECOND_RUN_FACTOR = 3  # a retry gets this many times the first run's steps and seconds
_MARGIN_SECONDS = 15  # so that a check's time limit is reached before the grader's

ASSIGNMENTS = {
    "H1": Assignment(
        read_table,
        probe_steps=20_000,
        probe_seconds=30,
        task=Task(
            "FrozenLake-v1",
            gamma=0.99,
            steps=100_000,
            seconds=60,
            n_episodes=300,
            pass_mark=0.5,
            advice="The only reward is far from the start: explore a lot at first, and break ties "
            "at random. The ice is slippery: end with a small step size.",
        ),
    ),
    "H2": Assignment(
        read_actor_critic,
        probe_steps=20_000,
        probe_seconds=120,
        task=Task(
            "CartPole-v1",
            gamma=0.98,
            steps=60_000,
            seconds=300,
            n_episodes=30,
            pass_mark=150,
            advice="Make a few hundred updates or more, give the critic a higher learning rate "
            "than the actor, and let both shrink to zero.",
        ),
    ),
    "H3": Assignment(
        read_q_network,
        probe_steps=5000,
        probe_seconds=120,
        task=Task(
            "CartPole-v1",
            gamma=0.98,
            steps=30_000,
            seconds=300,
            n_episodes=30,
            pass_mark=100,
            advice="Make a few thousand updates, update the target network a hundred times or "
            "more, and let epsilon and the learning rate shrink.",
        ),
    ),
    "H4": Assignment(
        read_actor_critic,
        probe_steps=20_000,
        probe_seconds=120,
        task=Task(
            "LunarLander-v3",
            gamma=0.995,
            steps=200_000,
            seconds=600,
            n_episodes=20,
            pass_mark=150,
            advice="Normalise the advantages, learn from each rollout for eight epochs or so, and "
            "help the critic to reach values in the hundreds.",
        ),
    ),
}

Test = Callable[[Assignment, Answer], None]


def _with_retry(test: Test) -> Test:
    """Retry with a longer run if the answer has not learned: a right one may be slow or unlucky."""

    def run(assignment: Assignment, answer: Answer) -> None:
        try:
            test(assignment, answer)
        except stages.NotLearned:
            steps = SECOND_RUN_FACTOR * assignment.probe_steps
            seconds = SECOND_RUN_FACTOR * assignment.probe_seconds
            print(f"Not there yet. A second run gets {steps:,} steps.")
            longer = replace(assignment, probe_steps=steps, probe_seconds=seconds, probe_seed=1)
            test(longer, answer)

    return run


# The tests that make up each stage but the last.
_Q_LEARNING: dict[str, list[Test]] = {
    "reward": [stages.reward],
    "observation": [stages.observation],
    "discount": [stages.discount],
    "chance": [stages.chance],
    "truncation": [stages.truncation],
    "action": [stages.action_values],
    "off_policy": [stages.off_policy],
}
_STAGES: dict[str, dict[str, list[Test]]] = {
    "H1": _Q_LEARNING
    | {
        "discount": [stages.discount, stages.negative_values],
        "off_policy": [stages.off_policy, stages.cliff],
    },
    "H2": {
        "reward": [_with_retry(stages.reward)],
        "observation": [_with_retry(stages.observation)],
        "discount": [gradients.segment_end, _with_retry(stages.discount)],
        "chance": [gradients.critic_target, _with_retry(stages.chance)],
        "truncation": [_with_retry(stages.truncation)],
        "action": [gradients.actor_loss, _with_retry(stages.action_choice)],
        "patience": [_with_retry(stages.patience)],
    },
    "H3": _Q_LEARNING
    | {
        "chance": [stages.chance, gradients.target_network],
        "off_policy": [stages.off_policy, gradients.experience_replay],
    },
    "H4": {
        "discount": [_with_retry(stages.discount)],
        "truncation": [_with_retry(stages.truncation)],
        "action": [_with_retry(stages.action_choice)],
    },
}


def _stage(tests: list[Test], assignment: Assignment, answer: Answer) -> None:
    for test in tests:
        test(assignment, answer)


CHECKS: dict[str, Callable[[Answer], None]] = {}
TIME_LIMITS: dict[str, float] = {}  # the CPU seconds that a grader must allow for an exercise
for _number, _assignment in ASSIGNMENTS.items():
    _runs = 2 * (1 + SECOND_RUN_FACTOR) if _assignment.has_actor else 2  # at most, in any stage
    if _number == "H4":
        CHECKS["H4.update"] = ppo_update.improve_actor
    for _name, _tests in _STAGES[_number].items():
        CHECKS[f"{_number}.{_name}"] = partial(_stage, _tests, _assignment)
        TIME_LIMITS[f"{_number}.{_name}"] = _runs * _assignment.probe_seconds + _MARGIN_SECONDS
    CHECKS[f"{_number}.score"] = partial(score, _assignment)
    TIME_LIMITS[f"{_number}.score"] = len(SEEDS) * _assignment.task.seconds + _MARGIN_SECONDS
