"""Limits the code that a stored `config.json` can run, since anyone may have written it."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from torch import nn

from batchers import VectorEnvs

from .names import BUILT_IN, PARTS, file_of, is_id, is_user_file, resolve

_PETTINGZOO_NAME = re.compile(r"(pettingzoo|mpe2)\.[\w.]+:(env|parallel_env|raw_env)")
_SAFE_CLASSES = (gym.Env, gym.vector.VectorEnv, nn.Module)  # wrappers are among their subclasses


def require_trusted(settings: Mapping[str, Any], folder: Path | None) -> None:
    """Raise if stored settings would run code that someone who loads a run would not expect.

    Args:
        settings: the contents of a `config.json`, which anyone may have written.
        folder: the run folder that contains the file, if any. No code may be imported from it.
    """
    for setting, name in _names(settings):
        module = name.partition(":")[0]  # as `resolve` splits it
        file = file_of(module)
        if "__main__" in module.split("."):
            problem = "which is a program"
        elif file and folder and file.is_relative_to(folder.resolve()):
            problem = "whose code is inside the run folder"
        elif setting == "algorithm":
            problem = (
                "" if file is None or is_user_file(file) else "which is not one of your own files"
            )
        else:
            known = setting == "env" and (bool(_PETTINGZOO_NAME.fullmatch(name)) or is_id(name))
            is_safe = known or _is_safe(setting, resolve(setting, name))
            reason = "neither an environment, wrapper or module class, nor a function of your own"
            if setting in ("learner", "callbacks"):
                reason = "not a class or function of your own"
            problem = "" if is_safe else f"which is {reason}"
        if problem:
            raise ValueError(
                f'The {setting} of these settings is "{name}", {problem}. If you trust whoever '
                "wrote them, add --trust, or trust=True in Python."
            )


def _names(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each setting that would import something, and the name that it would import."""
    if settings.get("algorithm", "ppo") not in BUILT_IN:
        yield "algorithm", settings["algorithm"]
    for setting in PARTS:
        value = settings.get(setting)
        for entry in value if isinstance(value, list | tuple) else [value]:
            name = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(name, str) and ":" in name:
                yield setting, name


def _is_safe(setting: str, part: Any) -> bool:
    part = part.make if isinstance(part, VectorEnvs) else part
    if inspect.isclass(part) and setting in ("learner", "callbacks"):
        return is_user_file(Path(getattr(sys.modules[part.__module__], "__file__", "")))
    if inspect.isclass(part):
        is_game = any(kind.__module__ == "pettingzoo.utils.env" for kind in part.__mro__)
        return is_game or issubclass(part, _SAFE_CLASSES)
    return inspect.isfunction(part) and is_user_file(Path(part.__code__.co_filename))
