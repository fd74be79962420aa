"""Terminal and JSON output of `detlab data`."""

from itertools import groupby
from typing import Any

from rich.table import Table

from detlab.cli.output import console
from detlab_pipelines.checks.report import DatasetReport
from detlab_pipelines.findings import FindingKind
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.shards.dataset import Dataset

_MAX_PRINTED_FINDINGS = 5  # of each kind
_MAX_PRINTED_CLASSES = 24
_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def print_report(report: DatasetReport) -> None:
    if report.splits:
        console.print(f"{report.format}, {len(report.classes):,} classes", style="bold")
        console.print(_build_count_table(report))
    for name, findings in groupby(report.findings, key=lambda finding: finding.kind):
        kind, count = FindingKind[name.upper()], report.counts[name]
        console.print(f"\n{kind.level}: {kind.heading} ({count:,})", style=_LEVEL_STYLES[kind.level])
        for finding in list(findings)[:_MAX_PRINTED_FINDINGS]:
            console.print(f"  {finding.file}: {finding.message}", soft_wrap=True)
        if count > _MAX_PRINTED_FINDINGS:
            console.print(f"  and {count - _MAX_PRINTED_FINDINGS:,} more, which --json lists", style="dim")
    console.print()
    printed_headings = tuple(FindingKind[name.upper()].heading for name in report.counts)
    for note in report.notes:
        if not note.startswith(printed_headings):
            console.print(note, soft_wrap=True)
    if report.splits:
        sheet = f"Summary sheet: {report.sheet}" if report.sheet else "To see the boxes, add --sheet sheet.png."
        console.print(sheet, soft_wrap=True)
    verdict, style = ("is usable", "bold green") if report.usable else ("is not usable", _LEVEL_STYLES["error"])
    console.print(f"The data {verdict}.", style=style)


def describe_shards(dataset: Dataset) -> dict[str, Any]:
    manifest = dataset.manifest
    return {
        "path": str(dataset.folder),
        "fingerprint": manifest.fingerprint,
        "format": manifest.format,
        "classes": [category.name for category in manifest.categories],
        "splits": {
            name: {"images": split.images, "boxes": split.boxes, "shards": len(split.shards)}
            for name, split in manifest.splits.items()
        },
        "notes": manifest.notes,
    }


def print_shards(dataset: Dataset) -> None:
    for name, split in dataset.manifest.splits.items():
        crowd_count = GroundTruth.from_table(dataset.read_ground_truth_table(name)).crowd.sum()
        crowd_text = f", {crowd_count:,} crowd or ignored" if crowd_count else ""
        console.print(f"{name}: {split.images:,} images, {split.boxes - crowd_count:,} boxes{crowd_text}")
    for note in dataset.manifest.notes:
        console.print(note, style="yellow", soft_wrap=True)
    console.print(f"The shards are ready: --data {dataset.folder}", soft_wrap=True)


def _build_count_table(report: DatasetReport) -> Table:
    splits = report.splits.values()
    table = Table("", box=None)
    for heading in report.splits:
        table.add_column(heading, justify="right")

    def add_count_row(title: str, counts: list[int]) -> None:
        table.add_row(title, *(f"{count:,}" for count in counts))

    add_count_row("images", [split.images for split in splits])
    add_count_row("  without boxes", [split.empty_images for split in splits])
    add_count_row("max boxes per image", [split.most_boxes for split in splits])
    add_count_row("boxes", [split.boxes for split in splits])
    for size, label in (("small", "under 32 px"), ("medium", "32 to 96 px"), ("large", "over 96 px")):
        add_count_row(f"  {label}", [split.box_sizes[size] for split in splits])
    if any(split.crowd_boxes for split in splits):
        add_count_row("  crowd or ignored", [split.crowd_boxes for split in splits])
    table.add_row("classes")
    classes = sorted(report.classes, key=lambda name: -sum(split.per_class[name] for split in splits))
    hidden_indices = range(_MAX_PRINTED_CLASSES // 2, len(classes) - _MAX_PRINTED_CLASSES // 2)
    for index, name in enumerate(classes):
        if index not in hidden_indices:
            add_count_row(f"  {name}", [split.per_class[name] for split in splits])
        elif index == hidden_indices.start:
            table.add_row(f"  ({len(hidden_indices):,} more)", style="dim")
    return table
