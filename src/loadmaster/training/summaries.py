"""The lines that say what a run chose and what it achieved."""

from loadmaster.config.job import Job
from loadmaster.config.plan import Plan
from loadmaster.data.summary import DataSummary
from loadmaster.report import wording
from loadmaster.report.wording import count
from loadmaster.training.events import Evaluation, Loaded, Prepared
from loadmaster.training.run import Run


def choices(prepared: Prepared) -> list[str]:
    job = prepared.job
    held_out = f", {prepared.held_out_examples:,} held out" if prepared.held_out_examples else ""
    return [
        f"model  {prepared.model}, {_method(job)}",
        *(line for summary in prepared.data for line in data_lines(summary, job)),
        f"job    {count(prepared.steps, 'step')} of {job.batch_size} over {count(prepared.examples, 'example')}"
        f"{held_out}; {job.optimizer}, lr {job.lr:g} {job.schedule}, weight decay {job.weight_decay:g}, "
        f"max grad norm {job.max_grad_norm:g}",
        *plan_lines(prepared.plan),
    ]


def route(loaded: Loaded) -> str:
    rows = "sequence packing" if loaded.packed else "batches grouped by length"
    logits = "logits for labelled tokens only" if loaded.chunked else "the model's own loss"
    return f"step   {rows}, {logits}; {loaded.trainable_parameters:,} trainable parameters"


def evaluation(scores: Evaluation) -> str:
    when = f"after step {scores.step}" if scores.step else "before training"
    generation = f", BLEU {scores.bleu:.2f}, chrF {scores.chrf:.2f}" if scores.bleu is not None else ""
    generation += f", WER {scores.wer:.2f}%" if scores.wer is not None else ""
    generation += "".join(f", {name} {score:.4g}" for name, score in scores.other.items())
    return f"held-out loss {scores.loss:.4f}{generation} {when}"


def result(run: Run) -> str:
    peak_bytes = max(device.peak_bytes for device in run.devices)
    best = f" (the best, from step {run.saved_step})" if run.job.keep_best else ""
    if run.evaluations and min(each.loss for each in run.evaluations[1:]) >= run.evaluations[0].loss:
        best += ", but no step lowered the held-out loss"
    return (
        f"saved to {run.out}{best}: {run.tokens:,} tokens in {run.train_seconds:,.1f} s, "
        f"{run.tokens_per_second:,.0f} tokens/s, peak {wording.size(peak_bytes)} a device"
    )


def _method(job: Job) -> str:
    if job.method == "full":
        return "all weights"
    targets = ", ".join(job.lora_targets or ["every linear layer"])
    start = f"continuing {job.adapter}" if job.adapter else f"on {targets}"
    return f"{job.method} of rank {job.lora_rank}, alpha {job.lora_alpha:g}, {start}"


def data_lines(summary: DataSummary, job: Job) -> list[str]:
    languages = " as {} -> {}".format(*summary.languages) if summary.languages else ""
    media = f" ({summary.with_media:,} with images or clips)" if summary.with_media else ""
    lost = f", which loses {count(summary.lost, 'labelled token')}" if summary.lost else ""
    empty = f"; {summary.empty:,} left out for an empty cell" if summary.empty else ""
    return [
        f"data   {summary.name}: {count(summary.examples, 'example')}{media}, {'; '.join(summary.formats)}{languages}",
        f"       {summary.cut:,} cut at --max-length {job.max_length}{lost}; "
        f"{summary.unlabelled:,} left out with no labelled token{empty}",
    ]


def plan_lines(plan: Plan) -> list[str]:
    cards = f" (GPU {','.join(str(device.index) for device in plan.devices)})" * (plan.devices[0].kind == "cuda")
    lines = [
        f"plan   {plan.name} on {wording.machine(plan)}{cards}, {plan.precision}, "
        f"up to {plan.micro_batch_tokens:,} tokens a micro-batch, gradient checkpointing: {wording.recomputed(plan)}"
    ]
    if (fullest := wording.fullest(plan)).peak_total_bytes:
        memory = f"{wording.size(fullest.peak_total_bytes)} of {wording.size(fullest.free_bytes)}"
        host = f"{wording.size(plan.host_bytes)} of host RAM"
        lines.append(f"       estimated: {memory} on the fullest device, {host}, {wording.speed(plan)}")
    return lines
