"""The exercises F, and the first part of assignment H4, which is PPO's update too."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

from batchers import DictTensor
from batchers.tutorials.checks.bugs import SYMPTOMS

from ..inputs import coins, inputs, integer, numbers, rate
from .making import exercise, variants


def naming(bug):
    return lambda: bug


@variants
def program(agent, gamma, bug=None, is_ppo=False):
    first_actor = copy.deepcopy(agent.actor)

    def loss(steps):
        def log_prob(logits):
            return logits.log_softmax(1).gather(1, steps["action"][:, None])[:, 0]

        ends = {
            "time limit": steps["_done"],
            "never ends": steps["_done"] & False,
            "swapped": steps["_truncated"],
            "truncation wins": steps["_terminated"] & ~steps["_truncated"],
        }.get(bug, steps["_terminated"])
        later = (0.5 if bug == "own gamma" else gamma) * agent.critic(steps["_frame"])[:, 0] * ~ends
        target = steps["_reward"] + (later if bug == "target gradient" else later.detach())
        error = target - agent.critic(steps["frame"]).view([-1, 1] if bug == "broadcast" else -1)
        advantage, new = error.detach(), log_prob(agent.actor(steps["frame"]))
        gain = advantage * {"sign": -new, "probability": new.exp()}.get(bug, new)
        if is_ppo:
            old = {"stale": first_actor, "always 1": agent.actor}.get(
                bug, lambda _: steps["logits"]
            )
            ratio = (new - log_prob(old(steps["frame"])).detach()).exp()
            limited = ratio if bug == "no clip" else ratio.clamp(0.8, 1.2)
            gain = torch.minimum(ratio * advantage, limited * advantage)
        return (advantage if bug == "no critic" else error).square().mean() - gain.mean()

    return loss


def gradients(answer, weights, first_weights, steps, gamma):
    """The gradients of a program's loss, with an actor that has changed since the program began."""
    agent = SimpleNamespace(actor=nn.Linear(3, 2, bias=False), critic=nn.Linear(3, 1, bias=False))
    agent.actor.weight.data, agent.critic.weight.data = first_weights.clone(), weights[2:]
    loss = answer(agent, gamma)
    agent.actor.weight.data = weights[:2]
    return torch.autograd.grad(loss(steps), [agent.actor.weight, agent.critic.weight])


def draw():
    n = integer(2, 8)
    steps = {key: torch.randn(n, 3) for key in ("frame", "_frame")}
    steps |= {"action": torch.randint(2, (n,)), "logits": torch.randn(n, 2), "_reward": numbers(n)}
    steps |= {"_terminated": coins(n), "_truncated": coins(n)}
    steps["_done"] = steps["_terminated"] | steps["_truncated"]
    return torch.randn(3, 3) / 3, torch.randn(2, 3), DictTensor(steps), rate()


MISTAKES = {
    1: [
        (program(bug="time limit"), "cut at a time limit"),
        (program(bug="never ends"), "goes on after a termination"),
        (program(bug="swapped"), "flags are swapped"),
        (program(bug="truncation wins"), "both terminated and truncated"),
        (program(bug="own gamma"), "Use the argument `gamma`"),
        (lambda agent, gamma: None, "`return loss`"),
        (lambda agent, gamma: lambda steps: 0.0, "one number"),
    ],
    2: [
        (program(bug="broadcast"), "compared with every target"),
        (program(bug="sign"), "wrong sign"),
        (program(bug="probability"), "the actor's gradient is not"),
    ],
    3: [
        (program(bug="stale", is_ppo=True), "very first policy"),
        (program(bug="always 1", is_ppo=True), "always 1"),
        (program(bug="no clip", is_ppo=True), "Leave the clip"),
    ],
    4: [
        (program(bug="target gradient"), "Detach the target"),
        (program(bug="no critic"), "No gradient reaches the critic"),
    ],
}
for number, bug in enumerate(
    ["time limit", "broadcast", "stale log-probabilities", "target gradient"], 1
):
    others = [(naming(name), symptom) for name, symptom in SYMPTOMS.items() if name != bug]
    exercise(f"F.diagnosis_{number}", naming(bug.title()), (naming(1), "not a suspect"), *others)
    exercise(f"F.fixed_{number}", program(is_ppo=number == 3), *MISTAKES[number])
    inputs(f"F.diagnosis_{number}")(tuple)
    inputs(f"F.fixed_{number}", call=gradients)(draw)


@variants
def improving(actor, optimizer, frames, actions, advantages, n_epochs, size, clip_range, bug=None):
    def probability(rows):
        return actor(frames[rows]).softmax(1)[range(len(rows)), actions[rows]]

    old = probability(torch.arange(len(frames))).detach()
    clip_range = 0.2 if bug == "own clip" else clip_range
    for _ in range(1 if bug == "one epoch" else n_epochs):
        order = torch.randperm(len(frames))
        for start in range(0, len(frames), len(frames) if bug == "whole rollout" else size):
            rows = order[start : start + size]
            new = probability(rows)
            ratio = new / (new.detach() if bug == "always 1" else old[rows])
            is_unshuffled = bug == "other rows" and size < len(frames)
            advantage = advantages[start : start + size] if is_unshuffled else advantages[rows]
            limited = ratio.clamp(1 - clip_range, 1 + clip_range) * advantage
            gain = limited if bug == "no minimum" else limited.minimum(ratio * advantage)
            optimizer.zero_grad()
            {"sign": gain.mean(), "sum": -gain.sum()}.get(bug, -gain.mean()).backward()
            if bug != "no step":
                optimizer.step()


exercise(
    "H4.update",
    improving(),
    (improving(bug="no step"), "has not changed"),
    (improving(bug="sign"), "sign of the loss"),
    (improving(bug="one epoch"), "hardly moved"),
    (improving(bug="always 1"), "once, before the first epoch"),
    (improving(bug="own clip"), "must stop sooner"),
    (improving(bug="no minimum"), "Take the minimum"),
    (improving(bug="sum"), "is a sum"),
    (improving(bug="whole rollout"), "you take 100 gradient steps"),
    (improving(bug="other rows"), "same shuffled rows"),
)
