"""A cached trace is reused only for the run that it is a trace of."""

from dataclasses import replace

import torch

from loadmaster import Job
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from loadmaster.data.store import Examples
from loadmaster.planner.profile.batches import sample_of
from loadmaster.planner.profile.config import Lengths, TraceConfig
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.request import open_job
from loadmaster.tasks import prepare_data
from tests.support import media


def subject_of(folder):
    source, job = open_job(str(folder), Job(method="full"))
    settings = {"capability": None, "stock": False, "attention": None, "media": True, "text_is_given": True}
    return TraceConfig(source=source, job=job, precision="fp32", processed=True, **settings)


def test_images_and_text_have_their_own_structure(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trace_config = subject_of(media.save_model("llava", tmp_path / "model"))
    data, _ = media.write_data("llava", tmp_path / "data" / "d.jsonl", [1, 1])
    stored = prepare_data(
        str(data), trace_config.job, trace_config.source, read_tokenizer(trace_config.source), tmp_path, print
    )
    text = Lengths(200, 200, 10)
    image = text._replace(sample=sample_of(Examples(stored.train), 1))
    of_text, of_image = (Profiler(trace_config).structure([each]) for each in (text, image))
    assert of_image.is_block.sum() > of_text.is_block.sum()  # The tower's blocks run.


def test_what_chooses_kernels_is_in_the_key(model_folder, monkeypatch):
    trace_config = subject_of(model_folder("llama-tied"))
    on_gpu = replace(trace_config, capability=8.0)
    before = trace_config.fingerprint(), on_gpu.fingerprint()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    assert trace_config.fingerprint() != before[0] and on_gpu.fingerprint() == before[1]
    monkeypatch.setenv("USE_HUB_KERNELS", "other")
    assert on_gpu.fingerprint() != before[1]
