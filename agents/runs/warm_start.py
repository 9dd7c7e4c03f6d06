"""Starts a new run from the networks of another, for the `init_from` setting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..networks import ActorCritic
from ..settings.names import is_ready_made
from .attributes import load_module_attributes
from .checkpoints import describe_mismatch, load_checkpoint
from .learner import BaseLearner


def read_initial(source: Path) -> dict[str, Any]:
    """Load the checkpoint at `source`. A bare `state_dict` becomes its `agent` entry."""
    fix = "Give a run folder, a checkpoint, or a file of torch.save(agent.state_dict(), file)."
    file = source / "last.pt" if source.is_dir() else source
    if not file.is_file():
        raise FileNotFoundError(f"init_from is {source}, but {file} does not exist. {fix}")
    try:
        contents = torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception:  # loading an unrelated file can raise almost anything
        contents = None
    if isinstance(contents, Mapping) and "format_version" in contents:
        return load_checkpoint(file)
    if not isinstance(contents, Mapping) or not all(map(torch.is_tensor, contents.values())):
        raise ValueError(f"init_from is {source}, but {file} holds no weights. {fix}")
    return {"agent": contents}


def initialize(learner: BaseLearner, saved: Mapping[str, Any], source: Path) -> None:
    """Load each network and normaliser that `saved` has. Optimizers and buffers start empty."""
    networks = learner.named_networks()
    saved_class, agent_class = saved.get("agent_class"), type(learner.agent).__name__
    if is_ready_made(learner.agent) and saved_class not in (None, agent_class):
        raise ValueError(
            f"init_from is {source}, whose agent is of the class {saved_class}, not {agent_class}. "
            "Start from a run of the same algorithm. Runs of a2c, ppo, impala, bc and iql are "
            "compatible with each other."
        )
    # A file may hold only the agent. A target network must then become a copy of the loaded agent.
    targets = [
        net for k, net in networks.items() if k not in saved and _is_copy(net, learner.agent)
    ]
    if isinstance(learner.agent, ActorCritic):
        saved = {**saved, "agent": _with_critic_as_in(learner.agent, saved["agent"])}
    for name in (name for name in networks if name in saved):
        if problem := describe_mismatch(networks[name], saved[name]):
            raise ValueError(
                f'init_from is {source}, whose "{name}" does not fit this run: {problem}. Give '
                "it the same network settings, and an environment with spaces of the same shapes."
            )
        networks[name].load_state_dict(saved[name])
        attributes = saved.get("network_attributes", {}).get(name, {})
        load_module_attributes(networks[name], attributes, same_spaces=False)
    for target in targets:
        weights = learner.agent.state_dict().values()
        target.load_state_dict(dict(zip(target.state_dict(), weights, strict=True)))


def _with_critic_as_in(agent: ActorCritic, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The `saved` weights. If only one of the two has a critic, the policy alone is taken over."""

    def is_critic(key: str) -> bool:
        return key.startswith(("critic.", "value."))

    if any(map(is_critic, saved)) == (agent.critic is not None):
        return saved
    critic = {key: weights for key, weights in agent.state_dict().items() if is_critic(key)}
    if agent.critic is not None and agent.critic.encoders is agent.actor.encoders:
        shared = (key for key in saved if key.startswith("actor.encoders."))
        critic |= {key.replace("actor", "critic", 1): saved[key] for key in shared}
    return {key: weights for key, weights in saved.items() if not is_critic(key)} | critic


def _is_copy(network: nn.Module, agent: nn.Module) -> bool:
    weights: list[Tensor] = list(network.state_dict().values())
    agent_weights: list[Tensor] = list(agent.state_dict().values())
    return len(weights) == len(agent_weights) and all(map(torch.equal, weights, agent_weights))
