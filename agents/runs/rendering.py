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

from .global_rng import exclusive_rng
from .scoring import GREEDY
from .task import Task

_MAX_SIDE = 400  # in pixels; larger images are shrunk by an integer factor
_MIN_SIDE = 200  # smaller images, such as a grid of cells, are enlarged
_MAX_FPS = 50  # viewers slow a faster GIF down


class Video(NamedTuple):
    """The bytes of a GIF, and the return of each episode in it."""

    gif: bytes
    returns: list[float]


def render_episodes(agent: Agent, task: Task, n_episodes: int, seed: int, max_steps: int) -> Video:
    """Record greedy episodes of a run's `task`, each of at most `max_steps`, in this process."""
    limit = min(max_steps, task.time_limit() or max_steps)
    images: list[Image.Image] = []
    recorders: list[_Recorder] = []

    def make() -> Any:
        env = task.single_env(render=True)
        if "rgb_array" not in (
            getattr(env, "render_mode", None),
            *env.metadata.get("render_modes", ()),
        ):
            env.close()
            raise ValueError(
                f'{task.name} cannot be rendered: "rgb_array" is not among its render_modes. Give '
                "it a render method, or turn video off."
            )
        recorders.append(_Recorder(env, images))
        return (
            env
            if task.n_players
            else _CaptureImages(gym.wrappers.TimeLimit(env, limit), recorders[0])
        )

    returns = []
    with exclusive_rng(), _headless(), SegmentBatcher(
        agent, make, n_envs=1, n_timesteps=1 if task.n_players else 100, autoreset=False,
        n_workers=0, seed=seed, info_keys=task.info_keys, max_episode_steps=limit,
    ) as batcher:  # fmt: skip
        for _ in range(n_episodes):
            batcher.reset(GREEDY)
            final_returns = []
            while batcher.n_running:
                batch = batcher.collect()
                final_returns += batch["_episode_return"][batch["_done"]].tolist()
                if task.n_players:  # a PettingZoo game cannot use a Gymnasium wrapper
                    recorders[0].capture()
            returns.append(fmean(final_returns))
    file = io.BytesIO()
    images[0].save(
        file, "GIF", save_all=True, append_images=images[1:], duration=recorders[0].delay, loop=0
    )
    return Video(file.getvalue(), returns)


class _CaptureImages(gym.Wrapper[Any, Any, Any, Any]):
    """Captures an image at each reset, at each episode's end, and every `recorder.stride` steps."""

    def __init__(self, env: gym.Env[Any, Any], recorder: "_Recorder") -> None:
        super().__init__(env)
        self._recorder, self._steps = recorder, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result, self._steps = self.env.reset(seed=seed, options=options), 0
        self._recorder.capture()
        return result

    def step(self, action: Any) -> Any:
        result, self._steps = self.env.step(action), self._steps + 1
        if self._steps % self._recorder.stride == 0 or result[2] or result[3]:
            self._recorder.capture()
        return result


class _Recorder:
    """Appends rendered images of `env` to `images`.

    One image every `stride` steps, shown for `delay` milliseconds, plays at the environment's
    speed.
    """

    def __init__(self, env: Any, images: list[Image.Image]) -> None:
        fps = env.metadata.get("render_fps") or 30
        self.env, self._images, self.stride = env, images, math.ceil(fps / _MAX_FPS)
        self.delay = 10 * round(100 * self.stride / fps)  # a GIF's delay is a multiple of 10 ms

    def capture(self) -> None:
        try:
            pixels = np.asarray(self.env.render())
            if pixels.dtype.kind in "bf" and pixels.max() <= 1:
                pixels = np.round(255 * pixels)
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8).squeeze()).convert("RGB")
        except Exception as error:  # each renderer has errors of its own
            raise ValueError(
                f"The environment could not be rendered: {error}\nClassic control, toy text and "
                "Box2D need pygame-ce. MuJoCo without a display needs MUJOCO_GL=egl or osmesa."
            ) from error
        image = image.reduce(math.ceil(max(image.size) / _MAX_SIDE))
        if (factor := _MIN_SIDE // max(image.size)) > 1:
            size = factor * image.width, factor * image.height
            image = image.resize(size, Image.Resampling.NEAREST)
        self._images.append(image.quantize(method=Image.Quantize.FASTOCTREE))


@contextlib.contextmanager
def _headless() -> Iterator[None]:
    """Keep pygame from looking for a display and audio device, which a server does not have."""
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - set(os.environ)
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
