"""Small real models with random weights, and a tokenizer that needs no download."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIALS = ["<pad>", "</s>", "<s>", "<|start|>", "<|end|>"]
VOCABULARY = 256 + len(SPECIALS)
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# As Qwen3's, it keeps the reasoning of the last turn alone.
FORGETFUL_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)

_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # Large enough that attention and soft caps matter.
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "decoder_start_token_id": 2,
    "init_std": 0.2,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}

# name: (model type, settings)
ARCHITECTURES = {
    "llama-untied": ("llama", _DECODER | {"tie_word_embeddings": False}),
    "llama-tied": ("llama", _DECODER | {"tie_word_embeddings": True}),
    "mistral-sliding": ("mistral", _DECODER | {"sliding_window": 5}),
    "gemma2-capped": (
        "gemma2",
        _DECODER | {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    ),
    "cohere-scaled": ("cohere", _DECODER | {"logit_scale": 0.3}),
    "granite-scaled": ("granite", _DECODER | {"logits_scaling": 4.0}),
    "qwen2": ("qwen2", _DECODER),
    "phi-biased-head": ("phi", _DECODER),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2}),
    "bloom-alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", _DECODER | _EXPERTS | {"num_experts": 4, "head_dim": 8}),
    "gpt-oss-sinks": (
        "gpt_oss",
        _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 5},
    ),
    "lfm2-convolution": ("lfm2", _DECODER | {"layer_types": ["conv", "full_attention"]}),
    "mamba-recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "t5": ("t5", _T5),
    "bart": ("bart", _BART),
    "m2m100": ("m2m_100", _BART),
    # Experts are modules of their own here, so a step can leave some without a gradient.
    "switch-sparse": (
        "switch_transformers",
        _T5
        | {"num_decoder_layers": 2, "num_experts": 24, "expert_capacity": 512, "router_jitter_noise": 0.0}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
}
NOT_PACKED = {"bloom-alibi", "lfm2-convolution", "mamba-recurrent", "t5", "bart", "m2m100", "switch-sparse"}


def tokenizer(chat_template=CHAT_TEMPLATE, wrap=None):
    """A token for each byte. `wrap` adds special tokens, as in "<s> $A" or "$A </s>"."""
    alphabet = SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    if wrap:
        backend.post_processor = processors.TemplateProcessing(wrap, special_tokens=[("</s>", 1), ("<s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", bos_token="<s>", chat_template=chat_template
    )


def without_dropout(config):
    for name, value in config.to_dict().items():
        if isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "layerdrop", "jitter")):
            setattr(config, name, 0.0)
    return config


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def save_model(name, folder, model_type=None, **changes):
    usual_type, settings = ARCHITECTURES[name]
    model_type = model_type or usual_type
    config = without_dropout(transformers.AutoConfig.for_model(model_type, **_IDS | settings))
    config.update(changes)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):  # They start at zero, which would hide one that is left out.
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    (tokenizer(None, "$A </s>") if config.is_encoder_decoder else tokenizer()).save_pretrained(folder)
    return folder


def sums(count, start=0):
    """Rows of unlike length with something to learn."""
    return [
        {"question": f"add {n} and {n % 7}" + " please" * (n % 4), "answer": f"it is {n + n % 7}" + "!" * (n % 5)}
        for n in range(start, start + count)
    ]


def reasoned_chat(number, exchanges):
    turns = []
    for place in range(exchanges):
        turns.append({"role": "user", "content": f"#{number}# add {place}"})
        turns.append({"role": "assistant", "content": str(number + place), "reasoning_content": "hm" * (1 + place)})
    return {"messages": turns}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def nllb_tokenizer():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz0123456789!"]
    codes = ["eng_Latn", "fra_Latn", "rus_Cyrl"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=codes)
