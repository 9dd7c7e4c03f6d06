"""Lesson 13."""

import gymnasium as gym
import numpy as np
import torch
from torch.nn.functional import pad

from .making import exercise, variants


def stacker(first=lambda old, image, k: [image] * k, keep=np.copy, show=np.array, rest=tuple):
    class Stacker(gym.Wrapper):
        def __init__(self, env, k):
            super().__init__(env)
            self.k, self.images = k, []

        def reset(self):
            image, info = self.env.reset()
            self.images = first(self.images, keep(image), self.k)
            return show(self.images[-self.k :]), info

        def step(self, action):
            image, *others = self.env.step(action)
            self.images.append(keep(image))
            return show(self.images[-self.k :]), *rest(others)

    return Stacker


def into_one_array(images, arrays={}):  # noqa: B006
    array = arrays.setdefault(len(images), np.array(images))
    array[:] = images
    return array


exercise(
    "13.frame_stack",
    stacker(),
    (stacker(first=lambda old, image, k: [0 * image] * k + [image]), "filled up with black"),
    (stacker(first=lambda old, image, k: [*(old or [image] * k), image]), "episode before"),
    (stacker(keep=np.asarray), "as copies"),
    (stacker(show=lambda images: np.array(images[::-1])), "newest image comes first"),
    (stacker(show=lambda images: np.array(images[:1] * len(images))), "drop the oldest"),
    (stacker(show=list), "Return a NumPy array"),
    (stacker(show=np.concatenate), "new first axis"),
    (stacker(show=np.float32), "Keep it uint8"),
    (stacker(show=into_one_array), "returned earlier"),
    (stacker(rest=lambda x: (x[0], x[2], x[1], x[3])), "unchanged"),
)


@variants
def to_input(frame, scale=lambda x: x / 255, arrange=lambda x: torch.cat(x.unbind(1), -1)):
    return scale(arrange(frame).movedim(-1, 1).float())


exercise(
    "13.to_input",
    to_input(),
    (to_input(scale=lambda x: x), "still go up to 255"),
    (to_input(scale=lambda x: x / 256), "not 256"),
    (to_input(scale=lambda x: x // 255), "rounds down"),
    (to_input(scale=lambda x: x / x.max()), "brightest pixel"),
    (to_input(scale=lambda x: x.double() / 255), "needs torch.float32"),
    (to_input(scale=lambda x: x.mT / 255), "Height and width"),
    (to_input(arrange=lambda x: x.movedim(1, -1).flatten(-2)), "sorted by colour"),
    (lambda frame: frame.reshape(len(frame), -1, *frame.shape[2:4]) / 255, "scrambled"),
)


def convolve(x, w):
    windows = x.unfold(1, w.shape[1], 1).unfold(2, w.shape[2], 1)
    return torch.einsum("cijhw,chw->ij", windows, w)


exercise(
    "13.convolve",
    convolve,
    (lambda x, w: convolve(x, w.flip(1, 2)), "flipped"),
    (lambda x, w: convolve(x, w.mT), "rows and columns are swapped"),
    (lambda x, w: convolve(x, w) / w.numel(), "products' mean"),
    (lambda x, w: convolve(x, w).relu(), "cut off"),
    (lambda x, w: convolve(x, w)[:-1, :-1], "are missing"),
    (lambda x, w: pad(convolve(x, w)[:-1, :-1], (0, 1, 0, 1)), "left at 0"),
    (lambda x, w: convolve(x[:1], w[:1]), "first channel"),
    (
        lambda x, w: torch.stack([*map(convolve, x[:, None], w[:, None])]).squeeze(0),
        "one map per channel",
    ),
)
