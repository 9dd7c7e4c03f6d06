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


ROWS = [
    [8, "=a; b, c", 0.5, 1798273149.25],
    [1000, "é", -1234.5, 1798273150],
    [2000, "x", 1.234, 1798273151],
]
RESAVED = {
    "semicolons": 'step;name;value;wall_time\r\n8;"\'=a; b, c";0,5;1798273149,25\r\n'
    "1000;é;-1234,5;1798273150\r\n2000;x;1,234;1798273151",
    "tabs": "Step\tName\tValue\tWall time\t\n8\t'=a; b, c\t5E-01\t1798273149.25\t\n\t\t\t\t\n"
    "1,000\té\t-1,234.50\t1798273150\t\n2,000\tx\t1.234\t1798273151\t\n",
    "quoted commas": 'step,name,value,wall_time\n8,"\'=a; b, c","0,5","1798273149,25"\n'
    '1.000,é,"-1.234,5",1798273150\n2.000,x,"1,234",1798273151\n',
    "spaces": '\ufeffsep=;\nSTEP;name;value;wall_time\n8,00;"\'=a; b, c";0,5;1 798 273 149,25\n'
    "1\u202f000,00;é;\u22121\xa0234,5;1798273150\n2,00E+03;x;1,234;1798273151\n",
    "another order": 'step,name,wall_time,value\n8,"\'=a; b, c",1798273149.25,0.5\n'
    "1000,é,1798273150,-1234.5\n2000,x,1798273151,1.234",
}


@pytest.mark.parametrize("kind", RESAVED)
def test_a_file_that_a_spreadsheet_saved_is_read_appended_to_and_resumed(tmp_path, kind):
    def rows():
        return read_runs(tmp_path).drop(columns="run").to_numpy().tolist()

    with Logger(tmp_path) as logger:
        (tmp_path / "metrics.csv").write_bytes(RESAVED[kind].encode())
        assert rows() == ROWS
        logger.add_scalar("later", 1.234, 3000)
        logger.add_scalar("later", 7, 4000)
    assert rows()[:3] == ROWS and [row[2] for row in rows()[3:]] == [1.234, 7]
    before = rows()
    Logger(tmp_path, resume_at=3000).close()
    assert rows() == before[:4]
    assert (tmp_path / "metrics.csv").read_bytes().startswith(b"step,name,value,wall_time\n8,")


def test_a_resume_keeps_a_title_and_columns_that_were_added(tmp_path):
    file = tmp_path / "metrics.csv"
    file.write_text(
        "My run\n\nnote;Step;name;value;wall_time\nlook, here;1;a;0,5;2;more\n;2;a;;3\n"
    )
    with Logger(tmp_path, resume_at=2) as logger:
        logger.add_scalar("a", 4, 3)
    assert file.read_text().splitlines()[:4] == [
        "My run",
        "step,name,value,wall_time,note,",
        '1,a,0.5,2.0,"look, here",more',
        "2,a,nan,3.0,,",
    ]
    assert read_runs(tmp_path)["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1;a;1,234;1798273149", 'line 2, the value "1,234" is ambiguous'),
        ("1;a;0.5;9\n2;a;0,5;9\n3;a;1.234;9", 'line 4, the value "1.234" is ambiguous'),
        ("1;a;0.5;9\n2;a;12.345.678;9", 'line 3, the value "12.345.678" is ambiguous'),
        ("1;a;12.345.678;1.798.273.149.299.480", "took decimal points for thousands"),
        ("1;a;#NAME?;9", 'line 2, the value "#NAME\\?" is not a number'),
        ("1,5;a;1;9", "not an integer"),
        ("1;\xe9;1;9", "CSV UTF-8"),
    ],
)
def test_an_unreadable_or_ambiguous_file_raises_and_is_left_unchanged(tmp_path, rows, message):
    contents = f"step;name;value;wall_time\n{rows}".encode("latin-1")
    (tmp_path / "metrics.csv").write_bytes(contents)
    for call in (read_runs, lambda folder: Logger(folder, resume_at=9)):
        with pytest.raises(ValueError, match=message):
            call(tmp_path)
    assert (tmp_path / "metrics.csv").read_bytes() == contents


def test_decimal_commas_without_quotes_between_commas_are_refused(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,name,value,wall_time\n1,a,0,5,1798273149,25\n")
    with pytest.raises(ValueError, match="line 2, it has more cells than the header"):
        read_runs(tmp_path)


def test_a_file_that_is_cut_at_any_byte_gives_its_whole_rows(tmp_path):
    whole = 'step,name,value,wall_time\n1,"é,""",-2.5e-07,1798273149.25\n'.encode()
    for n in range(len(whole)):
        (tmp_path / "metrics.csv").write_bytes(whole[:n])
        assert read_runs(tmp_path)["value"].tolist() == [-2.5e-07] * (b"1798273149" in whole[:n])


def test_a_half_written_last_line_is_left_out(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,name,value,wall_time\n1,a,2.0,3.0\n2,a,4")
    assert read_runs(tmp_path)["value"].tolist() == [2]


def test_bad_input(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a run"):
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
