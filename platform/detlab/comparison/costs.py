"""The costs of a run that do not depend on what else ran on its device."""

from detlab.comparison.run_data import RunData


def collect_costs(run: RunData, compared_runs: list[RunData]) -> dict[str, float]:
    """Return `parameters`, `gflops`, and `train_seconds` unless the run may have shared its device."""
    summary = run.summary
    costs = {
        "parameters": run.metadata["parameters"],
        "gflops": summary.best.cost.get("gflops"),
        "train_seconds": None if _may_have_shared_device(run, compared_runs) else summary.ended.train_seconds,
    }
    return {key: value for key, value in costs.items() if value is not None}


def _may_have_shared_device(run: RunData, compared_runs: list[RunData]) -> bool:
    if run.metadata.get("concurrent_runs", 1 if run.source.kind == "train" else None) != 1:  # 0.1.0 did not record it
        return True
    # A search schedules its trials' devices, but separate commands do not know of each other.
    return any(
        other is not run
        and (run.source.parent_id is None or other.source.parent_id != run.source.parent_id)
        and other.metadata["hardware"] == run.metadata["hardware"]
        and other.summary.started.time < run.summary.ended.time
        and run.summary.started.time < other.summary.ended.time
        for other in compared_runs
    )
