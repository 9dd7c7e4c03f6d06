"""What an agent holds outside its `state_dict`: numbers, flags, arrays and unregistered tensors.

`ChangeTracker` finds what the caller has changed, and `ChangeLoader` repeats it in a worker.
"""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from .bytecode import Usage
from .snapshot import MISSING, Part, Path, Snapshot, View, alike, dotted, get, put


class Change(NamedTuple):
    """The latest value at one path. Updates that changed something are counted from 1."""

    update: int  # which brought this value
    by_caller: int  # the last one in which the caller changed it, and not the agent's `forward`
    pickled: bytes


class ChangeTracker:
    """The caller's side: what has changed in its agent since the batcher was made.

    The agent's own `forward` changes things too, when the learner calls it: it counts, fills a
    cache or keeps its last output. Each worker's copy does the same for itself, so such a change is
    never refused. It is known by having happened within `replay`, or else from the bytecode.

    Attributes:
        views: by path, the tensors that are views of a weight. A worker remakes them.
        usage: what the agent's `forward` reads and writes.
    """

    def __init__(self, agent: nn.Module, compiled: bool) -> None:
        self._agent, self._compiled = agent, compiled
        self._scratch: set[Path] = set()  # where `forward` keeps things of changing shape
        self._sent = self._latest = self._take(agent)
        self._replayed: dict[Path, Part | None] = {}  # as `replay` has left them, since `_sent`
        self._changes: dict[Path, Change] = {}
        self._encoded, self._count = torch.zeros(0, dtype=torch.uint8), 0
        parts = self._sent.parts
        self.views = {path: p.form for path, p in parts.items() if isinstance(p.form, View)}
        values = [part.value for part in parts.values() if part.content is None]
        self.usage = Usage(values, ["forward", "forward_sequence", "initial_state"])
        self._modules = set(map(id, agent.modules()))
        # A graph reads parameters and buffers where they lie, and has all else built in.
        self._registered = {name for name, _ in agent.named_buffers(remove_duplicate=False)}
        self._registered |= {name for name, _ in agent.named_parameters(remove_duplicate=False)}

    def encode(self, agent: nn.Module | None) -> Tensor:
        """All changes so far as bytes, with those in `agent`, by default the first one.

        Raises:
            ValueError: for a change that the workers could not follow. Nothing is recorded then.
        """
        if self._compiled:
            for path in self.views:
                self._require_graph_input(path)
        now = self._look(self._agent if agent is None else agent)
        if now is self._sent:
            return self._encoded
        scratch, carried = set(self._scratch), {}
        for path in now.changes_since(self._sent):
            if any(path[:end] in scratch for end in range(1, len(path))):
                continue
            old, new = self._sent.parts.get(path), now.parts.get(path)
            replayed = path in self._replayed and alike(self._replayed[path], new)
            own = replayed or not self.usage.written.isdisjoint(path)
            if new is None and get(now.root, path) is not MISSING:
                continue  # it has become an optimizer, or the like
            if (
                new
                and new.content is not None
                and (path in scratch or (old and old.form == new.form))
            ):
                computed = isinstance(new.value, Tensor) and not new.value.is_leaf
                if self._compiled and own and new.value is not None:
                    unread = self.usage.read.isdisjoint(path)
                    if computed or unread or path in scratch or (old and old.value is None):
                        continue  # a result that it keeps, or a cache, which the graph has too
                if self._compiled:
                    self._require_graph_input(path)
                carried[path] = new.value, replayed or (own and computed)
            elif own or path in scratch:
                scratch.add(path)
            else:
                raise ValueError(_refusal(path, old, new))
        if carried:
            self._record(carried)
        self._scratch, self._sent, self._replayed = scratch, now, {}
        return self._encoded

    def tracks(self, agent: nn.Module) -> bool:
        """Whether a call of `agent` may change the agent that is tracked: they share a module."""
        return agent is self._latest.root or not self._modules.isdisjoint(
            map(id, (agent, *agent.children()))
        )

    @contextlib.contextmanager
    def forward_runs(self) -> Iterator[None]:
        """A block in which only the agent's `forward` changes it."""
        before = self._look(self._latest.root)
        try:
            yield
        finally:
            after = self._look(before.root)
            for path in after.changes_since(before) if after is not before else ():
                known = self._replayed.get(path, self._sent.parts.get(path))
                if alike(known, before.parts.get(path)):  # or the caller has changed it first
                    self._replayed[path] = after.parts.get(path)

    def _look(self, agent: nn.Module) -> Snapshot:
        if agent is not self._latest.root or not self._latest.is_current():
            self._latest = self._take(agent)
        return self._latest

    def _take(self, agent: nn.Module) -> Snapshot:
        return Snapshot(agent, agent.state_dict(keep_vars=True), self._scratch)

    def _require_graph_input(self, path: Path) -> None:
        if dotted(path) not in self._registered:
            raise ValueError(
                f'The agent\'s "{dotted(path)}" changes, but is no parameter or buffer, so a '
                "compiled graph would keep its first value. Give it as agent_info, register it "
                "with register_buffer, keep layers in an nn.ModuleList, or leave compile=True out."
            )

    def _record(self, carried: dict[Path, tuple[Any, bool]]) -> None:
        self._count += 1
        for path, (value, by_forward) in carried.items():
            if isinstance(value, Tensor):
                value = value.detach().to("cpu", copy=True)
            earlier = self._changes[path].by_caller if path in self._changes else 0
            by_caller = earlier if by_forward else self._count
            self._changes[path] = Change(self._count, by_caller, cloudpickle.dumps(value))
        encoded = bytearray(cloudpickle.dumps(self._changes))
        self._encoded = torch.from_numpy(np.frombuffer(encoded, np.uint8))


