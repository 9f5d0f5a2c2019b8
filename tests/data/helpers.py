from pathlib import Path

import transformers

from loadmaster import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.columns import recognise
from loadmaster.data.readers.sources import open_splits
from loadmaster.data.store import Examples
from loadmaster.tasks import prepare_data
from tests.support import tiny


def read(path, encoder_decoder=False, **options):
    """The examples of a file, before tokenizing. None stands for one with an empty cell."""
    job = Job(**options)
    records = [record for part in open_splits(str(path), job)["train"] for record in part.read()]
    columns = recognise(records[0], job, encoder_decoder)
    return [columns.example(record) for record in records]


def fields(path, **options):
    """The fields of each record of a file."""
    return [record.fields for part in open_splits(str(path), Job(**options))["train"] for record in part.read()]


def quotes_read_two_ways(rows):
    """Whether a cell has both a tab and a line break, so that in a TSV file its lines could pass for rows."""
    return any("\t" in "".join(row) and "\n" in "".join(row) for row in rows)


def pairs(path, **options):
    return [example and (example.source, example.target) for example in read(path, **options)]


class Prepared:
    def __init__(self, data, folder, tokenizer=None, config=None, **options):
        self.tokenizer = tokenizer or tiny.tokenizer()
        source = ModelSource("tiny", config or transformers.LlamaConfig())
        scratch = Path(folder, "scratch")
        scratch.mkdir(exist_ok=True)
        self.notices = []
        stored = prepare_data(
            str(data), Job(**{"max_length": 500} | options), source, self.tokenizer, scratch, self.notices.append
        )
        self.stored, self.summary = stored, stored.summaries[0]
        self.train = Examples(stored.train)
        self.held_out = stored.held_out and Examples(stored.held_out)

    def texts(self, examples=None):
        """For each example, what the model reads and what it is trained to write."""
        examples = examples or self.train
        return [
            (self.tokenizer.decode(inputs.tolist()), self.tokenizer.decode(labels[labels != -100].tolist()))
            for inputs, labels in map(examples.__getitem__, range(len(examples)))
        ]
