"""A split model computes what it does on one device, on virtual GPUs with real arithmetic."""

import copy
import pickle

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from loadmaster import InputError
from loadmaster.config.precision import PRECISIONS
from loadmaster.data.batching.collation import pack, pad
from loadmaster.kernels.attention import attend_per_document
from loadmaster.kernels.checks import Checks
from loadmaster.kernels.registry import CHUNKED_LOSS, OPTIMIZATIONS, PACKING, apply_checkpointing
from loadmaster.models.quantization import keep_trainable_format, nf4_config
from loadmaster.models.skeleton import find_blocks, find_stacks
from loadmaster.parallel.device_map.compat import function_modes
from loadmaster.parallel.device_map.dispatch import head_device, load_split, split_model
from loadmaster.parallel.device_map.transfer import TransferCache
from loadmaster.tasks.objective import Objective
from loadmaster.tasks.probe import check_packing_and_loss
from loadmaster.tasks.sft import SupervisedFineTuning
from tests.support import plain, tiny
from tests.support.tuned import Case

IDS = torch.randint(5, 200, (2, 9), generator=torch.Generator().manual_seed(0))


def scattered(model):
    """Over three GPUs, with a cut after every block and the head apart from the embedding."""
    blocks = [f"{name}.{index}" for name, stack in find_stacks(model).items() for index in range(len(stack))]
    return {"": 1, "lm_head": 2} | {name: (place + 2) % 3 for place, name in enumerate(blocks)}


def gradients(model):
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("name", ["llama-untied", "llama-tied", "gemma2-capped", "mixtral", "bart", "t5"])
def test_our_step_runs_split(name, model_folder, virtual_gpus):
    examples = Case(model_folder(name)).examples()[:3]
    whole = plain.load(model_folder(name)).train()
    loss = plain.loss_of(whole, examples)
    loss.backward()
    virtual_gpus("3xA6000")
    model = load_split(tiny.auto_class(whole.config), model_folder(name), scattered(whole))
    device, precision = head_device(model), PRECISIONS["fp32"]
    checks = Checks(device)
    check_packing_and_loss(model, OPTIMIZATIONS, precision, checks)
    packed = PACKING not in checks.failures
    assert CHUNKED_LOSS not in checks.failures and packed == (name not in tiny.NOT_PACKED)
    if packed:
        attend_per_document(model.config)
    apply_checkpointing(find_blocks(model), "all")
    batch = pack(examples) if packed else pad(examples, 0, model.config.is_encoder_decoder)
    weight = torch.full((), 1 / len(batch.targets), device=device)
    summed = Objective(model, SupervisedFineTuning(), [CHUNKED_LOSS], precision, device)(batch, weight)
    summed.backward(weight)
    assert (summed * weight).item() == pytest.approx(loss.item(), rel=1e-5)
    assert plain.distance(gradients(model), gradients(whole)) < 1e-4


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_that_the_config_ties(differs, tmp_path, virtual_gpus):
    """Flan-T5's head is its own, whatever the config says. An old checkpoint may also store a tied weight twice."""
    folder = tiny.save_model("t5", tmp_path)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["shared.weight"].clone()
    weights["lm_head.weight"][-1, -1] += differs
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    device_map = scattered(plain.load(folder))
    virtual_gpus("3xA6000")
    model = load_split(transformers.AutoModelForSeq2SeqLM, folder, device_map)
    assert (model.lm_head.weight is model.shared.weight) != differs
    assert head_device(model).index == 1 + differs
    assert torch.equal(model.lm_head.weight.cpu(), weights["lm_head.weight"])


def test_on_the_cpu_nothing_is_changed(model_folder):
    folder = model_folder("llama-tied")
    model = load_split(transformers.AutoModelForCausalLM, folder, dict.fromkeys(scattered(plain.load(folder)), "cpu"))
    assert type(model) is transformers.LlamaForCausalLM and not hasattr(model, "hf_device_map")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_peft_model_can_be_moved_onto_a_map(bits, model_folder, virtual_gpus):
    virtual_gpus("3xA6000")
    quantization = nf4_config(torch.float32) if bits == 4 else transformers.BitsAndBytesConfig(load_in_8bit=True)
    base = plain.load(model_folder("llama-untied"), quantization_config=quantization, device_map={"": 0})
    keep_trainable_format(base)
    device_map = scattered(base)
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False)
    model, ids = peft.get_peft_model(base, config).train(), IDS.cuda()
    model(ids, labels=ids).loss.backward()
    before = gradients(model)
    model.zero_grad()
    split_model(model, device_map)
    model(ids, labels=ids).loss.backward()
    assert {each.device.index for each in model.parameters()} == {0, 1, 2}
    assert plain.distance(gradients(model), before) < 1e-5


def test_side_inputs_cross_once_a_gpu(model_folder, virtual_gpus):
    folder = model_folder("llama-untied", num_hidden_layers=6)
    virtual_gpus("2xA6000")
    device_map = {"": 1, "model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    model, ids = load_split(transformers.AutoModelForCausalLM, folder, device_map), IDS.cuda()
    mask = torch.ones_like(ids).tril(7)
    copied = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default and kwargs["dtype"] == args[0].dtype:
                copied.append(tuple(args[0].shape))
            return operator(*args, **kwargs)

    with Watch():
        outputs = model(ids, attention_mask=mask, labels=ids)
    assert copied.count((2, 1, 9, 9)) == 1 and copied.count((1, 9, 8)) == 2  # The mask; the sines and cosines.
    assert (2, 9, tiny.VOCABULARY) not in copied
    assert type(outputs.logits) is torch.Tensor and outputs.logits.device == outputs.loss.device == ids.device
    assert outputs[1] is outputs["logits"] is outputs.to_tuple()[1]


def test_a_copy_is_not_reused_after_its_original_changed(virtual_gpus):
    virtual_gpus("2xA6000")
    transfers, there, tensor = (
        TransferCache(),
        torch.device("cuda", 1),
        torch.zeros(2, device=0, requires_grad=True) * 1,
    )
    with torch.no_grad():
        assert transfers.move(tensor, there) is transfers.move(tensor, there)
    assert transfers.move(tensor, there).requires_grad
    assert transfers.move(tensor.add_(1), there).tolist() == [1, 1]


def test_a_split_model_can_be_copied_and_pickled(model_folder, virtual_gpus):
    whole = plain.load(model_folder("bart"))
    expected = whole.generate(IDS, max_new_tokens=4, num_beams=2)
    virtual_gpus("3xA6000")
    model = split_model(whole, scattered(whole))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.generate(IDS.cuda(), max_new_tokens=4, num_beams=2).tolist() == expected.tolist()


def test_an_interrupt_leaves_no_mode_on(model_folder, virtual_gpus):
    virtual_gpus("3xA6000")
    model = plain.load(model_folder("llama-untied"))
    split_model(model, scattered(model))
    before = function_modes()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[0].mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS.cuda())
    assert function_modes() == before and torch.cuda.current_device() == 0


def test_offloaded_weights_are_refused(model_folder, virtual_gpus):
    virtual_gpus("2xA6000")
    model = plain.load(model_folder("llama-untied"), device_map={"model": 0, "lm_head": "cpu"})
    with pytest.raises(InputError, match=r"1 weights are offloaded.*lm_head"):
        split_model(model)
