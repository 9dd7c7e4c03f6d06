"""The step loop. Both batchers and every back end play their steps here.

A *request* asks for some *rows* of a batch, each a segment or a whole episode, and has one seed per
row. The *simulator* steps all of this worker's environments. The *record* holds the arrays of the
current step, and the *slot* is the shared buffer to which each step is appended. The *streams* are
one random number generator per environment. The *history* keeps the actions of the running
episodes, so that a resumed run can replay them.
"""

from collections.abc import Callable
from typing import Any

from ..core.random_streams import Streams
from ..data.schema import received
from ..environments.simulator import NotRestored, Simulator
from .agent_checks import AgentChecks
from .compiled_policy import CompiledPolicy
from .eager_policy import Policy
from .history import History
from .messages import Reply, Request, Setup
from .record import Record
from .reset_options import OptionTracker
from .schedule import Schedule
from .slot import Slot


class Rollout:
    """Plays requests in one worker's environments. Episodes may continue across requests."""

    def __init__(self, setup: Setup, simulator: Simulator) -> None:
        self.simulator = simulator
        self.record = Record(simulator.schema)
        self.streams = Streams(simulator.n, setup.device)
        self.schedule = Schedule(simulator, self.streams, setup.episode_limit)
        checks = AgentChecks(simulator.actions.leaves, simulator.infos.columns)
        self.policy = (CompiledPolicy if setup.compile else Policy)(setup, checks, self.streams)
        actions = [received(leaf.key) for leaf in simulator.actions.leaves]
        self.history = History(actions, simulator.infos.keys)

    def begin(self, request: Request, slot: Slot, cancelled: Callable[[], bool]) -> None:
        """Prepare the schedule, the policy and the slot for `request`."""
        self.schedule.begin(request, self.record, cancelled)
        self.policy.begin(request)
        self._options = OptionTracker(self.simulator, self.record, request.env_info)
        slot.clear(self.record.schema, len(request.seeds) * (request.n_timesteps or 1))

    def play(self, request: Request, slot: Slot) -> Reply:
        """Play the request that `begin` prepared, and write its steps into `slot`."""
        record, schedule = self.record, self.schedule
        policy, simulator, options = self.policy, self.simulator, self._options
        with self.streams:
            while schedule.wants_steps():
                policy.act(record)  # reads the observation, writes the outputs
                simulator.step(record)  # reads the action, writes what it produced
                slot.append(record)
                if options.waiting:  # some episodes began with an earlier request's env_info
                    options.track_episode_ends(record, slot)
                schedule.advance(record)  # resets the environments whose episode has ended

        # Only segments leave episodes running. A vector environment cannot pause some of its
        # sub-environments, so its episodes could not be replayed one by one.
        if request.n_timesteps and simulator.can_pause:
            self.history.add(slot.steps(), request.n_timesteps, record)
        return Reply(
            id=request.id,
            schema=slot.schema,
            n_steps=slot.n_steps,
            lockstep=schedule.lockstep,
            first_state=policy.first_state,
            running=schedule.finish(record),
            missing_keys=simulator.infos.report(),
            inherited=options.inherited(slot),
        )

    def state_dict(self) -> dict[str, Any]:
        """The state of the episodes between two requests, as arrays and plain values."""
        state = {"schedule": self.schedule.state_dict(), "streams": self.streams.state_dict()}
        if self.schedule.can_continue and self.record.envs:
            steps = self.history.episodes(self.record)
            state["simulator"] = self.simulator.state_dict(self.record, steps)
            state["record"] = self.record.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Resume from `state`, to which the worker has added the state of the "environments".

        If the episodes cannot be restored, this returns the reason.
        """
        record, problem, environments = self.record, None, state["environments"]
        self.streams.load_state_dict(state["streams"])
        record.clear([])
        if "record" in state:
            try:
                saved = Record.from_state_dict(state["record"])
                steps = self.simulator.load_state_dict(state["simulator"], saved, environments)
            except NotRestored as error:
                problem = str(error)
            else:
                record = self.record = saved
                self.history.restore(steps, record)
                self.policy.restore_state(record)
        self.schedule.load_state_dict(state["schedule"], restored=problem is None)
        return problem
