"""Starts a new run from the networks of another, for the `init_from` setting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .attributes import load_module_attributes
from .checkpoints import load_checkpoint, misfit
from .learner import BaseLearner


def read_initial(source: Path) -> dict[str, Any]:
    """The checkpoint that `source` stands for. A bare `state_dict` becomes its `agent`."""
    fix = "Give a run folder, a checkpoint, or a file of torch.save(agent.state_dict(), file)."
    file = source / "last.pt" if source.is_dir() else source
    if not file.is_file():
        raise FileNotFoundError(f"init_from is {source}, but {file} does not exist. {fix}")
    try:
        contents = torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception:  # a foreign file fails in many ways
        contents = None
    if isinstance(contents, Mapping) and "format_version" in contents:
        return load_checkpoint(file)
    if not isinstance(contents, Mapping) or not all(map(torch.is_tensor, contents.values())):
        raise ValueError(f"init_from is {source}, but {file} holds no weights. {fix}")
    return {"agent": contents}


def initialize(learner: BaseLearner, saved: Mapping[str, Any], source: Path) -> None:
    """Load each network and normaliser that `saved` has. Optimizers and buffers start empty."""
    networks = learner.named_networks()
    then, now = saved.get("agent_class"), type(learner.agent).__name__
    if then not in (None, now) and type(learner.agent).__module__.startswith("batchers."):
        raise ValueError(
            f"init_from is {source}, whose agent is of the class {then}, not {now}. "
            "Start from a run of the same algorithm. Those of a2c, ppo and impala fit each other."
        )
    # A file may hold the agent alone. Its target network must then start as a copy of it again.
    targets = [
        net for k, net in networks.items() if k not in saved and _is_copy(net, learner.agent)
    ]
    for name in (name for name in networks if name in saved):
        if problem := misfit(networks[name], saved[name]):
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


def _is_copy(network: nn.Module, agent: nn.Module) -> bool:
    ours: list[Tensor] = list(network.state_dict().values())
    theirs: list[Tensor] = list(agent.state_dict().values())
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
