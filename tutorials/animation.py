"""Shows agents playing a Gymnasium environment, as an animation in the notebook."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor

from .showing import show_animation

Player = Agent | Callable[[Tensor], Any]

_MAX_IMAGES = 60  # keeps a stored animation to a few tens of kilobytes
_MAX_WIDTH, _CAPTION_HEIGHT, _GAP = 300, 22, 8  # in pixels


def watch(
    agent: Player | Mapping[str, Player],
    env: str,
    *,
    seed: int = 0,
    agent_info: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    save_as: str | Path | None = None,
) -> None:
    """Play one episode of the Gymnasium id `env`, and show it with its return.

    Args:
        agent: an `Agent`, or a function that maps frames `[N, ...]` to a score for each action, of
            which the highest is played. A dict of them, by caption, is shown side by side.
        env: an id that has the render mode `rgb_array`.
        seed: the episode's seed, which is the same for all agents.
        agent_info: what each agent gets as its `agent_info`.
        max_episode_steps: a time limit in place of the id's.
        save_as: a file whose name ends in `.gif`, to which the animation is also written.
    """
    if save_as is not None and Path(save_as).suffix.lower() != ".gif":
        raise ValueError(f"save_as is {str(save_as)!r}. Give a name that ends in .gif.")
    with gym.make(env) as instance:
        if "rgb_array" not in instance.metadata.get("render_modes", []):
            raise ValueError(f"{env} has no rgb_array render mode. Use one such as CartPole-v1.")
        fps = instance.metadata["render_fps"]
    episodes = {}
    for name, player in (agent if isinstance(agent, Mapping) else {"": agent}).items():
        with EpisodeBatcher(
            player if isinstance(player, Agent) else _Greedy(player),
            env, n_envs=1, n_workers=0, max_episode_steps=max_episode_steps,
        ) as batcher:  # fmt: skip
            episode = batcher.collect(1, agent_info, seeds=[seed])
        result = f"return of {episode['_reward'].sum():.4g} in {episode.n_timesteps()} steps"
        episodes[f"{name}: a {result}" if name else f"A {result}"] = episode

    stride = math.ceil(max(each.n_timesteps() for each in episodes.values()) / _MAX_IMAGES)
    clips = {text: _rendered(env, seed, each, stride) for text, each in episodes.items()}
    images = [_side_by_side(clips, t) for t in range(max(map(len, clips.values())))]
    alt = f"An animation of {env}. {'. '.join(clips)}."
    show_animation(images, 1000 * stride / fps, alt, None if save_as is None else Path(save_as))


class _Greedy(Agent):
    def __init__(self, scores: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.scores = scores

    def forward(self, state: DictTensor, observation: DictTensor, agent_info: DictTensor) -> Any:
        return {"action": torch.as_tensor(self.scores(observation["frame"])).argmax(-1)}, state


def _rendered(env: str, seed: int, episode: TemporalDictTensor, stride: int) -> list[Image.Image]:
    """Play `episode` again from its seed and its actions, and render every `stride` steps."""
    actions, images = episode.get("_last_action", episode["action"])[0].numpy(), []
    with _headless_pygame(), gym.make(env, render_mode="rgb_array") as shown:
        shown.reset(seed=seed)
        for t, action in enumerate(actions, 1):
            shown.step(action if shown.action_space.shape else int(action))
            if t % stride == 0 or t in (1, len(actions)):
                image = Image.fromarray(np.asarray(shown.render()))
                images.append(image.reduce(math.ceil(image.width / _MAX_WIDTH)))
    return images


def _side_by_side(clips: dict[str, list[Image.Image]], t: int) -> Image.Image:
    """Image t of each clip, under its caption. A clip that has ended shows its last image."""
    width, height = next(iter(clips.values()))[0].size
    column = max(width, _MAX_WIDTH) + _GAP
    sheet = Image.new("RGB", (len(clips) * column, _CAPTION_HEIGHT + height), "white")
    for i, (caption, images) in enumerate(clips.items()):
        sheet.paste(images[min(t, len(images) - 1)], (i * column, _CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((i * column + 2, 3), caption, "black", font_size=12)
    return sheet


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
