"""Train, evaluate and generate with every architecture that transformers can build small, split by `load`.

    python -m tests.split_sweep [MODEL_TYPE ...]

Each runs on 2 and on 4 virtual GPUs, the second time with recomputation and the chunked loss, and must give what
it gives on one device. The test suite runs a few. Run all after a transformers upgrade or a change to `placement/`.
"""

import contextlib
import inspect
import io
import tempfile
from dataclasses import dataclass

import torch
import transformers
from transformers.models.auto import modeling_auto

import loadmaster
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.planner.profile.batches import find_media
from tests import sweep
from tests.support import plain, tiny

SMALL = sweep.SMALL | {"image_size": 32, "patch_size": 8, "max_source_positions": 16, "num_mel_bins": 8}
SMALL |= dict.fromkeys(("out_hidden_size", "projection_dim", "text_hidden_size", "vision_hidden_size"), 64)
SMALL |= {"mm_tokens_per_image": 4, "video_token_id": 4, "video_token_index": 4}
SMALL |= {"linear_head_dim": 16, "linear_num_heads": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
# What no rule by name can shrink.
OVERRIDES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA | {"mamba_d_head": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},  # Its blocks share weights.
}


@dataclass
class Behaviour:
    losses: list  # In training, and in evaluation.
    gradients: dict
    generated: list | None  # None if the model cannot generate on one device either.


def build(model_type, folder):
    config = sweep.small_config(transformers.AutoConfig.for_model(model_type), SMALL, **OVERRIDES.get(model_type, {}))
    if (rope := getattr(config.get_text_config(), "rope_parameters", None)) and "image_token_id" in vars(config):
        halves = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [halves // 2, halves // 4, halves // 4]  # Of a head of 16, if positions are 3-D.
        with contextlib.suppress(Exception):
            config.get_text_config().ignore_keys_at_rope_validation = {"mrope_section"}
    auto_class = ModelSource(folder, config).auto_class(media=True)
    with torch.device("meta"):
        if auto_class.from_config(config).num_parameters() > sweep.MAX_PARAMETERS:
            raise ValueError("too large")
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    torch.manual_seed(0)  # For weights that the checkpoint lacks.
    return auto_class.from_pretrained(folder, dtype=torch.float32)


def batches(model):
    """The richest first: with an image or a clip, and padded."""
    random = torch.Generator().manual_seed(0)

    def text(before=0, token=0):
        ids = torch.randint(5, tiny.VOCABULARY, (2, before + 9), generator=random)
        ids[:, :before] = token
        mask = torch.ones_like(ids)
        mask[1, -3:] = 0
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill((mask == 0) | (ids == token), -100)}

    with contextlib.suppress(Exception):
        media = find_media(model, torch.float32)
        extra = {
            name: each.normal_(generator=random) if each.is_floating_point() else each
            for name, each in media.inputs(2).items()
        }
        if "input_features" in extra:
            yield "audio", extra | {"labels": text()["labels"]}
        elif extra:
            batch = text(media.tokens, media.token_id) | extra
            for marks in {"mm_token_type_ids", "token_type_ids"} & inspect.signature(model.forward).parameters.keys():
                batch[marks] = (batch["input_ids"] == media.token_id).long()
            yield "images", batch
    for shape in ((2, 4000), (2, 32, 80), (2, 32, 160), (2, 3, 32, 32)):
        if model.main_input_name != "input_ids":
            yield (
                model.main_input_name,
                {model.main_input_name: torch.randn(shape, generator=random), "labels": text()["labels"]},
            )
    yield "text", text()
    yield "text", text() | {"use_cache": False}  # A hybrid this short may have no attention for its cache.


def behaviour(model, batch, recompute=False, generates=True):
    batch = {name: each.to(model.device.type) if torch.is_tensor(each) else each for name, each in batch.items()}
    if recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.train().zero_grad()
    transformers.set_seed(0)  # Speech models draw their masks from NumPy.
    loss = model(**batch).loss
    loss.backward()
    gradients = {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}
    with torch.no_grad():
        torch.manual_seed(0)
        losses = [loss.item(), model.eval()(**batch).loss.item()]
    prompt = {name: each for name, each in batch.items() if name != "labels"}
    generated = model.generate(**prompt, max_new_tokens=3, num_beams=2, do_sample=False).tolist() if generates else None
    return Behaviour(losses, gradients, generated)


def references(model_type, folder):
    """A batch that stock code can train on, and what it does with it for each of the two runs."""
    failure = None
    for kind, batch in batches(build(model_type, folder)):
        for generates in (True, False):
            try:
                first = behaviour(build(model_type, folder), batch, False, generates)
                if not torch.tensor(first.losses).isfinite().all():
                    raise ValueError("its loss is not finite")
            except Exception as error:
                failure = error
                continue
            with contextlib.suppress(Exception):
                return (
                    kind,
                    batch,
                    [(False, first), (True, behaviour(build(model_type, folder), batch, True, generates))],
                )
            return kind, batch, [(False, first), (False, first)]
    raise failure


def verdict(model_type):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            kind, batch, expected = references(model_type, folder)
        except loadmaster.InputError as error:
            return "refused", error.problem.removeprefix(folder)[:100]
        except Exception as error:
            return "stock code cannot train it at this size", repr(error)[:100]
        job = loadmaster.Job(method="full", precision="fp32", max_length=320)
        for cards, (recompute, reference) in zip((2, 4), expected, strict=True):
            try:
                with loadmaster.virtual_gpus(f"{cards}xA6000"):
                    torch.manual_seed(0)
                    model = loadmaster.load(folder, job, micro_batch=1, recompute="none", chunked_loss=cards == 4)
                    used = {each.device.index for each in model.parameters()}
                    ours = behaviour(model, batch, recompute, reference.generated is not None)
            except loadmaster.LoadmasterError as error:
                return "refused", error.problem
            except Exception as error:
                return "FAILED", f"on {cards}: {error!r}"[:200]
            if len(used) < 2:
                return "not split", ""
            try:
                torch.testing.assert_close(ours.losses, reference.losses, rtol=1e-4, atol=0)
                assert plain.distance(ours.gradients, reference.gradients) < 1e-4, "gradients"
                assert ours.generated == reference.generated, "generation"
            except AssertionError as error:
                return "DIFFERENT", f"on {cards}: {error!r}"[:200]
    remarks = {
        "placed by weights": "by its weights alone" in said.getvalue(),
        "placed by text": "refused a made-up one" in said.getvalue(),
        "own loss": "needs its full logits" in said.getvalue(),
        "stock code cannot generate": reference.generated is None,
    }
    return f"equal: {kind}", ", ".join(name for name, holds in remarks.items() if holds)


if __name__ == "__main__":
    kinds = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")
    sweep.tabulate(
        verdict, {name for kind in kinds for name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")}
    )
