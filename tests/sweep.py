"""Plan, and compare the tuned path with the plain loop, on every architecture that transformers can build small.

    python -m tests.sweep [MODEL_TYPE ...]

It takes too long for the test suite. Run it after a transformers upgrade or a change to `step/`.
"""

import collections
import contextlib
import dataclasses
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import loadmaster
from loadmaster import InputError
from tests.support import plain, tiny
from tests.support.tuned import Case, Rank

MAX_PARAMETERS = 30_000_000
SIZES = {
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width mamba_d_ssm "
    "intermediate_size ffn_dim d_ff dff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size attention_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size input_embedding_size output_embedding_size",
    16: "head_dim d_kv kv_channels kv_lora_rank q_lora_rank v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "linear_key_head_dim linear_value_head_dim state_size mamba_d_state ssm_state_size hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size global_head_dim",
    8: "rotary_dim",
    5: "sliding_window attention_chunk_size",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers num_encoder_layers",
    3: "image_token_id image_token_index",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id num_kv_shared_layers",
    tiny.VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def small_config(default, small=SMALL, **overrides):
    settings = {"decoder_start_token_id": 1} if default.is_encoder_decoder else {}
    for field in dataclasses.fields(default):
        value = vars(default).get(field.name)
        if field.name in {"head_dim", "num_key_value_heads"} and value is None:
            value = 0
        if isinstance(value, transformers.PreTrainedConfig):
            settings[field.name] = small_config(value, small).to_dict()
        elif field.name in small and (isinstance(value, int) or "expert" in field.name or field.name == "pad_token_id"):
            settings[field.name] = small[field.name]
        elif field.name in {"bos_token_id", "eos_token_id", "decoder_start_token_id"}:
            settings[field.name] = 1
        elif field.name == "is_decoder" and not default.is_encoder_decoder:
            settings[field.name] = True
    return tiny.without_dropout(type(default)(**settings | overrides))


def build(model_type, folder):
    config = small_config(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        if tiny.auto_class(config).from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("too large")
    torch.manual_seed(0)
    tiny.auto_class(config).from_config(config).save_pretrained(folder)
    return Case(Path(folder))


def verdict(model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            case = build(model_type, folder)
            reference = case.plain()
        except Exception as error:
            return "stock code cannot train it at this size", repr(error)[:100]
        try:
            rank = Rank(case)
            ours = rank.train()
            loadmaster.plan(folder, loadmaster.Job(method="full", max_length=320), devices="T4", micro_batch=2)
        except InputError as error:
            return "refused", error.problem
        except Exception as error:
            return "FAILED", repr(error)[:200]
    route = f"{'packed' if rank.packed else 'padded'}, "
    route += "chunked" if rank.chunked else "own loss"
    with contextlib.suppress(AssertionError):
        plain.assert_equal(ours, reference)
        return f"equal: {route}", ""
    return "DIFFERENT", f"{route}: losses {ours.losses} against {reference.losses}"


def tabulate(verdict, model_types):
    """Print each verdict, and how many there are of each. Types on the command line take their place."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = collections.Counter()
    for model_type in sys.argv[1:] or sorted(model_types):
        outcome, detail = verdict(model_type)
        counts[outcome] += 1
        print(f"{model_type:28} {outcome} {detail}", flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")


def main():
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    skipped = ("audio", "speech", "asr", "music", "voxtral", "whisper")  # Not text models.
    tabulate(verdict, (name for name in known if not any(word in name for word in skipped)))


if __name__ == "__main__":
    main()
