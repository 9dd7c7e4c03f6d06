"""Lesson 13: learning from pixels."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from .assertions import Answer, CheckFailed, Trial, floats

Image = NDArray[np.uint8]


class _CountingEnv(gym.Env[Image, int]):
    """An environment whose nth image is filled with n. Like some emulators, it reuses one array."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (2, 4, 1), np.uint8)
        self.action_space = gym.spaces.Discrete(2)  # type: ignore[assignment]
        self.screen = np.zeros((2, 4, 1), np.uint8)
        self.rest: tuple[Any, ...] = ()  # what the last call returned after the image

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Image, dict[str, Any]]:
        self.screen += 1
        self.rest = ({"lives": 3},)
        return self.screen, *self.rest

    def step(self, action: int) -> tuple[Image, float, bool, bool, dict[str, Any]]:
        self.screen += 1
        n = self.screen.item(0)
        self.rest = (n - 3.5, n == 5, n == 7, {"lives": 2, "action": action})
        return self.screen, *self.rest


def frame_stack(answer: Answer) -> None:
    # The images in each stack, over three episodes that start with the images 1, 6 and 8.
    threes = [1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5], [6, 6, 6], [6, 6, 7], [8, 8, 8]
    for k in (3, 2, 1):
        env = _CountingEnv()
        wrapper = answer(env, k)
        kept: list[tuple[Image, Image]] = []
        for right in (three[-k:] for three in threes):
            starts = right[-1] in (1, 6, 8)
            action = right[-1] % 2
            method, result = (
                ("reset", wrapper.reset()) if starts else ("step", wrapper.step(action))
            )
            if not isinstance(result, tuple) or result[1:] != env.rest:
                rest = "info" if starts else "reward, terminated, truncated and info"
                raise CheckFailed(f"`{method}` must return the stack, then the {rest}, unchanged.")
            if not starts and result[-1]["action"] != action:
                raise CheckFailed("`step` must pass its action on to the environment.")
            stack = _as_stack(result[0], k, method)
            if any((old != copy).any() for old, copy in kept):
                raise CheckFailed(
                    f"`{method}` changes a stack that was returned earlier, which the caller may "
                    "have kept. Make a new array each time."
                )
            kept.append((stack, stack.copy()))
            if (stack != np.reshape(right, (k, 1, 1, 1))).any():
                found = stack[:, 0, 0, 0].tolist()
                raise CheckFailed(
                    f"{_stacking_mistake(found, right, starts)}\n\nWith the images numbered from "
                    f"1, `{method}` gives {found} in place of {right}."
                )


def _as_stack(stack: object, k: int, method: str) -> Image:
    if not isinstance(stack, np.ndarray):
        raise CheckFailed(f"`{method}` gives a {type(stack).__name__}. Return a NumPy array.")
    if stack.shape != (k, 2, 4, 1):
        raise CheckFailed(
            f"`{method}` gives the shape {list(stack.shape)} for k = {k} and images of [2, 4, 1]. "
            f"The images go along a new first axis: {[k, 2, 4, 1]}."
        )
    if stack.dtype != np.uint8:
        raise CheckFailed(f"The stack is {stack.dtype}. Keep it uint8, one byte for each number.")
    return stack


def _stacking_mistake(found: list[int], right: list[int], starts: bool) -> str:
    if starts and 0 in found:
        return "The first stack is filled up with black. Repeat the first image instead."
    if starts:
        return "The stack holds images of the episode before. Start afresh at every reset."
    if found == right[::-1]:
        return "The newest image comes first. Put it last."
    if set(found) == {right[-1]}:
        return (
            "Every image is the newest one. Keep the earlier ones, as copies: this environment "
            "draws each image into the same array."
        )
    return "Each step must drop the oldest image, add the new one, and keep the result."


def to_input(answer: Answer) -> None:
    # One stack of two images, each of one row of two pixels, in three colours.
    frame = torch.tensor([[[[[1, 2, 3], [4, 5, 6]]], [[[7, 8, 9], [10, 11, 255]]]]]).byte()

    def channels(*values: int) -> torch.Tensor:
        return floats(values).view(1, 6, 1, 2)

    right = channels(1, 4, 2, 5, 3, 6, 7, 10, 8, 11, 9, 255)
    trial = Trial(answer, frame=frame)
    trial.expect(
        right / 255,
        [
            (right, "The values still go up to 255. Divide by that."),
            (right / 256, "The brightest value is 255, not 256."),
            (right // 255, "`//` rounds down, which turns nearly all to black. Use `/`."),
            (
                frame.view(1, 6, 1, 2) / 255,
                "The shape is right, but the picture is scrambled. `permute` before you reshape.",
            ),
            (
                channels(1, 4, 7, 10, 2, 5, 8, 11, 3, 6, 9, 255) / 255,
                "The channels are sorted by colour. Keep each image's colours together.",
            ),
            (right.transpose(2, 3) / 255, "Height and width are swapped."),
        ],
    )
    if trial.result.dtype != torch.float32:
        raise CheckFailed(f"The result is {trial.result.dtype}. The network needs torch.float32.")

    dim = torch.arange(8).byte().view(2, 1, 2, 2, 1)  # two stacks of one grey image
    right = torch.arange(8.0).view(2, 1, 2, 2)
    Trial(answer, frame=dim).expect(
        right / 255,
        [(right / 7, "This divides by the brightest pixel, which varies. Always divide by 255.")],
    )


def convolve(answer: Answer) -> None:
    x = floats([[[1, 2, 0, -1], [0, 3, 1, 0], [2, 0, 0, 4]]])
    Trial(answer, x=x, weights=floats([[[1, 2], [0, -3]]])).expect(
        [[-4, -1, -2], [6, 5, -11]],
        [
            (
                [[0, 1, 2], [4, -9, 1]],
                "The filter is flipped, as in a mathematician's convolution. Do not flip it.",
            ),
            ([[-8, 5, 2], [4, 3, -11]], "The filter's rows and columns are swapped."),
            (floats([[-4, -1, -2], [6, 5, -11]]) / 4, "This is the products' mean. Add them up."),
            ([[0, 0, 0], [6, 5, 0]], "Negative sums are cut off. The ReLU is a layer of its own."),
            ([[-4, -1]], "The last row and column are missing. The filter still fits there."),
            ([[-4, -1, 0], [0, 0, 0]], "The last row and column are left at 0. Loop one further."),
        ],
    )
    x = floats([[[1, 2, 3, 4], [5, 6, 7, 8]], [[0, 1, 0, 0], [2, 0, 0, 1]]])
    Trial(answer, x=x, weights=floats([[[1, 0, 0.5]], [[10, 20, 30]]])).expect(
        [[2.5 + 20, 4 + 10], [8.5 + 20, 10 + 30]],
        [
            ([[2.5, 4], [8.5, 10]], "Only the first channel counts. Add over all of them."),
            (
                [[[2.5, 4], [8.5, 10]], [[20, 10], [20, 30]]],
                "This is one map per channel. A filter adds them up into one.",
            ),
        ],
    )
    Trial(answer, x=torch.ones(3, 4, 1) / 4, weights=torch.ones(3, 3, 1)).expect([[2.25], [2.25]])


CHECKS = {"13.frame_stack": frame_stack, "13.to_input": to_input, "13.convolve": convolve}
