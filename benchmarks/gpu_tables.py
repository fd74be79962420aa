"""Format the results of gpu_suite.py as the Markdown tables of docs/performance.md."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernels import KERNEL_PATTERNS

Results = dict[str, dict[str, Any]]  # by item name


def format_tables(results: Results) -> str:
    tables = [
        (
            ["Detector", "`execution`", "VOC07 mAP", "Images/s", "Data wait", "First report", "Whole command"],
            list_training_rows(results),
        ),
        (["Case", "Side", "Images/s", "detlab's ratio", "Memory", "Cold compile"], list_speed_rows(results)),
        (["Case", "Side", "Kernels", *(f"{kind}, ms" for kind in KERNEL_PATTERNS)], list_kernel_rows(results)),
        (["Command", "Trials", "Per GPU", "Whole command", "Best VOC07 mAP"], list_search_rows(results)),
        (["Detector", "Settings", "VOC07 mAP"], list_accuracy_rows(results)),
    ]
    return "\n\n".join(format_table(header, rows) for header, generator in tables if (rows := list(generator)))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def list_training_rows(results: Results) -> Iterator[list[object]]:
    for result in results.values():
        if "data_wait" in result:
            yield [
                f"`{result['detector']}`",
                f"`{result['execution']}`",
                f"{result['metrics']['ap50']:.3f}",
                f"{result['images_per_second']:.0f}",
                f"{result['data_wait']:.1%}",
                f"{result['first_report_seconds']:.0f} s",
                f"{result['seconds']:.0f} s",
            ]


def list_timings(results: Results) -> list[dict[str, Any]]:
    return [row for result in results.values() for row in result.get("rows", ()) if "images_per_second" in row]


def list_speed_rows(results: Results) -> Iterator[list[object]]:
    """The ratio is that of detlab's fastest side of the case to the row's."""
    timings = list_timings(results)
    compile_seconds = {(row["case"], row["side"]): row["seconds"] for row in results.values() if "side" in row}
    for row in timings:
        rates = [other["images_per_second"] for other in timings if other["case"] == row["case"] and is_detlab(other)]
        seconds = compile_seconds.get((row["case"], row["side"]))
        yield [
            f"`{row['case']}`",
            row["side"],
            f"{row['images_per_second']:.0f}",
            f"{max(rates) / row['images_per_second']:.2f}" if rates and not is_detlab(row) else "",
            f"{row['peak_gib']:.1f} GiB" if row["peak_gib"] else "",
            f"{seconds:.0f} s" if seconds else "",
        ]


def is_detlab(row: dict[str, Any]) -> bool:
    return row["side"].startswith("detlab")


def list_kernel_rows(results: Results) -> Iterator[list[object]]:
    for row in list_timings(results):
        if kernels := row.get("kernels"):
            times = (f"{kernels['milliseconds_by_kind'].get(kind, 0):.1f}" for kind in KERNEL_PATTERNS)
            yield [f"`{row['case']}`", row["side"], f"{kernels['count']:,}", *times]


def list_search_rows(results: Results) -> Iterator[list[object]]:
    for result in results.values():
        if trials := result.get("trials"):
            best = max(trial["metrics"].get("ap50", 0) for trial in trials)
            yield [
                f"`{result['command']}`",
                len(trials),
                result["per_gpu"],
                f"{result['seconds']:.0f} s",
                f"{best:.3f}",
            ]


def list_accuracy_rows(results: Results) -> Iterator[list[object]]:
    for result in results.values():
        for trial in result.get("trials", ()):
            if trial["entry"] and trial["metrics"]:
                yield [f"`{trial['entry']}`", f"`{' '.join(result['settings'])}`", f"{trial['metrics']['ap50']:.3f}"]
