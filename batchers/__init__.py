"""Workers run an agent in many environments and return padded, masked `[B, T]` batches."""

from pathlib import Path as _Path

from . import datasets, distributions, exploration, losses, normalization, returns, wrappers
from .backends.process.launching import prestart_workers
from .buffers.n_step import NStep
from .buffers.replay_buffer import ReplayBuffer
from .buffers.sequence_buffer import SequenceBuffer
from .collection.episodes import EpisodeBatcher
from .collection.segments import SegmentBatcher
from .compile.exporting import to_onnx
from .compile.update import compile_update
from .core.agent import Agent
from .core.replay import replay
from .data.dict_tensor import DictTensor
from .data.temporal import TemporalDictTensor
from .environments import builtin as _builtin
from .environments.making import VectorEnvs, env_spaces
from .environments.spaces import flatten_space
from .logs.logger import Logger
from .logs.metrics_csv import read_runs
from .worker.messages import WorkerError

__version__ = "0.2.0"
__all__ = [
    "Agent",
    "DictTensor",
    "EpisodeBatcher",
    "Logger",
    "NStep",
    "ReplayBuffer",
    "SegmentBatcher",
    "SequenceBuffer",
    "TemporalDictTensor",
    "VectorEnvs",
    "WorkerError",
    "compile_update",
    "datasets",
    "distributions",
    "env_spaces",
    "exploration",
    "flatten_space",
    "losses",
    "normalization",
    "prestart_workers",
    "read_runs",
    "replay",
    "returns",
    "to_onnx",
    "wrappers",
]

_builtin.register()

# In a source checkout, `agents/` and `tutorials/` are next to this package, not inside it.
if not (_Path(__file__).parent / "agents").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))
