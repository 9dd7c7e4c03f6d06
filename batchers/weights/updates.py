"""The caller's side of `update`: from an agent to all that the workers need to act as it does."""

import contextlib
import sys
from collections.abc import Iterable, Mapping

from torch import Tensor

from ..core.agent import Agent
from ..core.replay import trackers
from .bytecode import Usage
from .extra_state import ChangeTracker
from .global_variables import GlobalVariables
from .layout import CHANGED, WeightLayout, copy_agent
from .snapshot import get


class Updates:
    """Watches the agent that a batcher was given, of which the workers have `copy`."""

    def __init__(self, agent: Agent, compiled: bool) -> None:
        self.copy = copy_agent(agent)
        self._tracker = ChangeTracker(agent, compiled)
        self.layout = WeightLayout(self.copy, self._tracker.views)
        remedy = "Give what varies as agent_info, keep it as an attribute of the agent"
        self._globals = [GlobalVariables(self._tracker.usage, "The agent", remedy)]
        trackers[id(self._tracker)] = self._tracker

    def watch_environments(self, classes: Iterable[tuple[str, str]]) -> None:
        """Also watch the global variables that these classes, by module and name, read."""
        found = [get(sys.modules.get(module), tuple(name.split("."))) for module, name in classes]
        usage = Usage([kind for kind in found if isinstance(kind, type)], _ENV_METHODS)
        remedy = "Give what varies with set_attr or as env_info (to the agent, as agent_info)"
        self._globals.append(GlobalVariables(usage, "The environment", remedy))

    def tensors(self, source: Agent | Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """What to write into a memory of `layout`, for an agent or for a `state_dict`."""
        changes = self._tracker.encode(source if isinstance(source, Agent) else None)
        for variables in self._globals:
            variables.require_unchanged()
        state_dict = source.state_dict() if isinstance(source, Agent) else source
        if isinstance(state_dict, Mapping) and state_dict.keys() != self.layout.names:
            with contextlib.suppress(RuntimeError):  # the agent may know weights of an older kind
                agent = copy_agent(self.copy)
                agent.load_state_dict(state_dict)
                state_dict = agent.state_dict()
        self.layout.check(state_dict)
        return {**state_dict, CHANGED: changes}


_ENV_METHODS = ("reset", "step", "observe", "action_masks")
