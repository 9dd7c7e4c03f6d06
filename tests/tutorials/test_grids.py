"""The map that the lessons on gridworlds draw."""

import pytest
from matplotlib.figure import Figure

from batchers.tutorials import plot_grid

LAYOUT = ["SFF", "HFG"]


@pytest.fixture
def ax():
    return Figure().subplots()


def cells(ax):
    """What is written in the middle of each cell, by (column, row)."""
    return {text.get_position(): text.get_text() for text in ax.texts if text.get_ha() == "center"}


def test_states_are_numbered_row_by_row(ax):
    plot_grid(ax, LAYOUT)
    assert (cells(ax)[2, 0], cells(ax)[0, 1]) == ("2", "3")


def test_values_and_arrows_are_drawn_where_an_agent_can_act(ax):
    plot_grid(ax, LAYOUT, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [0, 1, 2, 0, 3, 0])
    assert list(cells(ax).values()) == ["←\n0.10", "↓\n0.20", "→\n0.30", "", "↑\n0.50", ""]


def test_a_path_goes_through_its_cells(ax):
    plot_grid(ax, LAYOUT, paths=[[0, 1, 4, 5]])
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, 0], [1, 1], [2, 1]]


def test_bad_arguments_are_explained(ax):
    with pytest.raises(ValueError, match="rows of one length"):
        plot_grid(ax, ["SF", "G"])
    with pytest.raises(ValueError, match=r"values has shape \[6, 4\].* 6 cells"):
        plot_grid(ax, LAYOUT, [[0] * 4] * 6)
