"""`detlab submit`, `detlab jobs` and `detlab cluster`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import detlab
from detlab.cli.options import ClusterOption, JsonOption
from detlab.cli.output import console, print_result, print_table

if TYPE_CHECKING:
    from detlab.cluster.findings import ClusterCheck

jobs_app = typer.Typer(help="List, read and stop a cluster's jobs.", no_args_is_help=True)
cluster_app = typer.Typer(help="Check a cluster config file or a running cluster.", no_args_is_help=True)

VERSION_COLUMNS = ("python", "ray", "torch")
AddressOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Dashboard URL of any Ray cluster, such as http://127.0.0.1:8265.")
]
EnvironmentOption = Annotated[
    list[str] | None, typer.Option("--env", metavar="NAME=VALUE", help="Set an environment variable for the job.")
]
JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="An id from `detlab jobs list`.")]


def submit(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="After --, any detlab command as you would run it locally.")
    ],
    cluster: ClusterOption = None,
    address: AddressOption = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the job is submitted.")] = False,
    env: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a command on a cluster. Uploads the local code, config and data, and exits with the job's status."""
    job = detlab.submit(*command, cluster=cluster, address=address, detach=detach, env=_parse_environment(env))
    if as_json or (detach and "--json" in command):
        print_result(True, replace(job, log=None), print)
    elif job.result is not None:
        print_result(True, job.result, print)
    elif detach:
        print(job.id)
    raise typer.Exit(job.exit_status or 0)


@jobs_app.command("list")
def list_jobs(cluster: ClusterOption = None, address: AddressOption = None, as_json: JsonOption = False) -> None:
    """List the jobs submitted since the cluster started."""
    jobs = detlab.jobs.list(cluster=cluster, address=address)
    rows = [(job.id, job.status, job.exit_status, f"{job.started:%Y-%m-%d %H:%M}", job.command) for job in jobs]
    headers = ["job", "status", "exit", "started", "command"]
    print_result(as_json, jobs, lambda: print_table(headers, rows) if rows else console.print("There are no jobs yet."))


@jobs_app.command()
def logs(
    job: JobArgument,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    follow: Annotated[bool, typer.Option("--follow", help="Stream the log, and exit with the job's status.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a job's log."""
    job_info = detlab.jobs.logs(job, cluster=cluster, address=address, follow=follow)

    def render() -> None:
        sys.stdout.write("" if follow else job_info.log or "")
        if job_info.result is not None:
            console.print_json(data=job_info.result, highlight=False)
        if job_info.outputs:
            console.print(f"Output files: {job_info.outputs}", soft_wrap=True)

    print_result(as_json, job_info, render)
    raise typer.Exit((job_info.exit_status or 0) if follow else 0)


@jobs_app.command()
def stop(
    job: JobArgument, cluster: ClusterOption = None, address: AddressOption = None, as_json: JsonOption = False
) -> None:
    """Stop a job as Ctrl-C would. Resubmit the command to resume from its checkpoint."""
    job_info = detlab.jobs.stop(job, cluster=cluster, address=address)
    print_result(as_json, job_info, lambda: console.print(f"{job_info.id} has {job_info.status}."))


@cluster_app.command()
def check(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A `ray up` config; by default cluster.yaml.")
    ] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="All-reduce workers, autoscaled if needed. By default one per running GPU."
        ),
    ] = None,
    storage: Annotated[str | None, typer.Option(metavar="URI", help="Test this URI, not the cluster's.")] = None,
    env: EnvironmentOption = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Timeout for checking a running cluster.")] = 180,
    as_json: JsonOption = False,
) -> None:
    """Validate a cluster config file. With --cluster or --address, probe each node of the running cluster."""
    result = detlab.cluster.check(
        file,
        cluster=cluster,
        address=address,
        workers=workers,
        storage=storage,
        env=_parse_environment(env),
        timeout=timeout,
    )
    print_result(as_json, asdict(result) | {"usable": result.usable}, lambda: _print_cluster_check(result))
    raise typer.Exit(0 if result.usable else 2)


def _parse_environment(assignments: list[str] | None) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments or ()):
        raise typer.BadParameter("expected NAME=VALUE", param_hint="--env")
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def _print_cluster_check(result: ClusterCheck) -> None:
    if result.nodes:
        console.print(f"Storage: {result.storage}\nMLflow: {result.mlflow}\n", soft_wrap=True)
        rows = []
        for node in result.nodes:
            statuses = [status if status in ("ok", "not used") else "failed" for status in (node.storage, node.mlflow)]
            rows.append(
                [node.address, f"{node.cpus:g}", node.gpus, *map(node.versions.get, VERSION_COLUMNS), *statuses]
            )
        print_table(["node", "CPUs", "GPUs", *VERSION_COLUMNS, "storage", "MLflow"], rows)
        console.print()
    if all_reduce := result.all_reduce:
        console.print(
            f"An all-reduce of {all_reduce.megabytes:.0f} MB over {all_reduce.workers} x "
            f"{' or '.join(all_reduce.devices)}, on {all_reduce.nodes} of the nodes, "
            f"took {all_reduce.seconds * 1000:,.0f} ms and gave the correct sum.",
            soft_wrap=True,
        )
    for finding in result.findings:
        style = "red" if finding.level == "error" else "yellow"
        console.print(f"{finding.level.capitalize()}: {finding.message}", style=style, soft_wrap=True)
    if result.usable:
        console.print("No errors.")
