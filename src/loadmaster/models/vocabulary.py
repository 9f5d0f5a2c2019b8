"""The rows of the embedding and the head: growing them for added tokens, and finding those that were never trained."""

import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn

from loadmaster.config.errors import InputError, first_line
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import NoTokenizerError, add_tokens, read_stored_tokenizer
from loadmaster.models.adapters import adapter_shapes, trained_rows
from loadmaster.models.compat import resize_keeping_ties
from loadmaster.models.skeleton import build_on_meta, isolated

_CHUNK_ROWS = 4096
# A row counts as untrained if it lies this close to zero, the mean or another row, as a share of the rows' spread.
# In SmolLM2 and Flan-T5, unseen tokens lie within 0.04 of each other, and tuned chat markers at least 0.17 apart.
_UNTRAINED_DISTANCE = 0.08
_USE_KNOWN = "give --add-tokens tokens that the tokenizer has already, such as its reserved ones."
_MEDIA_TOKENS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


@dataclass(frozen=True)
class TokenRows:
    """What a job needs of the embedding and the head."""

    size: int  # Ids from this one up have no row. 0 if the config does not say.
    trained: tuple[int, ...] = ()  # The ids of --add-tokens.
    pieces: Mapping[int, Sequence[int]] = field(default_factory=dict)  # For each new one, the ids that spelt it.
    needed: int = 0  # The embedding and the head must each have this many rows.


def token_rows(source: ModelSource, job: Job, guess: bool = False) -> TokenRows:
    """Work out the job's rows. With `guess`, a model without a tokenizer is taken to need a new row for each token."""
    size = source.vocabulary or 0
    brought = rows_of_adapter(job.adapter, source) if job.adapter else 0
    size, needed = (brought, brought) if brought > size else (size, 0)
    if not job.add_tokens:
        return TokenRows(size, needed=needed)
    try:
        tokenizer = read_stored_tokenizer(source, job)
    except NoTokenizerError:
        if not guess:
            raise
        needed = size + len(job.add_tokens)
        return TokenRows(needed, tuple(range(size, needed)), needed=needed)
    pieces = add_tokens(tokenizer, job.add_tokens)
    trained = tuple(sorted(set(tokenizer.convert_tokens_to_ids(list(job.add_tokens)))))
    limit = getattr(source.config.get_text_config(decoder=True), "unpadded_vocab_size", None)
    if limit and trained[-1] >= limit:
        raise InputError(
            f"--add-tokens needs id {trained[-1]:,}, but {source.name} drops the logits from {limit:,} up.", _USE_KNOWN
        )
    # peft grows a model to its tokenizer's length, so that is the size at which the result will open.
    needed = max(needed, trained[-1] + 1, len(tokenizer) if trained[-1] >= size else 0)
    return TokenRows(max(size, needed), trained, pieces, needed)


def rows_of_adapter(adapter: str, model: Any) -> int:
    """Count the rows that an adapter needs of `model`, which may be a ModelSource. 0 if it touches none."""
    shapes = adapter_shapes(adapter)
    whole = {name: shapes[name] for name in shapes if ".lora_" not in name and ".trainable_tokens_" not in name}
    sizes = [max(trained_rows(adapter), default=-1) + 1]
    if whole:
        model = build_on_meta(model, torch.float32, media=True) if isinstance(model, ModelSource) else model
        leaves = {name.rpartition(".")[2] for name in find_ends(model)}
        sizes += [shape[0] for name, shape in whole.items() if shape and leaves & set(name.split("."))]
    return max(sizes)


def find_ends(model: Any) -> dict[str, Any]:
    """Find the token embeddings and the head, by name. An encoder-decoder has several embeddings."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

    def is_end(name: str, module: nn.Module) -> bool:
        if not isinstance(getattr(module, "weight", None), Tensor):
            return False
        alike = isinstance(module, nn.Embedding) and module.weight.shape == embedding.weight.shape
        return module in (embedding, head) or (alike and model.config.is_encoder_decoder and "position" not in name)

    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_end(name, module)}


def are_plain(ends: Mapping[str, Any]) -> bool:
    """Say whether each is a plain lookup, perhaps scaled, or a plain product. peft's rows would skip anything more."""
    plain = (nn.Embedding.forward, nn.Linear.forward)
    return all(type(end).forward in plain or hasattr(end, "embed_scale") for end in ends.values())


