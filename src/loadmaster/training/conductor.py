"""The parent's part of a run: check everything, start the workers, publish the result."""

import os

from loadmaster.data.order import count_steps
from loadmaster.data.preparation import prepare_data
from loadmaster.errors import require_package
from loadmaster.hardware.selection import Hardware
from loadmaster.job import Job
from loadmaster.launching.workers import run_workers
from loadmaster.models.files import fetch_weights
from loadmaster.models.tokenizer import read_tokenizer
from loadmaster.planning.inquiry import find_machine, open_job
from loadmaster.planning.planner import Question
from loadmaster.plans import Loop, Pins
from loadmaster.training.assignment import Assignment
from loadmaster.training.events import Activity, Inbox, Listener, Notice, Prepared
from loadmaster.training.output import SNAPSHOTS, claim_output
from loadmaster.training.planning import check_runnable, plan_run
from loadmaster.training.run import Recorder, Run


def conduct(
    model: str,
    data: str,
    job: Job,
    hardware: Hardware,
    pins: Pins,
    out: str | os.PathLike[str],
    listen: Listener,
) -> Run:
    def tell(message: str) -> None:
        listen(Notice(message))

    if job.method == "qlora":
        require_package("bitsandbytes", "--method qlora")
    if job.optimizer in {"adamw-8bit", "paged-adamw"}:
        require_package("bitsandbytes", f"--optimizer {job.optimizer}")
    machine = find_machine(hardware, tell)
    check_runnable(machine, pins)
    with claim_output(out, job.overwrite, model, keeps_base=job.method != "full") as output:
        listen(Activity("reading the model and the data"))
        source, job = open_job(model, job)
        source.auto_class(media=True)
        tokenizer = read_tokenizer(source, job.adapter)
        stored = prepare_data(data, job, source, tokenizer, output.scratch, tell)
        plan = plan_run(Question(source=source, job=job, machine=machine, pins=pins, loop=Loop(), data=stored), tell)
        fetch_weights(source.name)  # Last, since it is the one slow download.
        (stored.processor or tokenizer).save_pretrained(output.scratch / "tokenizer")

        snapshots = output.live / SNAPSHOTS
        result = snapshots / "best" if job.keep_best else output.scratch / "result"
        steps = count_steps(stored.train.examples, job)
        Assignment(
            model=source.name,
            job=job,
            plan=plan,
            steps=steps,
            train=stored.train,
            held_out=stored.held_out,
            pad_id=tokenizer.pad_token_id or 0,  # Any id serves, since padding is masked.
            languages=stored.summaries[0].languages,
            target_lang=job.target_lang or stored.summaries[0].target_column,
            tokenizer=str(output.scratch / "tokenizer"),
            snapshots=str(snapshots),
            result=str(result),
        ).write(output.scratch)
        output.live.mkdir(exist_ok=True)
        prepared = Prepared(
            model=source.name,
            job=job,
            plan=plan,
            data=stored.summaries,
            examples=stored.train.examples,
            held_out_examples=stored.held_out.examples if stored.held_out else 0,
            steps=steps,
            folder=output.live,
        )
        listen(prepared)
        recorder, inbox = Recorder(prepared), Inbox(output.scratch)

        def relay() -> None:
            for event in inbox.take():
                recorder(event)
                listen(event)

        run_workers("loadmaster.training.worker", plan.devices, output.scratch, output.live / "logs", relay)
        run = recorder.run(output.folder)
        output.publish(result, run)
        return run
