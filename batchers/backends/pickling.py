"""Pickles a worker's setup, and loads it in the worker's process.

The pickler of `multiprocessing` is not used, because torch makes it move tensors to shared memory.
The workers would then share the learner's weights instead of having copies.
"""

import dataclasses
import functools
import io
import pickle
import sys
import traceback
import types
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize

from ..weights.bytecode import is_local
from ..weights.copying import pickling_error
from ..weights.user_modules import Sources
from ..worker.global_rng import seed_global_rngs
from ..worker.messages import Failure, Setup


def pickle_setup(setup: Setup, for_remote_node: bool = False) -> bytes:
    """Pickle the part of the setup that all workers have in common.

    Classes and functions that a new process could not import are pickled by value, with their code.
    With `for_remote_node`, so is everything that does not come from an installed package, because
    another machine may not have the user's files.
    """
    dumps = functools.partial(_dumps, for_remote_node=for_remote_node)
    try:
        return pickle.dumps((torch.get_default_dtype(), Sources(setup.agent))) + dumps(setup)
    except Exception:
        for name, part in (("agent", setup.agent), ("env", setup.make_env.source)):
            try:
                dumps(part)
            except Exception as error:
                raise pickling_error(name, part, dumps, error) from error
        raise


def per_worker_fields(setup: Setup) -> dict[str, Any]:
    """The fields of a setup that differ between workers."""
    return {"worker": setup.worker, "envs": setup.envs, "seed": setup.seed}


def load_setup(common: bytes, per_worker: dict[str, Any]) -> tuple[Setup, Sources]:
    """Rebuild a setup from its two parts, and configure this whole process for the worker."""
    file = io.BytesIO(common)
    dtype, sources = pickle.load(file)
    torch.set_default_dtype(dtype)
    with sources.adopted():
        setup: Setup = dataclasses.replace(pickle.load(file), **per_worker)
    torch.set_num_threads(setup.n_threads)
    seed_global_rngs(setup.seed, setup.device)
    return setup, sources


def load_failure() -> Failure:
    """Describe the exception that `load_setup` has just raised."""
    return Failure(f"could not load the agent or the env:\n\n{traceback.format_exc()}")


def _dumps(value: Any, for_remote_node: bool) -> bytes:
    registered: list[types.ModuleType] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, nn.Module) and parametrize.is_parametrized(obj):
                # Torch refuses to pickle a parametrized module, such as one with spectral_norm.
                return object.__new__, (type(obj),), vars(obj)
            # Cloudpickle handles __main__ and notebooks, but not modules loaded from a path.
            if isinstance(obj, type | types.FunctionType | types.ModuleType):
                name = obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__
                module = sys.modules.get(name)
                known = cloudpickle.list_registry_pickle_by_value()
                if module and module.__name__ not in known and not importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    registered.append(module)
            return super().reducer_override(obj)

    @functools.cache
    def importable(module: types.ModuleType) -> bool:
        top = module.__name__.partition(".")[0]
        if for_remote_node and top not in ("__main__", "batchers") and is_local(module):
            return False
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        return top == "__main__" or any(finder.find_spec(top, None) for finder in finders)

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    finally:
        for module in registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
