"""Well-known families of environments, whose ids work without a module prefix."""

import importlib
import re
from typing import Any, NamedTuple

import gymnasium as gym


class Family(NamedTuple):
    """A family's ids match `pattern`. Importing `module`, from `packages`, registers them."""

    pattern: str
    module: str
    packages: str
    preprocessing: dict[str, Any]  # the settings that every algorithm's preset starts from


FAMILIES = {
    # Machado et al. (2018): sticky actions stay on, and losing a life does not end an episode.
    "Atari": Family(
        r"ALE/.*|.*NoFrameskip-v\d",
        "ale_py",
        "ale-py opencv-python-headless",
        {
            "env_kwargs": {"frameskip": 1},  # the wrapper skips and max-pools frames
            "wrappers": [
                "gymnasium.wrappers:AtariPreprocessing",
                ["gymnasium.wrappers:FrameStackObservation", {"stack_size": 4}],
            ],
            "max_episode_steps": 27_000,  # the emulator's limit of 30 minutes
        },
    ),
    "MinAtar": Family(r"MinAtar/.*", "minatar.gym", "minatar", {}),
    "POPGym": Family(r"popgym-.*", "popgym", "popgym", {}),
    "Robotics": Family(
        r"Fetch.*|(Point|Ant)Maze_.*", "gymnasium_robotics", "gymnasium-robotics", {}
    ),
    "MiniGrid": Family(
        r"MiniGrid-.*",
        "minigrid",
        "minigrid",
        {"wrappers": ["minigrid.wrappers:ImgObsWrapper"]},  # without the mission, which is text
    ),
}


def family_of(env: str) -> str | None:
    """The name of the family that the id `env` belongs to."""
    bare = env.rpartition(":")[2]
    return next((name for name, each in FAMILIES.items() if re.fullmatch(each.pattern, bare)), None)


def register_family(env: str) -> None:
    """Register the id `env` with Gymnasium, if it belongs to a known family."""
    name = family_of(env)
    if name is None or env.rpartition(":")[2] in gym.registry:
        return
    try:
        module = importlib.import_module(FAMILIES[name].module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{env} needs a package that is missing ({error}): "
            f"pip install {FAMILIES[name].packages}",
            name=error.name,
        ) from None
    if name == "MinAtar" and "MinAtar/Breakout-v1" not in gym.registry:
        module.register_envs()
