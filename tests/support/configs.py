"""Configs of full-size models, for planning without weights."""

import transformers

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
_SMALL_TEXT = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 6}
CONFIGS = {
    "8b": lambda: transformers.LlamaConfig(**_LLAMA, max_position_embeddings=8192),
    "1b-tied": lambda: transformers.LlamaConfig(
        **_LLAMA | {"hidden_size": 2048, "intermediate_size": 8192}, num_hidden_layers=16, tie_word_embeddings=True
    ),
    "7b": transformers.MistralConfig,
    "marian": transformers.MarianConfig,
    "fuyu": transformers.FuyuConfig,
    "mixtral": transformers.MixtralConfig,
    "llava": lambda: transformers.LlavaConfig(text_config={"model_type": "llama", "vocab_size": 32064} | _SMALL_TEXT),
    "whisper": transformers.WhisperConfig,
    "nllb": lambda: transformers.M2M100Config(vocab_size=256206, encoder_layers=24, decoder_layers=24),
    "flan-t5": lambda: transformers.T5Config(tie_word_embeddings=False, decoder_start_token_id=0),
    "t5": lambda: transformers.T5Config(decoder_start_token_id=0),
}
