import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree

from batchers import DictTensor, TemporalDictTensor
from tests.helpers import ROOT


@pytest.fixture
def rows():
    return DictTensor({"a": torch.arange(3), "p/b": torch.arange(6.0).view(3, 2)})


@pytest.fixture
def batch():
    x = torch.tensor([[1, 2, 3], [4, 0, 0], [5, 6, 0]])
    info = {"agent_state/h": torch.tensor([7.0, 8, 9]), "seed": torch.tensor([10, 11, 12])}
    return TemporalDictTensor({"x": x, "v": torch.stack([x, -x], -1).float()}, [3, 1, 2], info)


def test_len_counts_keys_and_n_elems_rows(rows):
    assert (len(rows), rows.n_elems(), DictTensor().n_elems()) == (2, 3, 0)
    assert "a" in rows and 0 not in rows and rows.get("missing") is None


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (1, [1]),
        (-1, [2]),
        (np.int64(0), [0]),
        (torch.tensor(2), [2]),
        (slice(1, None), [1, 2]),
        (torch.tensor([2, 0]), [2, 0]),
        (np.arange(3)[::-1], [2, 1, 0]),
        ([True, False, True], [0, 2]),
        (torch.tensor([False, True, False]), [1]),
        ([], []),
    ],
)
def test_row_indexing(rows, batch, index, expected):
    assert rows[index]["a"].tolist() == expected
    assert batch[index].info["seed"].tolist() == [10 + i for i in expected]
    assert batch[index].lengths.tolist() == [[3, 1, 2][i] for i in expected]
    assert batch[index].mask().shape == (len(expected), 3)


def test_key_operations_leave_the_original_alone(rows, batch):
    assert list(rows.select("a")) == list(rows.select(["a"])) == ["a"]
    assert list(rows.strip_prefix("p/")) == ["b"]
    assert list(rows.add_prefix("_")) == ["_a", "_p/b"]
    assert (rows | {"a": torch.ones(3)})["a"].tolist() == [1, 1, 1]
    assert rows["a"].tolist() == [0, 1, 2]
    part = batch.select("x")
    part.info.set("new", torch.ones(3))
    assert "new" not in batch.info and part.lengths.tolist() == [3, 1, 2]
    assert list((part | batch.select("v")).info) == ["agent_state/h", "seed", "new"]


def test_clone_detach_and_to(batch):
    copy = batch.clone()
    assert copy == batch
    for tensor in (copy["x"], copy.lengths, copy.info["seed"]):
        tensor += 1
        assert copy != batch
        tensor -= 1
    batch["v"].requires_grad_()
    assert not batch.detach()["v"].requires_grad
    moved = batch.to("meta")
    assert moved["x"].is_meta and moved.lengths.is_meta and moved.info["seed"].is_meta


def test_time(batch):
    assert batch.mask().int().tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]
    assert batch.step(1)["x"].tolist() == [2, 0, 6]
    assert batch.last_step()["x"].tolist() == [3, 4, 6]
    assert batch.valid_steps()["x"].tolist() == [1, 2, 3, 4, 5, 6]
    head, tail = batch.time_slice(0, 2), batch.time_slice(1)
    assert (head.lengths.tolist(), tail.lengths.tolist()) == ([2, 1, 2], [2, 0, 1])
    assert (list(head.info), list(tail.info)) == (["agent_state/h", "seed"], ["seed"])
    assert batch.time_slice(-1)["x"].tolist() == [[3], [0], [0]]


def test_cat(rows, batch):
    assert DictTensor.cat([rows, rows[0]])["a"].tolist() == [0, 1, 2, 0]
    joined = TemporalDictTensor.cat([batch[0].time_slice(0, 1), batch[2]])
    assert DictTensor.cat([batch[0].time_slice(0, 1), batch[2]]) == joined
    assert joined["x"].tolist() == [[1, 0, 0], [5, 6, 0]]
    assert (joined.lengths.tolist(), joined.info["seed"].tolist()) == ([1, 2], [10, 12])


def test_to_pandas(batch):
    table = batch.to_pandas()
    assert list(table) == ["row", "t", "x", "v[0]", "v[1]", "agent_state/h", "seed"]
    assert table.iloc[-1].tolist() == [2, 1, 6, 6, -6, 9, 12] and len(table) == 6


def test_repr(batch):
    assert "v: [3, 3, 2] float32" in repr(batch) and "lengths: [3, 1, 2]" in repr(batch)


def test_pickle_and_torch_load(rows, batch):
    for container in (rows, batch):
        assert pickle.loads(pickle.dumps(container)) == container
        torch.save(container, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == container
    assert len(pickle.dumps(DictTensor({"x": torch.zeros(10**6)})[:1])) < 2000


def test_a_batch_saved_in_format_1_opens(batch):
    assert torch.load(ROOT / "tests/samples/batch-v1.pt", weights_only=True) == batch


def test_pytree(rows, batch):
    assert _pytree.tree_map(lambda x: x + 1, rows)["a"].tolist() == [1, 2, 3]
    assert _pytree.tree_map(torch.clone, batch) == batch


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r, b: r.set("c", torch.zeros(4)), '"c" has 4 rows'),
        (lambda r, b: r.set("c", [1, 2, 3]), '"c" is a list'),
        (lambda r, b: r.set("c", torch.tensor(1)), '"c" is a scalar'),
        (lambda r, b: r["c"], "The keys are"),
        (lambda r, b: b[:, 0], "time_slice"),
        (lambda r, b: b[b.mask()], "valid_steps"),
        (lambda r, b: r.to(torch.float64), "Give a device"),
        (lambda r, b: b.set("c", torch.zeros(3, 2)), r"\[3, 3, ...\]"),
        (lambda r, b: TemporalDictTensor(r), r'"a" has shape \[3\]'),
        (lambda r, b: TemporalDictTensor(b, [4, 1, 1]), "from 0 to T = 3"),
        (lambda r, b: TemporalDictTensor(b, info={"c": torch.zeros(2)}), "info has 2 rows"),
        (lambda r, b: DictTensor.cat([r, r.select("a")]), "p/b"),
        (lambda r, b: b | TemporalDictTensor(b), "lengths differ"),
        (lambda r, b: b.time_slice(1).last_step(), r"Rows \[1\] have no step"),
        (lambda r, b: r.__setstate__({"version": 2}), "Upgrade"),
    ],
)
def test_bad_input(rows, batch, call, message):
    with pytest.raises((ValueError, TypeError, LookupError), match=message):
        call(rows, batch)


@pytest.mark.parametrize(
    ("key", "advice"),
    [("frame", "strip_prefix"), ("seed", "in the batch's info"), ("x", "frame/0")],
)
def test_a_missing_key_says_where_to_look(key, advice):
    with pytest.raises(KeyError, match=advice):
        TemporalDictTensor({"frame/0": torch.ones(1, 1)}, info={"seed": torch.ones(1)})[key]
    with pytest.raises(KeyError, match="If this is agent_info"):
        DictTensor()[key]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint16, torch.uint64])
@pytest.mark.parametrize("rows", [[2, 0], [-1, 0]])
def test_rows_are_taken_in_any_dtype(dtype, rows):
    values = torch.tensor([0, 1, 1]).to(dtype)
    taken = DictTensor({"x": values})[torch.tensor(rows)]["x"]
    assert taken.dtype == dtype and taken.tolist() == [1, 0]
