"""`detlab inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import detlab
from detlab.cli.data_options import add_data_option
from detlab.cli.options import (
    ConfigOption,
    DetectorArgument,
    JsonOption,
    OverridesArgument,
    RecipeOption,
    StorageOption,
    parse_override_arguments,
)
from detlab.cli.output import console, print_notes, print_result, print_table

if TYPE_CHECKING:
    from detlab.api.inspect import InspectionResult
    from detlab_pipelines.source import Source


@add_data_option
def inspect(
    detector: DetectorArgument,
    data: Source,
    overrides: OverridesArgument = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Output directory. By default under $DETLAB_HOME.")
    ] = None,
    sample: Annotated[int, typer.Option(min=1, metavar="N", help="Maximum training images to sample.")] = 1000,
    pictures: Annotated[int, typer.Option(min=0, metavar="N", help="Number of images to visualize.")] = 8,
    augmented: Annotated[
        bool, typer.Option("--augmented", help="Also draw that many training batches, as the network receives them.")
    ] = False,
    recipe: RecipeOption = "default",
    config: ConfigOption = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Visualize a detector's label assignment. Counts the ground-truth boxes that get no positive sample."""
    result = detlab.inspect(
        detector,
        data,
        out=out,
        sample=sample,
        pictures=pictures,
        augmented=augmented,
        recipe=recipe,
        config=config,
        storage=storage,
        settings=parse_override_arguments(overrides),
    )
    print_result(as_json, result, lambda: _print_inspection(result))


def _print_inspection(result: InspectionResult) -> None:
    coverage = result.coverage
    sample_text = "all" if result.images == result.of_images else f"a random {result.images:,} of the"
    scales = f" at any of the scales {', '.join(map(str, result.scales))}" if result.scales != [1] else ""
    console.print(
        f"{result.detector}, on {sample_text} {result.of_images:,} training images with boxes, not augmented:\n"
        f"{coverage.missed:,} of {coverage.boxes:,} boxes ({coverage.missed_share:.1%}) "
        f"get no positive sample{scales}.\n"
    )
    for title, groups in (("size in input pixels", result.by_size), ("class", result.by_class)):
        rows = [
            (name, f"{group.boxes:,}", f"{group.missed:,} ({group.missed_share:.1%})", f"{group.median_positives:g}")
            for name, group in groups.items()
        ]
        print_table([title, "boxes", "with no positive", "median positives"], rows)
        console.print()
    if result.anchors:
        shapes = " ".join(f"{width:.0f}x{height:.0f}" for width, height in result.anchors.shapes)
        console.print(f"Anchors, width x height, with a mean best IoU of {result.anchors.mean_best_iou:.3f}: {shapes}")
    if result.fitted:
        console.print("Fitted: " + " ".join(f"{key}={value}" for key, value in result.fitted.items()))
    print_notes(result.notes)
    console.print(f"Visualizations: {result.folder}", soft_wrap=True)
