"""A worker's setup as bytes. `multiprocessing`'s own pickler would share the learner's tensors."""

import functools
import io
import sys
import types
from typing import Any

import cloudpickle
from torch import nn
from torch.nn.utils import parametrize

from ..collection.messages import Setup
from ..collection.weights import unsendable


def pickle_setup(setup: Setup) -> bytes:
    """Classes and functions that a fresh process could not import are sent with their code."""
    try:
        return _dumps(setup)
    except Exception:
        for name, part in (("agent", setup.agent), ("env", setup.make_env.source)):
            try:
                _dumps(part)
            except Exception as error:
                raise unsendable(name, part, _dumps, error) from error
        raise


def _dumps(value: Any) -> bytes:
    registered: list[types.ModuleType] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, nn.Module) and parametrize.is_parametrized(part):
                return object.__new__, (type(part),), vars(part)  # such as under spectral_norm
            # cloudpickle sees to __main__ and notebooks, but not to modules loaded from a path.
            if isinstance(part, type | types.FunctionType):
                module = sys.modules.get(part.__module__)
                known = cloudpickle.list_registry_pickle_by_value()
                if module and module.__name__ not in known and not importable(module.__name__):
                    cloudpickle.register_pickle_by_value(module)
                    registered.append(module)
            return super().reducer_override(part)

    @functools.cache
    def importable(name: str) -> bool:
        top = name.partition(".")[0]
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        return top == "__main__" or any(finder.find_spec(top, None) for finder in finders)

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    finally:
        for module in registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
