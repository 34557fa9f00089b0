from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.checkpoint.owned import EVENTS
from common.run.progress import plots
from tests.harness.support import empty_record

RECORD = empty_record()
RECORD.scores.add_epoch(5, {"loss": 0.5}, keep_every=0)


def test_the_platforms_folder_gets_the_events(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_TENSORBOARD_PATH", str(tmp_path / "shown"))
    plots.write_events(tmp_path / "first", RECORD)
    events = EventAccumulator(str(tmp_path / "shown/first")).Reload()
    assert [event.value for event in events.Scalars("loss")] == [0.5]


def test_a_folder_that_cannot_be_written_costs_only_that_copy(tmp_path, monkeypatch):
    (tmp_path / "shown").touch()
    monkeypatch.setenv("LOCAL_TENSORBOARD_PATH", str(tmp_path / "shown"))
    plots.write_events(tmp_path / "first", RECORD)
    assert (tmp_path / "first" / EVENTS).stat().st_size
