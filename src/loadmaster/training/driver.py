"""The driver of a run: check everything, start the workers, publish the result."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, LoadmasterError, is_full_disk, listing, require_package
from loadmaster.config.files import room_for
from loadmaster.config.job import Job
from loadmaster.config.options import PathLike, sort_into
from loadmaster.config.plan import Loop, Overrides, Plan, read_plan
from loadmaster.data.batching.feed import count_steps
from loadmaster.hardware.selection import Hardware
from loadmaster.launch.claims import RunClaims
from loadmaster.launch.failures import full_disk
from loadmaster.launch.rendezvous import Cluster, find_rendezvous
from loadmaster.models.results import unheeded_stops
from loadmaster.planner.planner import PlanRequest
from loadmaster.planner.request import find_machine
from loadmaster.training import progress
from loadmaster.training.attempts import train_to_the_end
from loadmaster.training.events import Activity, Event, Listener, Prepared, WorkerConfig, as_notices
from loadmaster.training.inputs import AnotherJobError, Inputs, find_untrained_tokens, read_inputs
from loadmaster.training.nodes import MultiNode, SingleNode
from loadmaster.training.output import Output, already_holds, claim_output
from loadmaster.training.planning import as_saved, check_runnable, plan_run, replay, require_disk
from loadmaster.training.progress import ProgressView
from loadmaster.training.results import BEST, SNAPSHOTS
from loadmaster.training.resumption import CHECKPOINTS, Origin, checkpoint_bytes, identify_weights
from loadmaster.training.run import RUN_FILE, Run
from loadmaster.training.trackers import Trackers


@dataclass(frozen=True)
class _RunRequest:
    model: str
    data: str
    job: Job
    overrides: Overrides
    out: PathLike
    listen: Listener
    saved: Plan | None
    stop_after: int | None


def run_training(
    model: str,
    data: str,
    job: Job,
    hardware: Hardware,
    overrides: Overrides,
    out: PathLike,
    listen: Listener,
    saved: Plan | None = None,
    stop_after: int | None = None,
) -> Run:
    """Claim this node's devices, and run the job. If a `saved` plan is replayed, it has set `hardware` and `overrides`.

    With `stop_after`, the run stops after that step as it would on a signal.
    """
    log = as_notices(listen)
    if job.method == "qlora":
        require_package("bitsandbytes", "--method qlora")
    if job.optimizer in {"adamw-8bit", "paged-adamw"}:
        require_package("bitsandbytes", f"--optimizer {job.optimizer}")
    machine = find_machine(replace(hardware, nodes=1), log)
    check_runnable(machine)
    asked = _RunRequest(model, data, job, overrides, out, listen, saved, stop_after)
    rendezvous = find_rendezvous(
        hardware.nodes if hardware.nodes > 1 else None, hardware.node_rank, hardware.rendezvous, os.environ
    )
    try:
        with contextlib.ExitStack() as held:
            # A launcher has chosen the GPUs, and may hold their claims itself.
            named = bool(hardware.devices) or "TORCHELASTIC_RUN_ID" in os.environ
            claims = held.enter_context(contextlib.closing(RunClaims(machine.devices, named=named, log=log)))
            machine = replace(machine, devices=claims.devices)
            if rendezvous is None:
                return _drive(asked, SingleNode(machine, log, claims))
            address = f"{rendezvous.host}:{rendezvous.port}"
            log(f"node {rendezvous.node} of {rendezvous.nodes} is waiting for the others at {address}.")
            claims.keep_only(machine.devices)
            cluster = Cluster(rendezvous)
            held.callback(cluster.leave)
            nodes = MultiNode(cluster, machine, job, log)
            return nodes.run_as_worker() if rendezvous.node else nodes.run_as_main(lambda: _drive(asked, nodes))
    except Exception as error:
        if isinstance(error, LoadmasterError) or not is_full_disk(error):
            raise
        where = getattr(error, "filename", None) or f"a file in {out} or in TMPDIR"
        raise full_disk(f"{where} cannot be written.") from None


def _drive(asked: _RunRequest, nodes: SingleNode) -> Run:
    job, log = asked.job, as_notices(asked.listen)
    with claim_output(asked.out, job, asked.model) as output:
        asked.listen(Activity("reading the model and the data"))
        read = functools.partial(read_inputs, asked.model, asked.data, job, output.scratch, log)
        if output.published:
            log(f"the run that was stopped while its result moved into {output.folder} is now finished.")
            with contextlib.suppress(AnotherJobError):
                read(_without_own_adapter(output.published, job, output.folder))
                return Run.from_json((output.folder / RUN_FILE).read_text(encoding="utf-8"), output.folder)
            if not job.overwrite:
                raise already_holds(output.folder)
        output, inputs = _resume_or_begin(output, job, read)
        with inputs.model.named_in_errors():
            return _train(asked, inputs, output, nodes)


def _resume_or_begin(output: Output, job: Job, read: Callable[[Origin | None], Inputs]) -> tuple[Output, Inputs]:
    """Read the inputs for an unfinished run of this very job if there is one, and else for a new run."""
    for live, origin in output.unfinished(job.overwrite):
        try:
            return replace(output, live=live), read(origin)
        except AnotherJobError as changes:
            if not job.overwrite:
                raise InputError(
                    f"{output.folder} holds an unfinished run of another job: {'; '.join(changes.args)}.",
                    "change that back to resume it, give another --out, or add --overwrite to start again.",
                ) from None
        except InputError:  # What that run fixed may be the cause, such as a commit that the hub no longer has.
            if not job.overwrite:
                raise
    return output, read(None)


def _without_own_adapter(published: Origin, job: Job, folder: Path) -> Origin:
    """Leave out an adapter that was continued in place, since the result has replaced it."""
    if not job.adapter or not Path(job.adapter).resolve().is_relative_to(folder.resolve()):
        return published
    return replace(
        published, identity={name: each for name, each in published.identity.items() if name != "the adapter"}
    )


def _train(asked: _RunRequest, inputs: Inputs, output: Output, nodes: SingleNode) -> Run:
    overrides, log = asked.overrides, as_notices(asked.listen)
    model, job, tokenizer, stored = inputs.model, inputs.job, inputs.tokenizer, inputs.data
    output.refuse_collisions(stored.tokenizer)
    checkpoints, snapshots = output.live / CHECKPOINTS, output.live / SNAPSHOTS
    machine = replace(nodes.machine, disk_bytes=room_for(output.folder, checkpoint_bytes(checkpoints)))
    request = PlanRequest(source=inputs.source, job=job, machine=machine, overrides=overrides, loop=Loop(), data=stored)
    request = as_saved(request, asked.saved) if asked.saved else request
    plan = plan_run(request, log)
    request = replace(request, machine=nodes.keep_only(plan.devices, request.machine))
    # Last, since it is the one slow download. The weights may go to the same disk.
    origin = replace(inputs.origin, identity=inputs.origin.identity | identify_weights(job, model))
    if untrained := find_untrained_tokens(inputs):
        log(f"the model never learnt {listing(untrained)}, so those rows of its embedding and head train too.")
        tokens = (*(job.add_tokens or ()), *untrained)
        job, request = replace(job, add_tokens=tokens), replace(request, job=replace(request.job, add_tokens=tokens))
        plan = plan_run(request, lambda _: None)
    if job.method != "full" and (warning := unheeded_stops(inputs.source, stored.tokenizer, tokenizer)):
        log(warning)
    plan = replace(plan, model=model.name)
    require_disk(plan, room_for(output.folder, checkpoint_bytes(checkpoints)))

    result = snapshots / BEST if job.keep_best else output.scratch / "result"
    config = WorkerConfig(
        model=model.name,
        job=job,
        plan=plan,
        steps=count_steps(stored.train.examples, job),
        train=stored.train,
        held_out=stored.held_out,
        pad_id=tokenizer.pad_token_id or 0,  # Any id serves, since padding is masked.
        summary=stored.summaries[0],
        tokenizer=str(stored.tokenizer),
        snapshots=str(snapshots),
        result=str(result),
        checkpoints=str(checkpoints),
        stop_after=asked.stop_after,
    )
    prepared = Prepared(
        model=model.name,
        job=job,
        plan=plan,
        data=stored.summaries,
        examples=stored.train.examples,
        held_out_examples=stored.held_out.examples if stored.held_out else 0,
        steps=config.steps,
        folder=output.folder,
    )
    with output.resumable(origin):
        asked.listen(prepared)
        run = train_to_the_end(config, prepared, request, output, nodes, asked.listen)
        output.publish(result, run, origin)
    return run


def train(
    model: PathLike,
    data: PathLike,
    job: Job | None = None,
    *,
    out: PathLike = "out",
    plan: Plan | PathLike | None = None,
    **options: Any,
) -> Run:
    """Fine-tune `model`, a hub id or a folder, on `data`, and save the result in `out`.

    `options` are the devices and the overrides, such as `devices="0,2"` or `recompute="all"`; `plan` fixes them all.
    Workers are processes of their own, so this works from a notebook and needs no `__main__` guard.
    Raises `InputError` for what cannot be used as given, and `RunError` if training fails.
    """
    job = job or Job()
    hardware, overrides = sort_into(options, Hardware, Overrides)
    saved = plan if plan is None or isinstance(plan, Plan) else read_plan(Path(plan))
    if saved:
        hardware, overrides = replay(saved, hardware, overrides)
    with ProgressView() as view, Trackers(job.report_to) as trackers:

        def listen(event: Event) -> None:
            trackers(event)
            view(event)

        run = run_training(os.fspath(model), os.fspath(data), job, hardware, overrides, out, listen, saved)
        view.say(progress.result(run))
    return run
