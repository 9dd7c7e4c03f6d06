"""Converts between code, such as an environment's class, and its name "module:attribute".

A *part* is a class or function that a setting refers to: see `PARTS`.
"""

import ast
import functools
import importlib
import operator
import sys
import sysconfig
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType
from typing import Any

import gymnasium as gym

from batchers import VectorEnvs

from .families import register_family

BUILT_IN = (
    *("reinforce", "a2c", "ppo", "trpo", "impala", "dqn", "ddpg", "td3", "sac", "dpo"),
    *("bc", "iql"),
)
LISTS_OF_PARTS = ("wrappers", "train_wrappers", "callbacks")  # each with keyword arguments
PARTS = ("env", "encoder", "agent", "learner", *LISTS_OF_PARTS)  # the settings that name code


def name_of(part: Any) -> str:
    """The importable name of `part`, or a description in <> if it has none, as for a lambda."""
    if isinstance(part, str):
        return part
    module, path = getattr(part, "__module__", ""), getattr(part, "__qualname__", None)
    if path and module != "__main__" and _find_attribute(sys.modules.get(module), path) is part:
        return f"{module}:{path}"
    return f"<{getattr(part, '__name__', type(part).__name__).strip('<>')}>"


def is_id(env: Any) -> bool:
    """Whether `env` is a Gymnasium id, with or without a module prefix."""
    if not isinstance(env, str) or env.startswith("<"):
        return False
    register_family(env)
    module, colon, path = env.rpartition(":")
    if not (colon and all(word.isidentifier() for word in path.split("."))):
        return True
    # Importing the module may register the id.
    is_code = _find_attribute(_import_module("env", env, module), path) is not None
    names = (spec.name for spec in gym.registry.values())  # an id may lack its version
    return path in gym.registry or (not is_code and path in names)


def resolve(setting: str, part: Any) -> Any:
    """Import the object that `part` names. If `part` is already an object, return it."""
    if not isinstance(part, str):
        return part
    if part.startswith("<"):
        raise ValueError(
            f"The run's {setting} was {part}, which has no name to import it by. Give it again "
            f"from Python, as {setting}=..., or move it into a module and name it in config.json."
        )
    module, colon, path = part.partition(":")
    if not (module and colon and path):
        raise ValueError(
            f'{setting} has "{part}", which is not an importable name. Put a colon between the '
            'module and the attribute: "my_module:MyClass", or '
            '"gymnasium.wrappers:FlattenObservation".'
        )
    found = _find_attribute(_import_module(setting, part, module), path)
    if not (callable(found) or isinstance(found, VectorEnvs)):
        raise ValueError(
            f'{setting} has "{part}", but the module {module} has no class or function "{path}". '
            "Check its spelling."
        )
    return found


def is_importable(name: str) -> bool:
    """Whether the module in a name "module:attribute" exists. The module is not imported."""
    module = name.partition(":")[0]
    return ":" in name and (module in sys.modules or file_of(module) is not None)


