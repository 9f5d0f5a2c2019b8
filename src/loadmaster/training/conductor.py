"""The parent's part of a run: check everything, start the workers, publish the result."""

import os
from collections.abc import Callable

import torch

from loadmaster.data.order import count_steps
from loadmaster.data.preparation import prepare_data
from loadmaster.errors import require_package
from loadmaster.hardware.devices import Device
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.selection import select_devices
from loadmaster.job import DEFAULT_MAX_LENGTH, Job
from loadmaster.launching.workers import run_workers
from loadmaster.models.files import fetch_weights
from loadmaster.models.lora import resolve_lora
from loadmaster.models.source import open_source
from loadmaster.planning.defaults import default_plan
from loadmaster.plans import Pins
from loadmaster.training.assignment import Assignment
from loadmaster.training.events import Activity, Inbox, Listener, Notice, Prepared
from loadmaster.training.output import SNAPSHOTS, claim_output
from loadmaster.training.run import Recorder, Run


def conduct(
    model: str,
    data: str,
    job: Job,
    pins: Pins,
    devices: str | None,
    out: str | os.PathLike[str],
    listen: Listener,
) -> Run:
    def tell(message: str) -> None:
        listen(Notice(message))

    if job.method == "qlora":
        require_package("bitsandbytes", "--method qlora")
    if job.optimizer in {"adamw-8bit", "paged-adamw"}:
        require_package("bitsandbytes", f"--optimizer {job.optimizer}")
    chosen = select_devices(devices, lambda: _gpus_torch_can_use(tell), tell)
    with claim_output(out, job.overwrite, model) as output:
        listen(Activity("reading the model and the data"))
        source = open_source(model)
        job = job.with_defaults(max_length=min(DEFAULT_MAX_LENGTH, source.trained_length))
        job = resolve_lora(job, source.config)
        plan = default_plan(job, chosen, pins)
        stored = prepare_data(data, job, source, output.scratch, tell)
        fetch_weights(source.name)  # Last, since it is the one slow download.
        source.tokenizer.save_pretrained(output.scratch / "tokenizer")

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
            pad_id=source.pad_id,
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


def _gpus_torch_can_use(tell: Callable[[str], None]) -> list[Device]:
    gpus = visible_gpus(os.environ)
    if gpus and not torch.backends.cuda.is_built():
        tell(f"torch {torch.__version__} was built without CUDA, so it cannot use this machine's GPUs.")
        return []
    return gpus
