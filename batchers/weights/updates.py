"""The caller's side of `update`: collects what the workers need in order to act like an agent."""

import contextlib
import sys
from collections.abc import Iterable, Mapping

from torch import Tensor

from ..core.agent import Agent
from ..core.replay import trackers
from .bytecode import Usage
from .copying import copy_agent
from .extra_state import ChangeTracker
from .global_variables import GlobalVariables
from .layout import EXTRA_STATE, WeightLayout
from .snapshot import get


class Updates:
    """Tracks changes to the agent that a batcher was given. The workers start from `copy`."""

    def __init__(self, agent: Agent, compiled: bool) -> None:
        self.copy = copy_agent(agent)
        self._tracker = ChangeTracker(agent, compiled)
        self.layout = WeightLayout(self.copy, self._tracker.views)
        remedy = "Pass a value that varies as agent_info, make it an attribute of the agent"
        self._globals = [GlobalVariables(self._tracker.usage, "The agent", remedy)]
        trackers[id(self._tracker)] = self._tracker

    def watch_environments(self, classes: Iterable[tuple[str, str]]) -> None:
        """Also watch the global variables read by these classes, given as (module, name)."""
        found = [get(sys.modules.get(module), tuple(name.split("."))) for module, name in classes]
        usage = Usage([cls for cls in found if isinstance(cls, type)], _ENV_METHODS)
        remedy = "Pass a value that varies with set_attr or as env_info (or agent_info, for agents)"
        self._globals.append(GlobalVariables(usage, "The environment", remedy))

    def tensors(self, source: Agent | Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The tensors to write into a `WeightMemory`, for an agent or a `state_dict`."""
        changes = self._tracker.encode(source if isinstance(source, Agent) else None)
        for variables in self._globals:
            variables.require_unchanged()
        state_dict = source.state_dict() if isinstance(source, Agent) else source
        if isinstance(state_dict, Mapping) and state_dict.keys() != self.layout.names:
            # The agent's own `load_state_dict` may be able to convert weights in an older format.
            with contextlib.suppress(RuntimeError):
                agent = copy_agent(self.copy)
                agent.load_state_dict(state_dict)
                state_dict = agent.state_dict()
        self.layout.check(state_dict)
        return {**state_dict, EXTRA_STATE: changes}


_ENV_METHODS = ("reset", "step", "observe", "action_masks")