def with_parts(settings: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """A run's `settings`, with the `parts` that the caller gave in place of the stored ones.

    `env_kwargs` update the run's, or replace them if another `env` is given too.
    """
    for name in parts:
        if name not in (*PARTS, "env_kwargs"):
            raise TypeError(f'There is no argument "{name}". The parts are {", ".join(PARTS)}.')
    given = {name: part for name, part in parts.items() if part is not None}
    if isinstance(given.get("env_kwargs"), Mapping) and "env" not in given:
        given["env_kwargs"] = {**settings.get("env_kwargs", {}), **given["env_kwargs"]}
    return settings | given | ({"vector": False} if callable(given.get("env")) else {})


def is_user_code(part: Any) -> bool:
    """Whether a class or function is defined in the user's script, notebook or module."""
    name = getattr(part, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(
        file and not _is_in_batchers(name) and is_user_file(Path(file))
    )


def is_ready_made(agent: object) -> bool:
    """Whether the class of `agent` is one of ours, and not a user's class or subclass."""
    return _is_in_batchers(type(agent).__module__)


def is_user_frame(frame: FrameType) -> bool:
    """Whether the stack frame `frame` is running the user's code."""
    return not _is_in_batchers(frame.f_globals.get("__name__", "")) and is_user_file(
        Path(frame.f_code.co_filename)
    )


def algorithm_name(built_in: str, *modules: str) -> str:
    """The name of the algorithm whose settings, learner or loop are defined in these `modules`.

    The name is `built_in` only if all of the modules belong to batchers. A module that cannot be
    imported as an algorithm gets a description in <>.
    """
    user_modules = [sys.modules.get(name) for name in modules if not _is_in_batchers(name)]
    if not user_modules:
        return built_in
    module = next(filter(_is_algorithm, user_modules), None)
    if module is None or not _is_safe_to_import(module):
        return f"<{_module_name(module or user_modules[0])}>"
    name = _module_name(module)
    return f"{name}.py" if name in BUILT_IN else name  # a copy may have kept its file's name


def algorithm_module(name: str) -> Any:
    """The module of an algorithm, ours or the user's, with its `Config` and `train`."""
    main = sys.modules["__main__"]  # a script or a notebook is never imported a second time
    if _is_algorithm(main) and name == algorithm_name("", "__main__"):
        return main
    if name.startswith("<"):
        raise ValueError(
            f"The algorithm {name} cannot be imported. From that code, call its own "
            "train(config, resume=True), with the run's folder as logdir. A script can be imported "
            'if it has a Config and a train, and trains under `if __name__ == "__main__":`.'
        )
    try:
        path = f"batchers.agents.{name}" if name in BUILT_IN else name.removesuffix(".py")
        module = importlib.import_module(path)
    except (ModuleNotFoundError, TypeError, ValueError) as error:
        if isinstance(error, ModuleNotFoundError) and not name.startswith(error.name or ""):
            raise  # the module exists, but one of its imports is missing
        module = None
    if not _is_algorithm(module):
        raise ValueError(
            f'There is no algorithm "{name}". Choose among {", ".join(BUILT_IN)}, as in: '
            "batchers train a2c CartPole-v1. Or name a module of your own."
        )
    return module


def _is_algorithm(module: Any) -> bool:
    return hasattr(module, "Config") and hasattr(module, "train")


def _is_in_batchers(module: str) -> bool:
    return module.partition(".")[0] == "batchers"


def _module_name(module: Any) -> str:
    """The importable name of `module`, even if it is running as `__main__`."""
    if spec := getattr(module, "__spec__", None):
        return str(spec.name)
    return Path(module.__file__).stem if hasattr(module, "__file__") else "notebook"


def _is_safe_to_import(module: Any) -> bool:
    """False for a script without a `__name__` guard, whose import would start another run."""
    if module.__name__ != "__main__":
        return True
    file = Path(getattr(module, "__file__", ""))
    statements = ast.parse(file.read_bytes()).body if file.is_file() else []
    return any(isinstance(s, ast.If) and "__name__" in ast.unparse(s.test) for s in statements)


@functools.cache
def is_user_file(file: Path) -> bool:
    """Whether `file` lies outside the standard library and the installed packages."""
    path, stdlib = file.resolve(), Path(sysconfig.get_path("stdlib")).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return path.is_file() and not (is_installed or path.is_relative_to(stdlib))


def file_of(module: str) -> Path | None:
    """Where `module` would be imported from, found without running it or its packages."""
    spec, search = None, None
    for word in module.split("."):
        inner = PathFinder.find_spec(word, search) if word else None
        if inner is None:
            break
        spec, search = inner, list(inner.submodule_search_locations or [])
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _import_module(setting: str, name: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(
            f'{setting} has "{name}", which cannot be imported: {error}. Install that package, or '
            "run from the folder that holds your file, and omit the .py suffix."
        ) from None


def _find_attribute(module: Any, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        return None
