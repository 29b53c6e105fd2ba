import sys

import pytest

import fedsim

from support import TINY, run, write


class Diary(fedsim.Callback):
    def __init__(self):
        self.events = []

    def started(self, path, settings, rounds_done):
        self.events.append((path.name, settings["train"]["lr"], rounds_done))
        settings.clear()

    def round_ended(self, record):
        self.events.append(record.pop("round"))

    def ended(self, status, metrics):
        self.events.append((status, metrics.get("accuracy")))


def test_a_callback_sees_everything_and_changes_nothing():
    diary = Diary()
    finished = fedsim.run(TINY, "out", callbacks=[diary])
    assert diary.events == [("out", 0.1, 0), 1, 2, 3, ("finished", finished.metrics["accuracy"])]
    assert finished.model_sha256 == run().model_sha256
    with pytest.raises(fedsim.RunError):
        fedsim.run(TINY, overrides={"train.lr": 1e38}, callbacks=[diary])
    assert diary.events[-1] == ("failed", None)


def test_a_failing_callback_is_dropped_with_one_warning(caplog):
    write("bad.py", "import fedsim\nclass Bad(fedsim.Callback):\n    def round_ended(self, record): 1 / 0")
    assert fedsim.run(TINY, callbacks=["bad.py:Bad"]).status == "finished"
    (warning,) = caplog.messages
    assert "without Bad, whose round_ended failed: ZeroDivisionError" in warning


def test_callbacks_follow_each_cell_of_a_comparison():
    diary = Diary()
    fedsim.compare(TINY | {"compare": {"seeds": [0, 1], "workers": 2}}, callbacks=[diary])
    assert diary.events[::5] == [("base-seed0", 0.1, 0), ("base-seed1", 0.1, 0)]


@pytest.mark.parametrize(
    ("callback", "message"),
    [("tensorbord", "Did you mean 'tensorboard'"), (print, "Subclass fedsim.Callback"), ("mlflow", "pip install")],
)
def test_a_bad_callback_is_refused(callback, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run(TINY, callbacks=[callback])


def in_two_parts(callback):
    fedsim.run(TINY, "out", overrides={"rounds": 2}, callbacks=[callback])
    return fedsim.run(TINY, "out", resume=True, callbacks=[callback])


def test_tensorboard_reads_the_curves_back():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    finished = in_two_parts("tensorboard")
    events = reader.EventAccumulator("out/tensorboard").Reload().Scalars("accuracy")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx(finished.history["accuracy"].tolist())


@pytest.mark.slow
def test_mlflow_holds_one_run_across_a_resume(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/tracking.db")
    mlflow = pytest.importorskip("mlflow")
    finished = in_two_parts("mlflow")
    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("fedsim").experiment_id])
    assert (tracked.info.status, tracked.data.params["train.lr"]) == ("FINISHED", "0.1")
    assert tracked.data.metrics["final/accuracy"] == finished.metrics["accuracy"]
    curve = sorted((metric.step, metric.value) for metric in client.get_metric_history(tracked.info.run_id, "loss"))
    assert curve == list(enumerate(finished.history["loss"], start=1))
