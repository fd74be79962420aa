"""`detlab predict`, `detlab register` and `detlab export`."""

import shlex
from typing import Annotated, Literal

import typer

import detlab
from detlab.cli.options import (
    BatchSizeOption,
    EvalOverridesArgument,
    JsonOption,
    RunArgument,
    StorageOption,
    parse_override_arguments,
    split_overrides,
)
from detlab.cli.output import console, print_notes, print_result, print_table

MAX_PRINTED_ERRORS = 20
ThresholdOption = Annotated[
    str | None,
    typer.Option(
        metavar="SCORE|best|FILE",
        help="A confidence threshold, the run's best-F1 thresholds, or a file from `evaluate --save-thresholds`.",
    ),
]


def predict(
    run: RunArgument,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES | KEY=VALUE",
            help="Files, directories or a shard directory; then TTA and decoding overrides, such as test.flip=true.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Output directory.")],
    threshold: ThresholdOption = None,
    pictures: Annotated[bool, typer.Option("--pictures", help="Also draw the detections on each image.")] = False,
    split: Annotated[Literal["train", "val", "test"] | None, typer.Option(help="For shards; by default val.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Number of Ray workers. By default large inputs use every GPU."),
    ] = None,
    batch_size: BatchSizeOption = None,
    follow_links: Annotated[
        bool, typer.Option("--follow-links", help="Follow symbolic links that point outside the given directories.")
    ] = False,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run inference on images, and write COCO results."""
    images, settings = split_overrides(arguments)
    result = detlab.predict(
        run,
        images,
        out=out,
        threshold=threshold,
        pictures=pictures,
        split=split,
        workers=workers,
        batch_size=batch_size,
        follow_links=follow_links,
        storage=storage,
        settings=settings,
    )

    def render() -> None:
        rate = f"{result.images_per_second:,.1f} images/s"
        images_text = "1 image" if result.images == 1 else f"{result.images:,} images"
        console.print(f"{result.detections:,} detections on {images_text}, at {rate}:\n")
        print_table(["class", "detections"], [(name, f"{count:,}") for name, count in result.per_class.items()])
        console.print()
        if result.unreadable:
            console.print(f"{len(result.unreadable):,} skipped, all listed in {result.index}:", style="yellow")
        for error in result.unreadable[:MAX_PRINTED_ERRORS]:
            console.print(f"  {error}", style="yellow", soft_wrap=True)
        print_notes(result.notes)
        if threshold is None:
            print_notes([_format_threshold_advice(result.thresholds)])
        for title, path in (
            ("Results", result.results),
            ("Image ids", result.index),
            ("Visualizations", result.pictures),
        ):
            if path:
                console.print(f"{title}: {path}", soft_wrap=True)

    print_result(as_json, result, render)


def _format_threshold_advice(thresholds: dict[str, float]) -> str:
    advice = "Low-confidence detections are kept, as AP requires. To count objects, add --threshold"
    if not thresholds:
        return f"{advice} FILE, with the file from `detlab evaluate RUN --save-thresholds FILE`."
    values = " to ".join(dict.fromkeys(f"{bound(thresholds.values()):.3f}" for bound in (min, max)))
    return f"{advice} best: the thresholds with the best F1 in validation ({values})."


def register(
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model to add a version to.")],
    overrides: EvalOverridesArgument = None,
    alias: Annotated[str | None, typer.Option(metavar="NAME", help="Point this alias at the new version.")] = None,
    threshold: ThresholdOption = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a run's best checkpoint to MLflow's model registry."""
    from detlab.tracking.store import get_tracking_uri, is_local_store

    settings = parse_override_arguments(overrides)
    result = detlab.register(run, name, alias=alias, threshold=threshold, storage=storage, settings=settings)

    def render() -> None:
        environment_prefix = f"MLFLOW_TRACKING_URI={shlex.quote(get_tracking_uri())} " if is_local_store() else ""
        console.print(f"{run} is version {result.version} of {result.name}. To serve it:")
        console.print(f"  {environment_prefix}mlflow models serve -m {result.uri} --env-manager local", soft_wrap=True)

    print_result(as_json, result, render)


def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    overrides: EvalOverridesArgument = None,
    canvas: Annotated[
        str | None, typer.Option(metavar="HxW", help="Export one input size, not all that validation uses.")
    ] = None,
    images: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Verify on these, not on the run's validation images.")
    ] = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a run's best checkpoint to ONNX, verified against PyTorch."""
    settings = parse_override_arguments(overrides)
    result = detlab.export(run, out=out, canvas=canvas, images=images, storage=storage, settings=settings)

    def render() -> None:
        canvases, agreement = " or ".join(f"{height}x{width}" for height, width in result.canvases), result.agreement
        console.print(f"{result.file} ({result.megabytes:,.1f} MB) accepts any batch size at {canvases}.")
        console.print(
            f"In onnxruntime, the network's outputs are within {result.network_error:.1g} of PyTorch's, and "
            f"{agreement.matched:,} of {agreement.detections:,} detections match, "
            f"within {agreement.box_error:.1g} pixels and {agreement.score_error:.1g} in score."
        )
        print_notes(result.notes)

    print_result(as_json, result, render)
