"""Images and clips in the shapes that people have them."""

import base64
import csv
import io
import sys

import datasets
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import loadmaster
from loadmaster import Job
from loadmaster.config.errors import InputError, RunError
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from loadmaster.data.batching.division import Batching
from loadmaster.data.batching.feed import Feed
from loadmaster.data.media.attachments import Attachment, decode
from loadmaster.data.store import Examples
from loadmaster.planner.request import open_job
from loadmaster.tasks import prepare_data
from tests.data.helpers import Prepared
from tests.support import media
from tests.support.tiny import write_jsonl

IMAGE = "<image>" * 16 + "\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: media.save_model(name, tmp_path_factory.mktemp(name)) for name in ("llava", "smolvlm", "whisper")}


@pytest.fixture
def prepare(models, tmp_path):
    """Of records, or of a path. The files cat.png, dog.png and a.wav lie in `data`."""
    media.write_image(tmp_path / "data" / "cat.png", 0)
    media.write_image(tmp_path / "data" / "dog.png", 1)
    media.write_clip(tmp_path / "data" / "a.wav")

    def prepare(data, model="llava", **options):
        path = write_jsonl(tmp_path / "data" / "d.jsonl", data) if isinstance(data, list) else data
        source, job = open_job(str(models[model]), Job(method="full", **options))
        prepare.notices, scratch = [], tmp_path / f"scratch{len(list(tmp_path.iterdir()))}"
        scratch.mkdir()
        prepare.data = prepare_data(str(path), job, source, read_tokenizer(source), scratch, prepare.notices.append)
        return Examples(prepare.data.train)

    prepare.texts = lambda examples, index=0: [examples.processor.decode(ids[ids >= 0]) for ids in examples[index]]
    return prepare


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": role, "content": each} for role, each in zip(roles, contents, strict=False)]}


