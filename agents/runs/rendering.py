"""Renders greedy episodes as an animated GIF."""

import contextlib
import io
import math
import os
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from PIL import Image

from batchers import Agent, SegmentBatcher

from .global_rng import own_turn
from .scoring import GREEDY
from .task import Task

_LONGEST_SIDE = 400  # pixels; larger pictures are shrunk by a whole factor
_SHORTEST_SIDE = 200  # and smaller ones, such as a grid of cells, are enlarged
_MOST_FPS = 50  # viewers slow a faster GIF down


class Film(NamedTuple):
    """The bytes of a GIF, and the return of each episode in it."""

    gif: bytes
    returns: list[float]


def film(agent: Agent, task: Task, n_episodes: int, seed: int, max_steps: int) -> Film:
    """Play episodes of a run's `task`, each of at most `max_steps`, in this process."""
    limit = min(max_steps, task.time_limit() or max_steps)
    pictures: list[Image.Image] = []
    cameras: list[_Camera] = []

    def make() -> Any:
        env = task.single_env(render=True)
        if "rgb_array" not in (
            getattr(env, "render_mode", None),
            *env.metadata.get("render_modes", ()),
        ):
            env.close()
            raise ValueError(
                f'{task.name} cannot draw itself: "rgb_array" is not among its render_modes. '
                "Give it a render method, or do without video."
            )
        cameras.append(_Camera(env, pictures))
        return env if task.n_players else _Filmed(gym.wrappers.TimeLimit(env, limit), cameras[0])

    returns = []
    with own_turn(), _no_screen(), SegmentBatcher(
        agent, make, n_envs=1, n_timesteps=1 if task.n_players else 100, autoreset=False,
        n_workers=0, seed=seed, info_keys=task.info_keys, max_episode_steps=limit,
    ) as batcher:  # fmt: skip
        for _ in range(n_episodes):
            batcher.reset(GREEDY)
            ends = []
            while batcher.n_running:
                batch = batcher.collect()
                ends += batch["_episode_return"][batch["_done"]].tolist()
                if task.n_players:  # a game takes no wrapper of Gymnasium's
                    cameras[0].shoot()
            returns.append(fmean(ends))
    file = io.BytesIO()
    pictures[0].save(
        file, "GIF", save_all=True, append_images=pictures[1:], duration=cameras[0].delay, loop=0
    )
    return Film(file.getvalue(), returns)


class _Filmed(gym.Wrapper[Any, Any, Any, Any]):
    """Has `camera` shoot at each reset, at each episode's end, and every few steps."""

    def __init__(self, env: gym.Env[Any, Any], camera: "_Camera") -> None:
        super().__init__(env)
        self._camera, self._steps = camera, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result, self._steps = self.env.reset(seed=seed, options=options), 0
        self._camera.shoot()
        return result

    def step(self, action: Any) -> Any:
        result, self._steps = self.env.step(action), self._steps + 1
        if self._steps % self._camera.stride == 0 or result[2] or result[3]:
            self._camera.shoot()
        return result


class _Camera:
    """Adds pictures of `env` to `pictures`. One every `stride` steps plays at its own speed."""

    def __init__(self, env: Any, pictures: list[Image.Image]) -> None:
        fps = env.metadata.get("render_fps") or 30
        self.env, self._pictures, self.stride = env, pictures, math.ceil(fps / _MOST_FPS)
        self.delay = 10 * round(100 * self.stride / fps)  # milliseconds; a GIF counts in tens

    def shoot(self) -> None:
        try:
            pixels = np.asarray(self.env.render())
            if pixels.dtype.kind in "bf" and pixels.max() <= 1:
                pixels = np.round(255 * pixels)
            picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8).squeeze()).convert("RGB")
        except Exception as error:  # each renderer has errors of its own
            raise ValueError(
                f"The environment could not draw itself: {error}\nClassic control, toy text and "
                "Box2D need pygame-ce. MuJoCo without a screen needs MUJOCO_GL=egl or osmesa."
            ) from error
        picture = picture.reduce(math.ceil(max(picture.size) / _LONGEST_SIDE))
        if (factor := _SHORTEST_SIDE // max(picture.size)) > 1:
            size = factor * picture.width, factor * picture.height
            picture = picture.resize(size, Image.Resampling.NEAREST)
        self._pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))


@contextlib.contextmanager
def _no_screen() -> Iterator[None]:
    """Keep pygame from looking for a screen and speakers: on a server, it would complain."""
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - set(os.environ)
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
