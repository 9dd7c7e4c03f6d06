import io

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence

from batchers.agents import load_agent
from batchers.agents.cli import main
from tests.agents.probes import train
from tests.helpers import Counter, tensorboard_events

pytestmark = pytest.mark.usefixtures("elsewhere")


class Brightening(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.t = render_mode, 0

    def render(self):
        return np.full((4, 6, 3), 80 * self.t, np.uint8)


gym.register("tests/Brightening-v0", Brightening)


def greys(gif):
    pictures = ImageSequence.Iterator(Image.open(io.BytesIO(gif)))
    return [picture.convert("L").getpixel((0, 0)) for picture in pictures]


def test_a_video_shows_each_step_of_each_episode_at_the_environments_speed(capsys):
    folder = train("a2c", "tests/Brightening-v0", steps=1)
    assert main(["video", str(folder), "--episodes", "2"]) == 0
    assert "return 3.0, 3.0" in capsys.readouterr().out
    assert greys((folder / "video.gif").read_bytes()) == [0, 80, 160, 240] * 2
    with Image.open(folder / "video.gif") as gif:
        assert (gif.size, gif.info["duration"]) == ((198, 132), 100)


def test_clips_reach_tensorboard_and_change_no_weight():
    folder = train("ppo", "tests/Brightening-v0", steps=192, video_every=96)
    clips = tensorboard_events(folder, "eval/clip")
    assert [clip.step for clip in clips] == [96, 192]
    assert greys(clips[0].tensor_proto.string_val[2]) == [0, 80, 160, 240]
    plain = train("ppo", "tests/Brightening-v0", steps=192)
    assert load_agent(folder).value.weight.equal(load_agent(plain).value.weight)


def test_a_real_environment_draws_without_a_screen(capfd):
    folder = train("dqn", "CartPole-v1", steps=1)
    assert main(["video", str(folder), "--out", "films/é.gif", "--max-steps", "4"]) == 0
    with Image.open("films/é.gif") as gif:
        assert gif.size == (300, 200) and len(gif.convert("RGB").getcolors()) > 3
    assert not capfd.readouterr().err


def test_an_environment_that_cannot_draw_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="cannot be rendered"):
        train("ppo", "tests/Once-v0", video_every=10**9)
    assert not list(tmp_path.iterdir())