def grow(model: Any, size: int) -> int:
    """Give the model `size` rows, and return the bytes of the largest matrix that had to be copied for it.

    Each new row is the mean of the old ones, as when stock code opens an adapter.
    """
    lengths = sorted({len(end.weight) for end in find_ends(model).values()}) if size else []
    if not lengths or size <= lengths[0]:
        return 0
    refusal = f"{model.name_or_path} has rows for {lengths[0]:,} tokens and cannot grow to {size:,}"
    if len(lengths) > 1:
        raise InputError(f"{refusal}: its embedding and head differ in length, so peft could not open it.", _USE_KNOWN)
    before = {name: len(weight) for name, weight in model.named_parameters() if weight.ndim}
    try:
        with isolated():
            resize_keeping_ties(model, size)
            with torch.device("meta"):  # As the result will be built when it is opened.
                rebuilt = type(model)(type(model.config).from_dict(model.config.to_dict()))
    except (TypeError, AttributeError, NotImplementedError, ValueError, StrictDataclassError) as error:
        raise InputError(f"{refusal}: {first_line(error)}", _USE_KNOWN) from None
    if {len(end.weight) for each in (model, rebuilt) for end in find_ends(each).values()} != {size}:
        raise InputError(f"{refusal}: transformers resizes only part of it or of its config.", _USE_KNOWN)
    grown = {name: each.data for name, each in model.named_parameters() if name in before and len(each) > before[name]}
    for name, weight in grown.items():
        weight[before[name] :] = _mean(weight[: before[name]])
    return max((weight.nbytes for weight in grown.values()), default=0)


def start_rows(model: Any, rows: TokenRows) -> None:
    """Start each new token at the mean of the pieces that spelt it, and a named one that is all zeros at the mean.

    A norm after a row of zeros has a gradient hundreds of times the usual.
    """
    if not rows.trained:
        return
    for weight in {id(end.weight): end.weight.data for end in find_ends(model).values()}.values():
        mean = _mean(weight).to(weight.dtype)
        for token in rows.trained:
            if token not in rows.pieces:
                weight[token] = torch.where(weight[token].abs().max() > 1e-8, weight[token], mean)
            else:
                weight[token] = _mean(weight[list(rows.pieces[token])]) if rows.pieces[token] else mean


def _mean(weight: Tensor) -> Tensor:
    return torch.stack([chunk.float().sum(0) for chunk in weight.split(_CHUNK_ROWS)]).sum(0) / len(weight)


def untrained_tokens(
    source: ModelSource, tokenizer: Any, weights: Sequence[Path], read: Collection[int], written: Collection[int]
) -> tuple[str, ...]:
    """Find the added tokens whose rows were never trained, among those that the data has in its inputs or targets.

    Resizing leaves a row at the mean. Pretraining without a token decays its row to zero, or moves it exactly as it
    moves every other unseen token's. An adapter on the blocks cannot tell such tokens apart.
    """
    added = {number: token for token, number in tokenizer.get_added_vocab().items()}
    placeholders = {getattr(source.config, name, None) for name in _MEDIA_TOKENS}  # Their rows are never read.
    padding = getattr(source.config, "pad_token_id", None)  # Its row is meant to be zero.
    used = (added.keys() & {*read, *written}) - placeholders - {padding}
    if not (used and weights and source.takes_text_alone):
        return ()
    ends = find_ends(build_on_meta(source, torch.float32))
    if not are_plain(ends):
        return ()
    found: set[int] = set()
    for name, matrix in _stored_matrices(weights, {tuple(end.weight.shape) for end in ends.values()}):
        owners = [end for path, end in ends.items() if path.rpartition(".")[2] == name.split(".")[-2]]
        if owners:
            asked = used if isinstance(owners[0], nn.Embedding) else used & set(written)
            found |= _untrained(matrix, asked, [*added, *range(len(tokenizer), len(matrix))])
    return tuple(added[number] for number in sorted(found))


def _stored_matrices(weights: Sequence[Path], shapes: Collection[tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the checkpoint's weights of the given shapes, memory-mapped."""
    for path in weights:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                names = [name for name in file.keys() if tuple(file.get_slice(name).get_shape()) in shapes]  # noqa: SIM118
                found = {name: file.get_tensor(name) for name in names}
        else:
            found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        for name, tensor in found.items():
            if name.endswith(".weight") and tuple(tensor.shape) in shapes and tensor.itemsize > 1:
                yield name, tensor


def _untrained(matrix: Tensor, asked: Collection[int], unseen: Sequence[int]) -> set[int]:
    """Find the untrained among `asked`. `unseen` are the rows that pretraining may not have met: added and spare."""
    ids = torch.tensor([each for each in asked if each < len(matrix)], dtype=torch.long)
    others = torch.tensor([each for each in unseen if each < len(matrix)], dtype=torch.long)
    mean = _mean(matrix)
    spread = (matrix[:: -(-len(matrix) // _CHUNK_ROWS)].float() - mean).norm(dim=1).median()
    marks = torch.cat([matrix[others].float() - mean, torch.stack([-mean, torch.zeros_like(mean)])])
    found = set()
    for chunk in ids.split(256):
        distances = torch.cdist(matrix[chunk].float() - mean, marks)
        distances[:, : len(others)].masked_fill_(chunk[:, None] == others, torch.inf)
        found |= set(chunk[distances.amin(dim=1) < _UNTRAINED_DISTANCE * spread].tolist())
    return found
