import csv
import math

import numpy as np
import pytest
import torch

from batchers import Logger, read_runs
from tests.helpers import output_of, posix, tensorboard_events


def scalars(folder, name):
    return [(e.step, e.tensor_proto.float_val[0]) for e in tensorboard_events(folder, name)]


def test_scalars_reach_the_csv_and_tensorboard(tmp_path):
    with Logger(tmp_path / "a") as logger:
        logger.add_scalar("loss", torch.tensor(0.5, requires_grad=True), np.int64(1))
        logger.update_csv()
        assert read_runs(tmp_path)["value"].tolist() == [0.5]
        logger.add_scalar("loss", 2, 7)
    logger.close()
    with Logger(tmp_path / "b") as logger:
        logger.add_scalar("loss", math.nan, 0)
    table = read_runs(tmp_path, tmp_path / "a")
    assert list(table) == ["run", "step", "name", "value", "wall_time"]
    assert table["step"].tolist() == [1, 7, 0] and math.isnan(table["value"].iloc[2])
    assert table["run"].nunique() == 2
    assert scalars(tmp_path / "a", "loss") == [(1, 0.5), (7, 2)]


@posix
def test_linked_runs_are_read_once_and_loops_of_links_end(tmp_path):
    for value, name in enumerate(["runs/b", "scratch/c", "scratch/sweep/d", "unrelated"]):
        with Logger(tmp_path / name) as logger:
            logger.add_scalar("x", value, 0)
    links = {"runs/a": "runs/b", "runs/c": "scratch/c", "runs/latest": "runs/c"}
    links |= {"runs/sweep": "scratch/sweep", "scratch/sweep/back": "runs", "runs/b/up": "."}
    links |= {"runs/dangling": "nowhere", "runs/ping": "runs/pong", "runs/pong": "runs/ping"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    runs = tmp_path / "runs"
    table = read_runs(runs, runs / "latest", tmp_path / "scratch/c")
    assert table["run"].tolist() == [str(runs / name) for name in ("b", "c", "sweep/d")]
    assert table["value"].tolist() == [0, 1, 2]
    assert read_runs(runs / "a")["run"].tolist() == [str(runs / "a")]


def test_names_stay_text(tmp_path):
    names = ["=1+1", "-x", "@a", "'quoted", 'a,"b"', "NA", "nan", "007", "récompense"]
    with Logger(tmp_path) as logger:
        for name in names:
            logger.add_scalar(name, 1, 0)
    assert read_runs(tmp_path)["name"].tolist() == names
    with (tmp_path / "metrics.csv").open(encoding="utf-8") as file:
        assert not any(row["name"][0] in "=+-@" for row in csv.DictReader(file))


def test_a_half_written_last_line_is_left_out(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,name,value,wall_time\n1,a,2.0,3.0\n2,a,4")
    assert read_runs(tmp_path)["value"].tolist() == [2]


def test_bad_input(tmp_path):
    with pytest.raises(FileNotFoundError, match="is no run"):
        read_runs(tmp_path)
    logger = Logger(tmp_path)
    with pytest.raises(FileExistsError, match="another run"):
        Logger(tmp_path)
    with pytest.raises(ValueError, match="one number"):
        logger.add_scalar("a", torch.ones(2), 0)
    with pytest.raises(ValueError, match="integer step"):
        logger.add_scalar("a", 3, 0.5)
    logger.close()
    with pytest.raises(RuntimeError, match="closed"):
        logger.add_scalar("a", 1, 0)


@posix
def test_a_full_disk_loses_nothing_and_neither_does_a_missing_close(tmp_path):
    out = output_of(
        tmp_path,
        """
        import resource
        logger = Logger("run")
        logger.add_scalar("a", 0, 0)
        logger.update_csv()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        for step in range(1, 100):
            logger.add_scalar("a", step, step)
        try:
            logger.update_csv()
        except OSError as error:
            print(error, len(read_runs("run")), open("run/metrics.csv").read().endswith("\\n"))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        """,
    )
    assert "Free some space" in out and out.endswith(" 1 True\n")
    assert read_runs(tmp_path)["step"].tolist() == list(range(100))
    assert len(scalars(tmp_path / "run", "a")) == 100
