"""`loadmaster rehearse`."""

from pathlib import Path
from typing import Annotated

import typer

from loadmaster.cli.reports import ReportFile
from loadmaster.config.errors import InputError


def rehearse(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python training script, unmodified, or a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's own arguments.")] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="LIST", help="The machine, as 2xA6000. Default: the GPUs of this one.")
    ] = None,
    reserve: Annotated[str | None, typer.Option(metavar="A,B", help="Keep room on a GPU, as 0:4GiB.")] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Its free RAM. Default: this one's, or 3 × described GPUs'.")
    ] = None,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT is a module, as in: -m loadmaster train MODEL DATA.")
    ] = False,
    compute: Annotated[bool, typer.Option("--compute", help="Do the real arithmetic, for a small model.")] = False,
    processes: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=64, help="Start N ranks, as torchrun would.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Optimizer steps. Default: 2, or with --compute all.")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as JSON.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a page.")] = None,
) -> None:
    """Run a script on virtual GPUs, and say whether it will work."""
    from loadmaster.rehearsal import driver
    from loadmaster.rehearsal.view import is_our_report, print_rehearsal, render_rehearsal
    from loadmaster.report.page import is_our_page

    if report and html and report.resolve() == html.resolve():
        raise InputError(f"--report and --html are both {html}.", "give each a file of its own.")
    report_file = ReportFile("--report", report, is_our_report) if report else None
    page_file = ReportFile("--html", html, is_our_page) if html else None
    for each in filter(None, (report_file, page_file)):
        each.check()
    hardware = {"devices": devices, "reserve": reserve, "host_memory": host_memory}
    rehearsal = driver.rehearse(
        script, arguments or (), compute=compute, processes=processes, steps=steps, module=module, **hardware
    )
    print_rehearsal(rehearsal)
    if report_file:
        report_file.write(rehearsal.to_json())
    if page_file:
        page_file.write(render_rehearsal(rehearsal))
    raise typer.Exit(0 if rehearsal.ok else 1)