def test_every_way_to_give_an_image_makes_the_same_example(prepare, tmp_path):
    cat = tmp_path / "data" / "cat.png"
    pair, asked = {"question": "what?", "answer": "a cat"}, {"type": "text", "text": "what?"}
    address = "data:image/png;base64," + base64.b64encode(cat.read_bytes()).decode()
    clean = prepare([pair | {"image": "cat.png"}])
    request = f"<|start|>user\n{IMAGE}what?<|end|>\n<|start|>assistant\n"
    assert prepare.texts(clean) == [request + "a cat<|end|>", "a cat<|end|>"]
    sharegpt = [{"from": "human", "value": "<image>\nwhat?"}, {"from": "gpt", "value": "a cat"}]
    records = [
        pair | {"Images": [str(cat)]},
        pair | {"file_name": ".\\cat.png"},
        pair | {"scan": "cat.png"},
        pair | {"image_path": cat.as_uri()},
        {"id": 1, "image": "cat.png", "conversations": sharegpt},
        chat("what?", "a cat") | {"image": "cat.png"},
        chat([{"type": "image", "text": None}, asked], [{"type": "text", "text": "a cat"}]) | {"images": ["cat.png"]},
        chat([{"type": "image", "image": "cat.png"}, asked], "a cat"),
        chat([{"image": "cat.png"}, {"text": "what?"}], "a cat"),
        chat([{"type": "image_url", "image_url": {"url": address}}, asked], "a cat"),
    ]
    for record in records:
        assert prepare([record]).digest == clean.digest, record

    with (tmp_path / "t.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([["Question", "Answer", "Images"], ["what?", "a cat", ["cat.png"]]])
    assert prepare(tmp_path / "t.csv", media_folder=cat.parent).digest == clean.digest
    embedded = datasets.Dataset.from_list([pair | {"image": {"bytes": cat.read_bytes(), "path": "gone.png"}}])
    embedded = embedded.cast_column("image", datasets.Image())
    embedded.save_to_disk(tmp_path / "saved")
    embedded.to_parquet(tmp_path / "d.parquet")
    for path in (tmp_path / "saved", tmp_path / "d.parquet"):
        examples = prepare(path)
        assert examples.digest == clean.digest
        assert examples.media([0])[0]["pixel_values"].equal(clean.media([0])[0]["pixel_values"])
    assert prepare([pair | {"image": "dog.png"}]).digest != clean.digest


def test_captions_in_a_folder_with_metadata(prepare, tmp_path):
    for split in ("train", "validation"):
        media.write_image(tmp_path / "set" / split / "0.png")
        (tmp_path / "set" / split / "metadata.csv").write_text("file_name,caption\n,no file\n0.png,a cat\n")
    examples = prepare(tmp_path / "set", source_prefix="Describe.")
    assert prepare.texts(examples)[0] == f"<|start|>user\n{IMAGE}Describe.<|end|>\n<|start|>assistant\na cat<|end|>"
    assert [(each.formats, each.with_media, each.empty) for each in prepare.data.summaries] == [
        (["file_name -> caption"], 1, 1)
    ] * 2


def test_a_cut_never_falls_inside_an_image(prepare, tmp_path):
    record = chat("<image>one", "first", "and<image>two", "second") | {"images": ["cat.png", "dog.png"]}
    whole = prepare([record])
    assert prepare.texts(whole)[1] == "first<|end|>second<|end|>"
    token = Examples(prepare.data.train).processor.image_token_id
    counts = set()
    for limit in range(41, len(whole[0][0]), 5):
        examples = prepare([record], max_length=limit)
        (inputs, _), (tensors,) = examples[0], examples.media([0])
        assert len(inputs) <= limit and prepare.data.summaries[0].cut == 1
        assert (inputs == token).sum() == 16 * len(tensors["pixel_values"])
        counts.add(len(tensors["pixel_values"]))
    assert counts == {1, 2}
    with pytest.raises(InputError, match="none of the 1 examples has a labelled token within --max-length 12"):
        prepare([record], max_length=12)
    assert "take up to 39 tokens" in prepare.notices[0]


def test_an_empty_question_is_counted_beside_an_image_too(prepare):
    assert len(prepare([{"image": "cat.png", "question": each, "answer": "a"} for each in ("what?", None)])) == 1
    assert prepare.data.summaries[0].empty == 1


def test_numbered_columns_hold_several_images(prepare):
    listed = prepare([{"images": ["cat.png", "dog.png"], "text": "a"}])
    assert prepare([{"image": "cat.png", "image_2": "dog.png", "image_3": None, "text": "a"}]).digest == listed.digest


def test_text_alone_goes_through_the_processors_template(prepare):
    assert prepare.texts(prepare([chat("hi", "hello")]))[0].startswith("<|start|>user\nhi<|end|>")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": "cta.png", "text": "a"}, r"line 2: the image 'cta.png' does not exist.*\n.*--media-folder"),
        ({"image": "short.png", "text": "a"}, "line 2: the image .*short.png cannot be read: .*truncated"),
        ({"image": "d.jsonl", "text": "a"}, "cannot be read: its format is not known"),
        ({"image": "https://example.invalid/a.png", "text": "a"}, "training fetches nothing"),
        ({"image": 7, "text": "a"}, "should be a path; found 7"),
        ({"image": ["cat.png"] * 257, "text": "a"}, "257 images or clips; the limit is 256"),
    ],
)
def test_bad_files_are_refused_with_their_line(record, message, prepare, tmp_path):
    (tmp_path / "data" / "short.png").write_bytes((tmp_path / "data" / "cat.png").read_bytes()[:900])
    with pytest.raises(InputError, match=message):
        prepare([{"image": "cat.png", "text": "a"}, record])


def test_places_and_models_must_match_the_attachments(prepare, tmp_path):
    with pytest.raises(InputError, match="has 2 places for an image, but the record gives 1"):
        prepare([chat("<image><image>", "a") | {"image": "cat.png"}])
    with pytest.raises(InputError, match="has 1 places for an image, but the record gives 0"):
        prepare([chat([{"type": "image"}], "a")])
    with pytest.raises(InputError, match="the model writes only text"):
        prepare([chat("draw", [{"type": "image", "path": "cat.png"}])])
    with pytest.raises(InputError, match="this model takes no image"):
        Prepared(tmp_path / "data" / "d.jsonl", tmp_path)
    with pytest.raises(InputError, match="this model takes no image"):
        Prepared(write_jsonl(tmp_path / "d.jsonl", [{"image": "cat.png", "caption": "a"}]), tmp_path)
    with pytest.raises(InputError, match=r"the image 'gone\.png' does not exist"):
        prepare([{"scan": "gone.png", "question": "a", "answer": "b"}])
    with pytest.raises(InputError, match="this model needs audio in each example"):
        prepare([{"question": "a", "answer": "b"}], "whisper")


