"""The parent's part of a run: check everything, start the workers, publish the result."""

import contextlib
import errno
import functools
import os
from dataclasses import replace

from loadmaster.data.order import count_steps
from loadmaster.data.preparation import prepare_data
from loadmaster.errors import require_package
from loadmaster.hardware.selection import Hardware
from loadmaster.job import Job
from loadmaster.launching.claims import RunClaims
from loadmaster.launching.cluster import Cluster
from loadmaster.launching.failures import full_disk
from loadmaster.launching.meeting import find_meeting
from loadmaster.models.files import fetch_weights
from loadmaster.models.tokenizer import read_tokenizer
from loadmaster.planning.disk import room_for
from loadmaster.planning.inquiry import find_machine, open_job
from loadmaster.planning.planner import Question
from loadmaster.plans import Loop, Pins, Plan
from loadmaster.training.assignment import Assignment
from loadmaster.training.attempts import train_to_the_end
from loadmaster.training.events import Activity, Listener, Notice, Prepared
from loadmaster.training.nodes import Alone, Together
from loadmaster.training.output import SNAPSHOTS, claim_output
from loadmaster.training.planning import check_runnable, plan_run, require_disk
from loadmaster.training.replay import as_saved
from loadmaster.training.resumption import CHECKPOINTS, checkpoint_bytes, identify
from loadmaster.training.run import Run


def conduct(
    model: str,
    data: str,
    job: Job,
    hardware: Hardware,
    pins: Pins,
    out: str | os.PathLike[str],
    listen: Listener,
    saved: Plan | None = None,
    stop_after: int | None = None,
) -> Run:
    """`saved` is the plan that is replayed, if any. Its devices and pins are in `hardware` and `pins` already.

    With `stop_after`, the run stops after that step as it would on a signal.
    """

    def tell(message: str) -> None:
        listen(Notice(message))

    if job.method == "qlora":
        require_package("bitsandbytes", "--method qlora")
    if job.optimizer in {"adamw-8bit", "paged-adamw"}:
        require_package("bitsandbytes", f"--optimizer {job.optimizer}")
    machine = find_machine(replace(hardware, nodes=1), tell)
    check_runnable(machine)
    lead = functools.partial(_lead, model, data, job, pins, out, listen, saved, stop_after)
    meeting = find_meeting(
        hardware.nodes if hardware.nodes > 1 else None, hardware.node_rank, hardware.rendezvous, os.environ
    )
    try:
        with contextlib.ExitStack() as held:
            # A launcher has chosen the cards, and may hold their claims itself.
            named = bool(hardware.devices) or "TORCHELASTIC_RUN_ID" in os.environ
            claims = held.enter_context(contextlib.closing(RunClaims(machine.devices, named=named, tell=tell)))
            machine = replace(machine, devices=claims.devices)
            if meeting is None:
                return lead(Alone(machine, tell, claims))
            tell(f"node {meeting.node} of {meeting.nodes} is waiting for the others at {meeting.host}:{meeting.port}.")
            claims.keep_only(machine.devices)
            cluster = Cluster(meeting)
            held.callback(cluster.leave)
            nodes = Together(cluster, machine, job, tell)
            return nodes.follow() if meeting.node else nodes.lead(lambda: lead(nodes))
    except OSError as error:
        if error.errno not in {errno.ENOSPC, errno.EDQUOT}:
            raise
        raise full_disk(f"{error.filename or out} cannot be written.") from None


def _lead(
    model: str,
    data: str,
    job: Job,
    pins: Pins,
    out: str | os.PathLike[str],
    listen: Listener,
    saved: Plan | None,
    stop_after: int | None,
    nodes: Alone,
) -> Run:
    def tell(message: str) -> None:
        listen(Notice(message))

    with claim_output(out, job.overwrite, model, keeps_base=job.method != "full") as output:
        listen(Activity("reading the model and the data"))
        source, job = open_job(model, job)
        source.auto_class(media=True)
        tokenizer = read_tokenizer(source, job)
        stored = prepare_data(data, job, source, tokenizer, output.scratch, tell)
        machine = replace(nodes.machine, disk_bytes=room_for(output.folder, checkpoint_bytes(*output.lives())))
        question = Question(source=source, job=job, machine=machine, pins=pins, loop=Loop(), data=stored)
        question = as_saved(question, saved) if saved else question
        plan = plan_run(question, tell)
        question = replace(question, machine=nodes.keep_only(plan.devices, question.machine))
        weights = fetch_weights(source.name)  # Last, since it is the one slow download.
        identity = identify(job, source.name, weights, stored)
        output = output.continuing(identity, job.overwrite)
        # The weights may have gone to the same disk, and only this job's own checkpoints will be replaced.
        require_disk(plan, room_for(output.folder, checkpoint_bytes(output.live)))
        (stored.processor or tokenizer).save_pretrained(output.scratch / "tokenizer")

        snapshots = output.live / SNAPSHOTS
        result = snapshots / "best" if job.keep_best else output.scratch / "result"
        assignment = Assignment(
            model=source.name,
            job=job,
            plan=plan,
            steps=count_steps(stored.train.examples, job),
            train=stored.train,
            held_out=stored.held_out,
            pad_id=tokenizer.pad_token_id or 0,  # Any id serves, since padding is masked.
            languages=stored.summaries[0].languages,
            target_lang=job.target_lang or stored.summaries[0].target_column,
            tokenizer=str(output.scratch / "tokenizer"),
            snapshots=str(snapshots),
            result=str(result),
            checkpoints=str(output.live / CHECKPOINTS),
            stop_after=stop_after,
        )
        prepared = Prepared(
            model=source.name,
            job=job,
            plan=plan,
            data=stored.summaries,
            examples=stored.train.examples,
            held_out_examples=stored.held_out.examples if stored.held_out else 0,
            steps=assignment.steps,
            folder=output.live,
        )
        with output.resumable(identity):
            listen(prepared)
            run = train_to_the_end(assignment, prepared, question, output, nodes, listen)
        output.publish(result, run)
        return run
