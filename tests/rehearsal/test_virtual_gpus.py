"""The pytest fixture, and through it how virtual GPUs behave."""

import collections
import threading

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F

import loadmaster
from tests.support import plain

GIB = 2**30


def test_tensors_know_their_device_and_gradients_travel_back(virtual_gpus):
    virtual_gpus("2xA6000")
    weight = torch.ones(3, device="cuda:0", requires_grad=True)
    there = weight.to(1) * torch.tensor([1.0, 2.0, 3.0], device=1)
    there.sum().backward()
    assert (there.device, weight.grad.device) == (torch.device("cuda:1"), torch.device("cuda:0"))
    assert weight.grad.tolist() == [1, 2, 3] and repr(weight.grad).endswith("device='cuda:0')")
    with torch.cuda.device(1):
        assert torch.zeros(1).cuda().get_device() == torch.nn.Linear(2, 2, device="cuda").weight.get_device() == 1


def test_mixing_devices_raises_as_on_cuda(virtual_gpus):
    virtual_gpus("2xA6000")
    first, second, host = torch.ones(2, device=0), torch.ones(2, device=1), torch.ones(2)
    for other in (second, host, second.sum()):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            first + other
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        first[second.long()]
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        first.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        first.to("cuda:2")
    assert (first + host.sum())[host.long()].is_cuda and first.copy_(second).get_device() == 0


def test_a_full_gpu_raises_and_recovers(virtual_gpus):
    virtual_gpus("2xT4", compute=False)
    held = torch.empty(10 * GIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 10\.0 GiB\. GPU 0 has a total capacity of 15"):
        held.clone()
    assert (torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)) == (10 * GIB, 0)
    del held
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 10 * GIB)


def test_torch_cuda_answers_for_the_visible_gpus(virtual_gpus, monkeypatch):
    gpus = virtual_gpus("2xT4+1xH100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())] == [(9, 0), (7, 5)]
    assert torch.cuda.get_device_properties(1).total_memory == 15 * GIB and "H100" in torch.cuda.get_device_name()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")  # Too late: CUDA has started.
    torch.ones(200, device="cuda")
    assert [gpu.max_bytes for gpu in gpus.gpus] == [0, 0, 1024]


def test_threads_and_saved_files_keep_devices(virtual_gpus, tmp_path):
    virtual_gpus("2xA6000")
    thread = threading.Thread(target=lambda: torch.save(torch.ones(2, device=1), tmp_path / "saved.pt"))
    thread.start()
    thread.join()
    assert torch.load(tmp_path / "saved.pt").device == torch.device("cuda:1")
    assert torch.load(tmp_path / "saved.pt", map_location="cuda:0").get_device() == 0


def test_a_split_model_has_the_cpus_loss_and_nothing_lasts(model_folder):
    examples = [([5, 6, 7, 8], [5, 6, 7, 8])]
    before = torch.cuda.is_available()
    with loadmaster.virtual_gpus("2xA6000"):
        device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
        device_map |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama-untied"), device_map=device_map)
        assert model.lm_head.weight.get_device() == 1
        loss = plain.loss_of(model, examples).item()
    assert torch.cuda.is_available() == transformers.utils.is_torch_cuda_available() == before
    assert loss == plain.loss_of(plain.load(model_folder("llama-untied")), examples).item()


def test_flash_attention_needs_a_new_gpu_and_no_package(config_folder):
    def load():
        options = {"attn_implementation": "flash_attention_2", "dtype": torch.float16, "device_map": 0}
        return transformers.AutoModelForCausalLM.from_pretrained(config_folder("1b-tied"), **options)

    with loadmaster.virtual_gpus("A6000", compute=False):
        assert load()(torch.ones(1, 500, dtype=torch.long, device=0)).logits.shape == (1, 500, 128256)
    with loadmaster.virtual_gpus("T4", compute=False), pytest.raises(RuntimeError, match="Ampere"):
        load()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: torch.nn.Embedding(900, 99).cuda()(torch.tensor([900], device=0)), "index 900 is out of range"),
        (lambda: F.cross_entropy(torch.ones(9000, 2).cuda(), torch.full((9000,), 4).cuda()), "over 2 classes"),
        (lambda: torch.nn.Linear(99, 99).cuda()(torch.ones(99, 99, device=0).half()), "must have the same dtype"),
        (lambda: torch.ones(2).cuda().pin_memory(), "cannot pin"),
    ],
)
def test_shape_only_refuses_what_real_kernels_do(mistake, message, virtual_gpus):
    virtual_gpus("T4", compute=False)
    with pytest.raises((IndexError, RuntimeError), match=message):
        mistake()


def test_healthy_habits_pass_shape_only(virtual_gpus, config_folder):
    virtual_gpus("2xA6000", compute=False)
    layer = torch.nn.Linear(999, 999, device="meta").to_empty(device="cuda:1")
    assert layer.weight.get_device() == 1 and torch.cuda.memory_allocated(1) > 999 * 999 * 4
    assert torch.isfinite(layer.weight).all() and torch.randn(2, device=0, generator=torch.Generator("cuda")).is_cuda
    eight_bits = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config_folder("1b-tied"), quantization_config=eight_bits, device_map="auto"
    )
    model = peft.get_peft_model(model, peft.LoraConfig())
    ids = torch.ones(1, 64, dtype=torch.long, device=model.device)
    model(ids, labels=ids).loss.backward()


def test_pinned_memory_is_rounded_up_and_never_given_back(virtual_gpus):
    host = virtual_gpus("T4").host
    on_gpu = torch.zeros(5000, dtype=torch.uint8, device="cuda")
    first = on_gpu.to("cpu", non_blocking=True)
    assert first.is_pinned() and not on_gpu.cpu().is_pinned() and host.pinned.held_bytes == 8192
    del first
    again, small = torch.empty(4097, dtype=torch.uint8, pin_memory=True), torch.zeros(3).pin_memory()
    assert again.is_pinned() and small.pin_memory() is small
    assert (host.pinned.held_bytes, host.live_bytes, host.peak_bytes) == (8192 + 16, 8192 + 16, 8192 + 5000)


@pytest.mark.parametrize(
    ("waits", "call"),
    [
        (True, lambda x: x.sum().item()),
        (True, lambda x: x.tolist()),
        (True, lambda x: bool(x.any())),
        (True, lambda x: x.cpu()),
        (True, lambda x: x[x > 0]),
        (True, lambda x: x.nonzero()),
        (True, lambda x: torch.tensor([1.0], device="cuda")),
        (True, lambda x: x.copy_(torch.ones(4))),
        (False, lambda x: x.to("cpu", non_blocking=True)),
        (False, lambda x: torch.ones(4).pin_memory().to("cuda", non_blocking=True)),
        (False, lambda x: x[x.long()].to("cuda:1")),
        (False, lambda x: torch.ones(4).sum().item()),
    ],
)
def test_waits_for_a_gpu_are_noticed(waits, call, virtual_gpus):
    gpus = virtual_gpus("2xT4")
    values, gpus.waits = torch.ones(4, device="cuda"), collections.Counter()
    call(values)
    assert [place.partition(":")[0] for place in gpus.waits] == [__name__] * waits


def test_a_fused_gradient_holds_no_temporaries(virtual_gpus):
    (gpu,) = virtual_gpus("T4").gpus
    values = torch.ones(1024, device="cuda")
    torch.ops.aten.silu_backward(values, values)
    assert gpu.peak_bytes == 2 * values.nbytes
