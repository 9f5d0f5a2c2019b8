"""Tiny models that take images or audio, with processors that need no download, and a stock loop over them."""

import string

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loadmaster.data.compat import mend
from tests.support import tiny

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "vocab_size": 330,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}


def template(image):
    """As real ones do, it sees nothing in content that is not a list of typed parts."""
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def _tokenizer(*tokens, **named):
    tokenizer = tiny.tokenizer(None)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map | named,
        extra_special_tokens=list(tokens),
    )


def _fuyu():
    """As in the real one, an image's places are ordinary pieces, and a text opens with a space."""
    pieces = [*tiny.SPECIALS, "<0x04>", "|SPEAKER|", "|NEWLINE|", "▁", *string.printable]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(pieces[:6])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    sizes = {"size": {"height": 32, "width": 32}, "patch_size": {"height": 8, "width": 8}}
    processor = transformers.FuyuProcessor(transformers.FuyuImageProcessorPil(**sizes), tokenizer)
    text = {key: value for key, value in _TEXT.items() if key != "num_key_value_heads"}
    config = transformers.FuyuConfig(
        **text, text_config=text | {"model_type": "persimmon"}, patch_size=8, image_token_id=processor.image_token_id
    )
    return config, processor


def _smolvlm():
    """SmolVLM's first release, whose images are cut into a number of tiles that depends on their shape."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template("<image>"))
    config = transformers.Idefics3Config(
        vision_config=_VISION,
        text_config=_TEXT | {"model_type": "llama"},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _llava():
    tokenizer = _tokenizer("<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", template("<image>\n"), "<image>", 1)
    config = transformers.LlavaConfig(
        vision_config=_VISION | {"model_type": "clip_vision_model"},
        text_config=_TEXT | {"model_type": "llama"},
        image_token_index=processor.image_token_id,
    )
    return config, processor


def _gemma3():
    """An image's tokens see each other both ways, by their `token_type_ids`."""
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    either = template("<boi>").replace("{% for part", "{{ m.content if m.content is string }}{% for part")
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=either, image_seq_length=4)
    config = transformers.Gemma3Config(
        text_config=_TEXT
        | {"head_dim": 8, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=_VISION,
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def _whisper():
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    names = ("startoftranscript", "en", "zh", "de", "translate", "transcribe", "notimestamps")
    tokens = [f"<|{name}|>" for name in names]
    vocabulary = {token: index for index, token in enumerate(alphabet + tokens)}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], pad_token="<|endoftext|>", extra_special_tokens=tokens)
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(8, chunk_length=1), tokenizer)
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        num_mel_bins=8,
        d_model=32,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _WHISPER_SIDE.items()},
        max_source_positions=50,
        max_target_positions=32,
        init_std=0.2,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256),
        decoder_start_token_id=257,
        begin_suppress_tokens=None,
    )
    return config, processor


_WHISPER_SIDE = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
MODELS = {"fuyu": _fuyu, "smolvlm": _smolvlm, "llava": _llava, "gemma3": _gemma3, "whisper": _whisper}


def auto_class(config):
    speech = config.model_type == "whisper"
    return transformers.AutoModelForSpeechSeq2Seq if speech else transformers.AutoModelForImageTextToText


def save_model(name, folder):
    config, processor = MODELS[name]()
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for weight in model.parameters():
        if not weight.any():  # Gemma's projector starts at zero, which would hide the image.
            weight.data.normal_(std=0.1)
    if name == "whisper":
        model.generation_config = transformers.GenerationConfig(
            **{key: getattr(config, key) for key in ("pad_token_id", "eos_token_id", "decoder_start_token_id")},
            lang_to_id={"<|en|>": 258, "<|zh|>": 259, "<|de|>": 260},
            task_to_id={"translate": 261, "transcribe": 262},
            no_timestamps_token_id=263,
            is_multilingual=True,
        )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, dtype=torch.float32)


def write_image(path, seed=0, size=None):
    random = np.random.default_rng(seed)
    width, height = size or [(32, 32), (32, 12), (10, 30), (24, 20)][seed % 4]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path


def write_clip(path, seed=0, seconds=0.5, rate=16000, channels=1):
    tone = 0.3 * np.sin(2 * np.pi * (200 + 150 * seed) * np.arange(int(seconds * rate)) / rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(tone[:, None], channels), rate)
    return path


def write_data(name, path, attached):
    """A row for each of `attached`, which says whether it has an image. Speech always has a clip."""
    rows = tiny.sums(len(attached))
    for number, row in enumerate(rows):
        if name == "whisper":
            write_clip(path.parent / "clips" / f"{number}.wav", number, 0.3 + number / 30)
            rows[number] = {"audio": f"clips/{number}.wav", "sentence": row["answer"]}
        elif attached[number]:
            write_image(path.parent / "images" / f"{number}.png", number)
            row["image"] = f"images/{number}.png"
    return tiny.write_jsonl(path, rows), rows


def stock_inputs(processor, row, folder):
    """One example as the model's documentation prepares it."""
    if "audio" in row:
        inputs = processor(audio=soundfile.read(folder / row["audio"])[0], sampling_rate=16000, return_tensors="pt")
        return dict(inputs) | {"labels": torch.tensor([processor.tokenizer(row["sentence"])["input_ids"][1:]])}
    images = [Image.open(folder / row["image"])] if "image" in row else []
    if processor.chat_template:
        request = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": row["question"]}]
        turns = [
            {"role": "user", "content": request},
            {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
        ]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        prompt = processor.apply_chat_template(turns[:1], add_generation_prompt=True, **options)["input_ids"]
        inputs = dict(processor.apply_chat_template(turns, **options))
        width = inputs["input_ids"].shape  # The line break after the stop token is never generated.
        inputs = {name: each[:, :-1] if each.shape == width else each for name, each in inputs.items()}
    elif images:
        mend(processor)
        inputs = dict(processor(text=row["question"], images=images, return_tensors="pt"))
        prompt, answer = inputs["input_ids"], processor.tokenizer(row["answer"] + "</s>", return_tensors="pt")
        inputs["input_ids"] = torch.cat([prompt, answer["input_ids"]], dim=1)
        inputs.pop("attention_mask"), inputs.pop("mm_token_type_ids", None)
    else:
        prompt = processor.tokenizer(row["question"] + "\n", return_tensors="pt")["input_ids"]
        inputs = dict(processor.tokenizer(f"{row['question']}\n{row['answer']}</s>", return_tensors="pt"))
    labels = inputs["input_ids"].clone()
    labels[:, : prompt.shape[1]] = -100
    return inputs | {"labels": labels}


def stock_loss(model, examples):
    """The mean over all labels, of examples that each run alone and so need no padding."""
    counts = [(each["labels"] != -100).sum() for each in examples]
    losses = [model(**each, use_cache=False).loss * count for each, count in zip(examples, counts, strict=True)]
    return sum(losses) / sum(counts)
