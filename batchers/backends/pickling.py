"""A worker's setup as bytes. `multiprocessing`'s own pickler would share the learner's tensors."""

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
from ..weights.layout import unsendable
from ..weights.user_modules import Sources
from ..worker.global_rng import seed_global_generators
from ..worker.messages import Failure, Setup


def pickle_setup(setup: Setup, elsewhere: bool = False) -> bytes:
    """What all workers' setups have in common.

    Classes and functions that a fresh process could not import are sent with their code. For a
    process `elsewhere`, on another machine, so are all that are not from an installed package.
    """
    dumps = functools.partial(_dumps, elsewhere=elsewhere)
    try:
        return pickle.dumps((torch.get_default_dtype(), Sources(setup.agent))) + dumps(setup)
    except Exception:
        for name, part in (("agent", setup.agent), ("env", setup.make_env.source)):
            try:
                dumps(part)
            except Exception as error:
                raise unsendable(name, part, dumps, error) from error
        raise


def own_part(setup: Setup) -> dict[str, Any]:
    """What one worker's setup has of its own."""
    return {"worker": setup.worker, "envs": setup.envs, "seed": setup.seed}


def load_setup(common: bytes, own: dict[str, Any]) -> tuple[Setup, Sources]:
    """Put the two parts together, and set up this whole process for their worker."""
    file = io.BytesIO(common)
    dtype, sources = pickle.load(file)
    torch.set_default_dtype(dtype)
    with sources.adopted():
        setup: Setup = dataclasses.replace(pickle.load(file), **own)
    torch.set_num_threads(setup.n_threads)
    seed_global_generators(setup.seed, setup.device)
    return setup, sources


def load_failure() -> Failure:
    """The exception that `load_setup` has just raised, in words."""
    return Failure(f"could not load the agent or the env:\n\n{traceback.format_exc()}")


def _dumps(value: Any, elsewhere: bool) -> bytes:
    registered: list[types.ModuleType] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, nn.Module) and parametrize.is_parametrized(part):
                return object.__new__, (type(part),), vars(part)  # such as under spectral_norm
            # cloudpickle sees to __main__ and notebooks, but not to modules loaded from a path.
            if isinstance(part, type | types.FunctionType | types.ModuleType):
                name = part.__name__ if isinstance(part, types.ModuleType) else part.__module__
                module = sys.modules.get(name)
                known = cloudpickle.list_registry_pickle_by_value()
                if module and module.__name__ not in known and not importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    registered.append(module)
            return super().reducer_override(part)

    @functools.cache
    def importable(module: types.ModuleType) -> bool:
        top = module.__name__.partition(".")[0]
        if elsewhere and top not in ("__main__", "batchers") and is_local(module):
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
