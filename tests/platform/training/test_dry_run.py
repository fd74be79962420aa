import pytest

import detlab
from detlab.cli.train import _print_dry_run_estimate
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from detlab.run_store.events import ValidationEvent
from detlab.tracking.queries import list_tracked_runs
from tests.platform.runs import TINY_CONFIG, iter_training_events, make_train_job


def test_dry_run_estimates_cost_and_creates_no_run(local_ray, shards, tmp_path, capsys):
    initial_runs = list_tracked_runs()
    estimate = detlab.train(
        "fcos", str(shards.folder), dry_run=True, workers=1, storage=tmp_path, **TINY_CONFIG | {"epochs": 50}
    )
    assert not list(tmp_path.iterdir())
    assert list_tracked_runs() == initial_runs

    assert (estimate.steps, estimate.workers, estimate.precision) == (400, 1, "fp32")
    assert estimate.train_seconds == pytest.approx(400 * 8 / estimate.images_per_second)
    assert estimate.seconds == pytest.approx(
        estimate.start_seconds + estimate.train_seconds + estimate.validation_seconds
    )
    assert min(estimate.start_seconds, estimate.validation_seconds) > 0
    assert estimate.data_bytes == sum(
        file.get_size() for file in shards.folder.list_children() if file.name.endswith(".parquet")
    )
    assert 100e6 < estimate.memory_bytes < 10e9

    job = make_train_job(shards, "estimated")
    events = iter_training_events(job)
    next(event for event in events if isinstance(event, ValidationEvent))
    next(events)
    events.close()
    assert estimate.checkpoint_bytes == pytest.approx(
        (job.run / BEST_CHECKPOINT_FILE).get_size() + 2 * (job.run / LAST_CHECKPOINT_FILE).get_size(), rel=0.05
    )

    _print_dry_run_estimate(
        estimate.model_copy(update={"gpu_bytes": 3 * 10**9, "gpu_capacity_bytes": 8 * 10**9, "seconds": 9000})
    )
    output = capsys.readouterr().out
    assert "3.0 GB of the GPU's 8.0 GB" in output
    assert "in about 2.5 h" in output
