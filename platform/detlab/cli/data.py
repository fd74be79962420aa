"""`detlab data`: check, prepare and download datasets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import detlab
from detlab.cli.data_options import add_data_argument
from detlab.cli.options import JsonOption
from detlab.cli.output import console, print_result

if TYPE_CHECKING:
    from detlab_pipelines.source import Source

app = typer.Typer(help="Check, prepare and download datasets.", no_args_is_help=True)


@app.command()
@add_data_argument
def check(
    data: Source,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot class balance, box sizes and examples to this file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Report a dataset's statistics and problems. Read-only."""
    from detlab.cli.data_output import print_report

    report = detlab.data.check(data, sheet=sheet)
    print_result(as_json, report.model_dump(mode="json"), lambda: print_report(report))
    if not report.usable:
        if as_json:
            errors = [f"{finding.file}: {finding.message}" for finding in report.findings if finding.level == "error"]
            typer.echo(errors[0], err=True)
        raise typer.Exit(2)


@app.command()
@add_data_argument
def prepare(
    data: Source,
    out: Annotated[str, typer.Option(metavar="DIR", help="Output directory or URI for the shards.")],
    as_json: JsonOption = False,
) -> None:
    """Check a dataset and write it as Parquet shards. Other commands do this automatically, into a cache."""
    from detlab.cli.data_output import describe_shards, print_shards

    dataset = detlab.data.prepare(data, out=out)
    print_result(as_json, describe_shards(dataset), lambda: print_shards(dataset))


@app.command()
def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help="voc2007, voc2012 or coco2017.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Parent directory ($DETLAB_HOME/datasets).")] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="A server that has the same archives.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Download, verify and extract a public dataset. Rerun to resume."""
    directory = detlab.data.download(name, out=out, mirror=mirror)
    document = {"name": name, "path": str(directory)}
    print_result(as_json, document, lambda: console.print(f"{name} is ready: --data {directory}", soft_wrap=True))