def test_a_missing_extra_is_named(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(InputError, match=r'needs soxr.*\nfix: pip install "loadmaster\[speech\]"'):
        prepare([{"audio": "a.wav", "text": "a"}], "whisper")


def test_a_file_that_changes_during_the_run_stops_it(prepare, tmp_path):
    examples = prepare([{"image": "cat.png", "text": "a"}], "smolvlm")
    media.write_image(tmp_path / "data" / "cat.png", size=(32, 8))
    with pytest.raises(RunError, match="changed during the run"):
        examples.media([0])


def test_a_step_holds_the_images_of_two_passes_at_most(prepare, monkeypatch):
    examples, processed = prepare([{"image": "cat.png", "text": "a"}] * 5), []
    monkeypatch.setattr(examples, "media", lambda group, real=examples.media: processed.append(1) or real(group))
    costs = {"pass_tokens": 1, "label_cost": 0, "attention_span": 1}
    batching = Batching(packed=False, encoder_decoder=False, pad_id=0, max_tokens=1, **costs)
    batches = Feed(examples, batching, 0, [1]).share(np.arange(5)).micro_batches
    for number, batch in enumerate(batches * 2, 1):  # An overflow in fp16 runs a step again.
        assert batch.cast(torch.bfloat16).inputs["pixel_values"].dtype == torch.bfloat16
        assert number <= len(processed) <= number + 1


def test_images_are_upright_and_opaque():
    def decoded(image, **options):
        image.save(file := io.BytesIO(), "PNG", **options)
        return decode(Attachment("image", content=file.getvalue()), 0)

    turned = Image.Exif()
    turned[0x0112] = 6
    assert decoded(Image.new("L", (4, 2)), exif=turned).size == (2, 4)
    assert decoded(Image.new("RGBA", (1, 1))).getpixel((0, 0)) == (255, 255, 255)
    assert decoded(Image.new("I;16", (1, 1), 0x4000)).getpixel((0, 0)) == (64, 64, 64)


def test_clips_of_any_rate_and_channels_sound_alike(prepare, tmp_path):
    def features(record):
        examples = prepare([record], "whisper", target_lang="en")
        assert prepare.texts(examples)[1] == "<|en|><|transcribe|><|notimestamps|>hi<|endoftext|>"
        return examples.media([0])[0]["input_features"][..., 2:48]

    clean, folder = features({"audio": "a.wav", "text": "hi"}), tmp_path / "data"
    stereo = media.write_clip(folder / "b.flac", rate=44100, channels=2)
    samples = soundfile.read(media.write_clip(folder / "c.wav", rate=8000))[0]
    records = [
        {"client_id": "x", "path": "b.flac", "sentence": "hi", "locale": "en"},
        {"audio_filepath": "c.wav", "duration": 0.5, "transcription": "hi"},
        {"file": "/gone.wav", "audio": {"array": samples.tolist(), "sampling_rate": 8000}, "text": "hi"},
    ]
    for record in records:
        np.testing.assert_allclose(features(record), clean, atol=0.02)
    datasets.Dataset.from_list([{"audio": {"bytes": stereo.read_bytes()}, "text": "hi"}]).save_to_disk(folder / "set")
    assert len(prepare(folder / "set", "whisper")) == 1
    assert "no language is given" in prepare.notices[0]


def test_a_clip_longer_than_the_model_hears_is_left_out(prepare, tmp_path):
    media.write_clip(tmp_path / "data" / "long.wav", seconds=1.5)
    assert len(prepare([{"audio": name, "text": "hi"} for name in ("long.wav", "a.wav")], "whisper")) == 1
    assert "hears only the first 1 s" in prepare.notices[-1]


def test_a_plan_needs_no_processor(config_folder, tmp_path):
    data, _ = media.write_data("whisper", tmp_path / "d.jsonl", [1])
    assert "a clip of full length" in loadmaster.plan(config_folder("whisper"), data=data, devices="A6000").notes[-1]


def test_a_processors_template_may_rewrite_history(prepare, tmp_path):
    template = media.template("<image>\n").replace("{{ part.text }}", "{{ part.text.split('</think>')[-1] }}")
    (path := tmp_path / "t.jinja").write_text("{{ raise_exception('no') if messages[0].role == 'system' }}" + template)
    record = chat("<image>one", "<think>R</think>first", "<image>two", "second")
    examples = prepare([record | {"images": ["cat.png", "dog.png"], "system": "S"}], chat_template=str(path))
    request = f"<|start|>user\nS\n\n{IMAGE}one<|end|>\n<|start|>assistant\n"
    assert prepare.texts(examples) == [request + "<think>R</think>first<|end|>", "<think>R</think>first<|end|>"]
    later = f"first<|end|>\n<|start|>user\n{IMAGE}two<|end|>\n<|start|>assistant\nsecond<|end|>"
    assert prepare.texts(examples, 1) == [request + later, "second<|end|>"]
    assert [len(each["pixel_values"]) for each in examples.media([0, 1])] == [1, 2]
    summary, processor = prepare.data.summaries[0], Examples(prepare.data.train).processor
    assert (summary.examples, summary.with_media) == (1, 1)
    assert (processor.chat_template, processor.tokenizer.eos_token) == (path.read_text(), "<|end|>")
