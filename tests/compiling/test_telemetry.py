"""ONNX Runtime's telemetry is off before anything can load it. No test here loads the real one."""

import sys
from unittest import mock

import pytest

from batchers.compile import onnx_runtime
from tests.helpers import script

SWITCH = "ORT_DISABLE_TELEMETRY"


def test_the_switch_is_set_for_the_caller_and_the_workers_and_nothing_is_loaded(
    tmp_path, monkeypatch
):
    monkeypatch.delenv(SWITCH, raising=False)
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit('onnxruntime was imported')")
    code = f"""
        import batchers.agents.cli
        env = counter(frame=lambda self: np.full(2, float(os.environ["{SWITCH}"]), np.float32))
        with EpisodeBatcher(Does(), env) as batcher:
            print(os.environ["{SWITCH}"], batcher.collect(2)["frame"].unique().tolist())
        print([name for name in ("onnx", "onnxscript", "onnxruntime") if name in sys.modules])
    """
    with script(tmp_path, code) as process:
        assert process.communicate(timeout=200) == ("1 [1.0]\n[]\n", "")


@pytest.mark.parametrize(("value", "calls"), [("1", 1), ("0", 0)])
def test_events_are_turned_off_as_well_unless_the_user_wants_them(value, calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", stand_in := mock.Mock())
    monkeypatch.setenv(SWITCH, value)
    assert onnx_runtime.load() is stand_in
    assert stand_in.disable_telemetry_events.call_count == calls
