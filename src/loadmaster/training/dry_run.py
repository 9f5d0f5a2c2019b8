"""`train --dry-run`: the first examples as the model will see them. It needs no weights and no devices."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

from rich.text import Text

from loadmaster.config.errors import visible
from loadmaster.config.job import Job
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from loadmaster.data.encoding import IGNORED, Ids
from loadmaster.data.store import Examples
from loadmaster.planner.request import open_job
from loadmaster.report.findings import PlainConsole
from loadmaster.report.wording import count
from loadmaster.tasks import find_task, prepare_data
from loadmaster.training.progress import data_lines

_SHOWN_EXAMPLES = 3
_SHOWN_SEQUENCES = 3  # Of one example.
_MAX_CHARACTERS = 2000  # Of a stretch that is trained, or that is not.
_MIN_COUNTED_RUN = 8  # Of one token, such as an image's.
_OPEN, _CLOSE = "⟦", "⟧"


def print_examples(model: str, data: str, job: Job) -> None:
    """Print the first examples, once all of the data has been read and checked as it is for a run."""
    console = PlainConsole(soft_wrap=True)
    source, job = open_job(model, job)
    find_task(job).model_class(source, media=True)
    tokenizer = read_tokenizer(source, job)
    with tempfile.TemporaryDirectory(prefix="loadmaster-") as folder:
        stored = prepare_data(data, job, source, tokenizer, Path(folder), lambda note: console.print(f"note: {note}"))
        examples = Examples(stored.train)
        tokenizer = examples.processor.tokenizer if stored.train.processor else tokenizer
        console.print("\n".join(line for summary in stored.summaries for line in data_lines(summary, stored.job)))
        console.print(
            f"       {int(examples.labelled.sum()):,} trained tokens an epoch; "
            f"the longest sequence has {int(examples.input_lengths.max()):,} tokens"
        )
        bounds = examples.bounds
        for number, (start, end) in enumerate(itertools.pairwise(bounds[: _SHOWN_EXAMPLES + 1]), 1):
            for index in range(start, min(end, start + _SHOWN_SEQUENCES)):
                place = f", sequence {index - start + 1} of {end - start}" if end - start > 1 else ""
                console.print(_sequence(examples, index, f"example {number}{place}", tokenizer, source.encoder_decoder))
    console.print(f"\nTrained tokens stand between {_OPEN} and {_CLOSE}. Nothing was trained or saved.")


def _sequence(examples: Examples, index: int, title: str, tokenizer: Any, encoder_decoder: bool) -> Text:
    (inputs, labels), call = examples[index], examples.call(index)
    tokens = len(inputs) + (len(labels) if encoder_decoder else 0)
    text = Text(f"\n{title}: {count(tokens, 'token')}, {examples.labelled[index]:,} trained\n", "bold")
    lines = [Text(visible(f"{each.kind}: {each.path or 'embedded'}")) for each in call.attachments]
    if not encoder_decoder:
        lines.append(_marked(tokenizer, inputs, (labels != IGNORED).tolist()))
    else:
        if call.options or not call.attachments:
            lines.append(Text("source: ") + _marked(tokenizer, inputs, [False] * len(inputs)))
        lines.append(Text("target: ") + _marked(tokenizer, labels, [True] * len(labels)))
    return Text.assemble(text, Text("\n").join(lines))


def _marked(tokenizer: Any, ids: Ids, trained: list[bool]) -> Text:
    text, start = Text(), 0
    for is_trained, stretch in itertools.groupby(trained):
        end = start + len(list(stretch))
        words = visible(_decoded(tokenizer, ids[start:end].tolist(), ids[max(start - 1, 0) : start].tolist()))
        if (left_out := len(words) - _MAX_CHARACTERS) > 0:
            half = _MAX_CHARACTERS // 2
            words = f"{words[:half]} [{left_out:,} more characters] {words[-half:]}"
        text.append(_OPEN + words + _CLOSE if is_trained else words, "green" if is_trained else None)
        start = end
    return text


def _decoded(tokenizer: Any, ids: list[int], before: list[int]) -> str:
    """Decode `ids` after the token before them, since a tokenizer drops the space that opens a text."""

    def decode(some: list[int]) -> str:
        return tokenizer.decode(some, clean_up_tokenization_spaces=False)

    runs = [(token, len(list(run))) for token, run in itertools.groupby(ids)]
    pieces = []
    for counted, group in itertools.groupby(runs, key=lambda run: run[1] >= _MIN_COUNTED_RUN):
        if counted:
            pieces += [f"{decode([token])}×{length}" for token, length in group]
        else:
            some = [token for token, length in group for _ in range(length)]
            pieces.append(decode(before + some).removeprefix(decode(before)))
        before = []
    return "".join(pieces)