class ChangeLoader:
    """A worker's side: makes each change once, so that `forward` can go on from it."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent, self._updates = agent, dict[Path, int]()
        parts = Snapshot(agent, agent.state_dict(keep_vars=True)).parts
        # A hash of each value as the caller gave it.
        self._given = {path: hash(part.content) for path, part in parts.items()}

    def __call__(self, encoded: Tensor) -> None:
        changes: dict[Path, Change] = pickle.loads(encoded.numpy().data) if len(encoded) else {}
        for path, change in changes.items():
            last, self._updates[path] = self._updates.get(path, 0), change.update
            if change.update <= last or get(self._agent, path[:-1]) is MISSING:
                continue
            # What the learner's `forward` has changed, such as a running mean in train mode, is
            # taken unless this worker's `forward` changes it too, as it would a step counter.
            if change.by_caller > last or self._hash(path) == self._given.get(path):
                put(self._agent, path, pickle.loads(change.pickled))
                self._given[path] = self._hash(path)

    def _hash(self, path: Path) -> int:
        part = Snapshot(get(self._agent, path), {}).parts.get(())
        return hash(part and part.content)


def _refusal(path: Path, old: Part | None, new: Part | None) -> str:
    if old is None or new is None:
        what = "is new" if old is None else "has been deleted"
    elif (was := _described(old.value)) != (now := _described(new.value)):
        what = f"has changed from {was} to {now}"
    else:
        what = (
            "has been replaced, or has other hooks"
            if isinstance(new.value, nn.Module)
            else "has changed"
        )
    name = f'The agent\'s "{dotted(path)}"' if path else "The agent"
    return (
        f"{name} {what}, which the workers' copies cannot follow: update carries only numbers, "
        "flags, and arrays and tensors of a fixed shape, that the agent had when the batcher was "
        "made. Give what varies as agent_info, keep what the agent does not act on outside it, or "
        "make a new batcher."
    )


def _described(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"shape {list(value.shape)}"
    if isinstance(value, list | tuple | set):
        return f"length {len(value)}"
    if value is None or isinstance(value, str | int | float):
        return repr(value)[:60]
    return str(getattr(value, "__name__", f"a {type(value).__name__}"))
