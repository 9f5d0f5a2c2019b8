"""`loadmaster launch`."""

import os
import sys
from typing import Annotated

import typer

from loadmaster.config.errors import visible


def launch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python training script.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's own arguments.")] = None,
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Local GPUs as 0,2, or CPU workers as 2xcpu. Default: the free GPUs."),
    ] = None,
    count: Annotated[int | None, typer.Option(metavar="N", min=1, help="Take only N of the free GPUs.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the GPUs are free.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, print the command, and start nothing.")] = False,
    nodes: Annotated[int | None, typer.Option(metavar="N", min=1, help="Machines. Default: Slurm's, or 1.")] = None,
    node_rank: Annotated[int | None, typer.Option(metavar="N", min=0, help="This machine's number, from 0.")] = None,
    rendezvous: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="The first machine, as the others reach it.")
    ] = None,
) -> None:
    """Check a script, and start it through torchrun on the free GPUs."""
    from loadmaster.launch.scripts import LaunchRequest, prepare, supervise
    from loadmaster.report.findings import PlainConsole, print_explanation, print_findings

    def log(text: str) -> None:
        print(visible(text), file=sys.stderr, flush=True)

    request = LaunchRequest(
        script=script,
        arguments=tuple(arguments or ()),
        devices=devices,
        count=count,
        wait=wait and not dry_run,
        nodes=nodes,
        node_rank=node_rank,
        rendezvous=rendezvous,
    )
    with prepare(request, os.environ, log) as start:
        print_findings(PlainConsole(stderr=True), start.check.findings)
        if not start.check.ok:
            log("Nothing was started.")
            raise typer.Exit(1)
        if dry_run:
            print(visible(start.command_line()))
            return
        log(f"Starting {script} on {', '.join(map(str, start.devices))}.")
        status, explanation = supervise(start)
    if explanation:
        log(f"\n{script} failed with status {status}.\n")
        if explanation.findings or explanation.first_error:
            print_explanation(explanation, stderr=True)
    raise typer.Exit(status)
