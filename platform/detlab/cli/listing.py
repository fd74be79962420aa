"""`detlab detectors`, `detlab runs` and `detlab ui`."""

from typing import TYPE_CHECKING, Annotated

import typer

import detlab
from detlab.cli.options import ClusterOption, JsonOption, StorageOption
from detlab.cli.output import console, format_setting_value, print_result, print_table

if TYPE_CHECKING:
    from detlab.api.detectors import DetectorInfo
    from detlab.tracking.queries import TrackedRun


def detectors(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Show this detector's config keys and search space.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the detectors, or one detector's config keys."""
    detector_infos = detlab.detectors(name)
    rows = [(detector.name, detector.family, detector.idea) for detector in detector_infos]
    print_result(
        as_json,
        detector_infos,
        lambda: _print_settings(detector_infos[0]) if name else print_table(["name", "family", "idea"], rows),
    )


def runs(storage: StorageOption = None, cluster: ClusterOption = None, as_json: JsonOption = False) -> None:
    """List the runs in MLflow."""
    tracked_runs = detlab.runs(storage=storage, cluster=cluster)
    rows = [_format_run_row(run) for run in tracked_runs]
    headers = ["name", "status", "detector", "ap", "ap50", "started"]
    print_result(
        as_json, tracked_runs, lambda: print_table(headers, rows) if rows else console.print("There are no runs yet.")
    )


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port to serve on.")] = 5000,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    cluster: ClusterOption = None,
) -> None:
    """Serve the MLflow UI for the runs."""
    detlab.ui(port=port, browser=browser, cluster=cluster)


def _format_run_row(run: TrackedRun) -> tuple[object, ...]:
    detector, started = run.params.get("detector.name"), f"{run.started:%Y-%m-%d %H:%M}"
    return run.name, run.status, detector, run.metrics.get("ap"), run.metrics.get("ap50"), started


def _print_settings(detector: DetectorInfo) -> None:
    from detlab_detectors.settings import Range

    search_space = {
        key: f"{domain.low:g} to {domain.high:g}" if isinstance(domain, Range) else ", ".join(map(str, domain.options))
        for key, domain in (detector.search | detector.decoding_search).items()
    }
    console.print(f"{detector.idea}\nRecipes: {', '.join(detector.recipes)}\n")
    print_table(
        ["key", "default", "kind", "search space", "description"],
        (
            (
                setting.key,
                format_setting_value(setting.default),
                setting.kind,
                search_space.get(setting.key),
                setting.description,
            )
            for setting in detector.settings
        ),
    )
