"""Which code a stored `config.json` may name. Anyone may have written that file."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from torch import nn

from batchers import VectorEnvs

from .names import BUILT_IN, PARTS, file_of, is_id, is_users_file, resolve

_GAME = re.compile(r"(pettingzoo|mpe2)\.[\w.]+:(env|parallel_env|raw_env)")
_HARMLESS = (gym.Env, gym.vector.VectorEnv, nn.Module)  # wrappers are among their subclasses


def require_trusted(settings: Mapping[str, Any], folder: Path | None) -> None:
    """Refuse stored settings that would run code which the reader of a run cannot expect.

    Args:
        settings: those of a `config.json`, which anyone may have written.
        folder: the run folder that it lies in, if any. No code may come from there.
    """
    for setting, name in _names(settings):
        module = name.partition(":")[0]  # as `resolve` splits it
        file = file_of(module)
        if "__main__" in module.split("."):
            problem = "which is a program"
        elif file and folder and file.is_relative_to(folder.resolve()):
            problem = "whose code is inside the run folder"
        elif setting == "algorithm":
            problem = "" if file is None or is_users_file(file) else "which is no file of your own"
        else:
            known = setting == "env" and (bool(_GAME.fullmatch(name)) or is_id(name))
            harmless = known or _is_harmless(setting, resolve(setting, name))
            kinds = "no environment, wrapper or module class, and no function of your own"
            if setting in ("learner", "callbacks"):
                kinds = "no class or function of your own"
            problem = "" if harmless else f"which is {kinds}"
        if problem:
            raise ValueError(
                f'The {setting} of these settings is "{name}", {problem}. If you trust whoever '
                "wrote them, add --trust, or trust=True in Python."
            )


def _names(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that would import something, with the name that it gives."""
    if settings.get("algorithm", "ppo") not in BUILT_IN:
        yield "algorithm", settings["algorithm"]
    for setting in PARTS:
        value = settings.get(setting)
        for entry in value if isinstance(value, list | tuple) else [value]:
            name = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(name, str) and ":" in name:
                yield setting, name


def _is_harmless(setting: str, part: Any) -> bool:
    part = part.make if isinstance(part, VectorEnvs) else part
    if inspect.isclass(part) and setting in ("learner", "callbacks"):
        return is_users_file(Path(getattr(sys.modules[part.__module__], "__file__", "")))
    if inspect.isclass(part):
        is_game = any(kind.__module__ == "pettingzoo.utils.env" for kind in part.__mro__)
        return is_game or issubclass(part, _HARMLESS)
    return inspect.isfunction(part) and is_users_file(Path(part.__code__.co_filename))
