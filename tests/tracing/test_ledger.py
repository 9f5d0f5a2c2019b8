import bitsandbytes
import psutil
import pytest
import torch
from torch.nn import functional

from loadmaster.tracing.cuda import LikeCuda
from loadmaster.tracing.ledger import Ledger
from loadmaster.tracing.shape_only import ShapeOnly, UnsupportedError, is_shape_only
from loadmaster.tracing.stand_ins import Linear4bit
from loadmaster.training.meter import PeakMeter
from tests.support import plain


def test_storages_are_counted_once_and_until_they_die():
    outside = torch.empty(1000)
    with Ledger() as ledger:
        whole = torch.zeros(100)
        view = whole[:10].add_(outside[:10])
        del whole
        assert ledger.live_bytes == 400
        torch.ones(50)
        del view
    assert (ledger.live_bytes, ledger.peak_bytes) == (0, 600)


def test_a_terabyte_takes_no_memory_and_integers_stay_real():
    before = psutil.Process().memory_info().rss
    with Ledger(ShapeOnly()) as ledger:
        product = torch.ones(2**19, 8) @ torch.ones(8, 2**19)
        chosen = product[torch.arange(2**19) < 3]
        assert torch.arange(5).sum().item() == 10
    assert is_shape_only(product) and chosen.shape == (3, 2**19)
    assert ledger.peak_bytes > 2**40
    assert psutil.Process().memory_info().rss - before < 2**28
    assert not is_shape_only(torch.ones(10**6))  # Nothing lasts beyond the context.


def test_a_shape_that_depends_on_data_is_refused():
    with Ledger(ShapeOnly()), pytest.raises(UnsupportedError, match="nonzero"):
        torch.ones(10**6).nonzero()


@pytest.mark.parametrize("name", ["llama-tied", "mixtral", "t5"])
def test_shape_only_holds_what_a_real_pass_does(name, model_folder):
    model, ids = plain.load(model_folder(name)), torch.randint(5, 200, (4, 60))

    def peak(execute):
        with Ledger(execute) as ledger:
            model(input_ids=ids, labels=ids).loss.backward()
            model.zero_grad()
        return ledger.peak_bytes

    assert peak(ShapeOnly()) == peak(None)


def kept(function, capability=8.0):
    """The bytes that outlive a forward pass, for each element of its bf16 input."""
    with Ledger(ShapeOnly()) as ledger, LikeCuda(capability):
        inputs = torch.empty(2, 8, 1024, 64, dtype=torch.bfloat16, requires_grad=True)
        before = ledger.live_bytes
        output = function(inputs)
        held = ledger.live_bytes - before
        output.sum().backward()
    return held / inputs.numel()


@pytest.mark.parametrize("capability", [7.5, 8.0])
def test_attention_that_the_cpu_lacks_gets_its_shape_on_small_real_tensors(capability):
    states = torch.ones(1, 2, 4, 8, dtype=torch.float16)
    with Ledger(ShapeOnly()), LikeCuda(capability):
        assert functional.scaled_dot_product_attention(states, states, states, is_causal=True).shape == states.shape


def test_cuda_keeps_a_byte_of_dropout_mask():
    assert kept(lambda each: functional.dropout(each, 0.1)) == 2 + 1


def test_cuda_autocast_runs_more_in_fp32():
    assert kept(torch.autocast("cpu")(lambda each: each.softmax(-1))) == 4


def test_only_the_math_kernel_keeps_attention_weights():
    def grouped(query):
        return functional.scaled_dot_product_attention(
            query, query[:, :2], query[:, :2], is_causal=True, enable_gqa=True
        )

    def plain_heads(query):
        return functional.scaled_dot_product_attention(query, query, query, dropout_p=0.1)

    assert kept(grouped) < 2.1 and kept(plain_heads, capability=7.0) < 2.1
    assert kept(grouped, capability=7.0) > 1024 / 64 * 2


def test_the_nf4_stand_in_is_as_large_as_the_real_layer():
    real = bitsandbytes.nn.Params4bit(torch.randn(512, 1024), quant_type="nf4", compress_statistics=True).to("cpu")
    state = real.quant_state
    tensors = (real.data, state.absmax, state.code, state.state2.absmax, state.state2.code)
    stand_in = Linear4bit(1024, 512, None, torch.float32)
    assert stand_in.weight.nbytes + stand_in.scales.nbytes == sum(each.nbytes for each in tensors)


@pytest.mark.parametrize(("autocast", "copies"), [(True, 2), (False, 3)])
def test_a_tied_weights_gradients_are_summed_as_autograd_sums_them(autocast, copies):
    """In place, unless the first is a view, as the head's is when no cast follows it."""
    weight = torch.nn.Parameter(torch.ones(50_000, 16))

    def loss():
        weight.grad = None
        with torch.autocast("cpu", enabled=autocast):
            return torch.nn.functional.linear(torch.nn.functional.embedding(torch.arange(1), weight), weight).sum()

    first = loss()
    meter = PeakMeter(0, torch.device("cpu"))
    first.backward()
    real_bytes, second = meter.finish(), loss()
    with Ledger() as ledger:
        second.backward()
    assert [round(each / weight.nbytes) for each in (real_bytes, ledger.peak_bytes)] == [copies, copies]
