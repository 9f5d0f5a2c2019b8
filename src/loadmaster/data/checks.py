"""Refusing sequences that the model cannot take. On a GPU, each would be a bare device-side assert in mid-run."""

import math
from typing import Any

from loadmaster.config.errors import InputError
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.encoding import Encoded, Ids


class ModelLimits:
    """The positions and the ids that a model has embeddings for."""

    def __init__(self, source: ModelSource, tokenizer: Any, vocabulary: int) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._positions = source.position_limit or math.inf
        self._vocabulary = vocabulary or math.inf

    def check(self, sequences: list[Encoded], inputs: Ids, labels: Ids) -> None:
        """`inputs` and `labels` are those of all the sequences, joined."""
        longest = max([len(each.inputs) for each in sequences] + [len(each.labels) for each in sequences])
        if max(inputs.max(), labels.max()) >= self._vocabulary or longest > self._positions:
            for sequence in sequences:
                self._check_one(sequence)

    def _check_one(self, example: Encoded) -> None:
        positions, vocabulary = self._positions, self._vocabulary
        ids = 0 if example.media and self._source.encoder_decoder else len(example.inputs)
        if (length := max(ids, len(example.labels))) > positions:
            raise InputError(
                f"{example.where}: this example has {length} tokens, but the model has {positions} positions.",
                f"give --max-length {positions} or less.",
            )
        if (largest := int(max(example.inputs.max(), example.labels.max()))) >= vocabulary:
            token = self._tokenizer.convert_ids_to_tokens(largest)
            raise InputError(
                f"{example.where}: the token {token!r} has id {largest}, but the model embeds {vocabulary} ids.",
                "use the model's own tokenizer, or name the token in --add-tokens.",
            )
