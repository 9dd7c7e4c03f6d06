"""Shows an agent playing, as an animation in the notebook."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from batchers import Agent, EpisodeBatcher

_MAX_PICTURES = 80  # keeps a stored animation to a few tens of kilobytes


def watch(
    agent: Agent,
    env: str,
    *,
    seed: int = 0,
    agent_info: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
) -> None:
    """Play one episode of the Gymnasium id `env`, print its return, and show it."""
    from IPython.display import display

    if "rgb_array" not in _render_modes(env):
        raise ValueError(f"{env} has no rgb_array render mode. Use one such as CartPole-v1.")
    with EpisodeBatcher(
        agent, env, n_envs=1, n_workers=0, max_episode_steps=max_episode_steps
    ) as batcher:
        episode = batcher.collect(1, agent_info, seeds=[seed])

    # The seed and the stored actions are enough to play the episode again, now with pictures.
    actions = episode["action"][0].numpy()
    stride = -(-len(actions) // _MAX_PICTURES)
    pictures = []
    with _headless_pygame(), gym.make(env, render_mode="rgb_array") as render_env:
        render_env.reset(seed=seed)
        for t, action in enumerate(actions):
            render_env.step(action)
            if t % stride == 0:
                pictures.append(Image.fromarray(np.asarray(render_env.render())).reduce(2))
        milliseconds = 1000 * stride / render_env.metadata["render_fps"]

    print(f"A return of {episode['_reward'].sum():g} in {len(actions)} steps:")
    display({"image/png": _animated_png(pictures, milliseconds)}, raw=True)  # type: ignore[no-untyped-call]


def _render_modes(env: str) -> list[str]:
    with gym.make(env) as instance:
        modes = list(instance.metadata.get("render_modes", []))
    return modes


@contextmanager
def _headless_pygame() -> Iterator[None]:
    """Use SDL's dummy video and audio drivers, since pygame prints warnings on a server."""
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - set(os.environ)
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _animated_png(pictures: list[Image.Image], milliseconds: float) -> bytes:
    """Encode an animated PNG. Every notebook viewer shows a PNG, but not all show a GIF."""
    palette = pictures[0].quantize(16)
    first, *rest = (p.quantize(palette=palette, dither=Image.Dither.NONE) for p in pictures)
    file = io.BytesIO()
    first.save(file, "PNG", save_all=True, append_images=rest, duration=milliseconds, optimize=True)
    return file.getvalue()
