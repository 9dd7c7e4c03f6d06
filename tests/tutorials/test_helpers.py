"""The progress bar, the plots and the animation."""

import io
import math
import os

import IPython.display
import matplotlib.pyplot as plt
import pytest
import torch
from PIL import Image

from batchers import Agent, TemporalDictTensor
from batchers.tutorials import LearningCurve, panels, plot_curves, plot_rows, watch


@pytest.fixture
def ax():
    plt.switch_backend("agg")
    yield panels("A title")[0]
    plt.close("all")


def batch(returns, done, lengths):
    keys = {"_episode_return": torch.tensor(returns), "_done": torch.tensor(done).bool()}
    return TemporalDictTensor(keys, lengths)


class Left(Agent):
    def forward(self, state, observation, agent_info):
        return {"action": torch.zeros(observation.n_elems(), dtype=torch.int64)}, state


def test_a_curve_counts_real_steps_and_finished_episodes(ax):
    curve = LearningCurve("run", 6)
    assert math.isnan(curve.recent_return)
    curve.add(batch([[1.0, 2.0], [4.0, 99.0]], [[0, 1], [1, 1]], [2, 1]))
    assert (curve.steps, curve.remaining, curve.returns) == (3, 0.5, [2, 4])
    curve.add(batch([[9.0, 1.0], [1.0, 2.0]], [[1, 0], [0, 0]], [2, 2]))
    assert (curve.remaining, curve.ends, curve.recent_return) == (0, [3, 3, 7], 5)
    assert repr(curve).endswith("7 steps, recent return 5.0")

    plot_curves(ax, curve)
    assert ax.lines[0].get_xydata().tolist() == [[3, 3], [7, 5]]


def test_old_episodes_leave_the_average(ax):
    curve = LearningCurve("run", 128)
    for value in (0.0, 8.0):
        curve.add(batch([[value]] * 64, [[1]] * 64, [1] * 64))
    plot_curves(ax, curve)
    assert curve.recent_return == ax.lines[0].get_ydata()[-1] == 8


def test_plot_rows_hides_the_padding(ax):
    values, mask = torch.ones(1, 2, requires_grad=True), torch.tensor([[True, False]])
    plot_rows(ax, values, mask)
    assert ax.images[0].get_array().tolist() == [[1, None]]


@pytest.fixture
def shown(monkeypatch):
    """The image and the alt text of each picture that is displayed."""
    pictures = []

    def display(data, raw, metadata):
        pictures.append((Image.open(io.BytesIO(data["image/png"])), metadata["image/png"]["alt"]))

    monkeypatch.setattr(IPython.display, "display", display)
    return pictures


def test_watch_shows_an_animation(monkeypatch, shown):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    watch(Left(), "CartPole-v1", max_episode_steps=6)
    ((image, alt),) = shown
    assert "A return of 6 in 6 steps" in alt
    assert image.n_frames >= 4  # equal ones are merged
    assert "SDL_VIDEODRIVER" not in os.environ


def test_watch_compares_players_and_saves_a_gif(shown, tmp_path):
    def balancer(frames):
        return (frames[:, 2:3] + frames[:, 3:4]) * torch.tensor([-1, 1])

    players = {"Left": Left(), "Balancer": balancer}
    watch(players, "CartPole-v1", max_episode_steps=30, save_as=tmp_path / "my video.gif")
    ((image, alt),) = shown
    assert "Left: a return of 11 in 11 steps. Balancer: a return of 30 in 30 steps" in alt
    with Image.open(tmp_path / "my video.gif") as saved:
        assert saved.size == image.size and saved.n_frames > 11


def test_bad_arguments_are_explained(ax):
    with pytest.raises(ValueError, match="total_steps is 0"):
        LearningCurve("run", 0)
    with pytest.raises(ValueError, match="no title"):
        panels()
    with pytest.raises(ValueError, match=r"shape \[2, 3, 4\]"):
        plot_rows(ax, torch.zeros(2, 3, 4))
    with pytest.raises(ValueError, match="no rgb_array render mode"):
        watch(Left(), "batchers/TwoArms-v0")
    with pytest.raises(ValueError, match=r"ends in \.gif"):
        watch(Left(), "CartPole-v1", save_as="video.mp4")
