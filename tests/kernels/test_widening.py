import copy

import pytest
import torch

from loadmaster.parallel.mixed_precision import widen_outside_products
from tests.support import plain


@pytest.mark.parametrize("name", ["llama-tied", "gpt2", "phi-biased-head", "t5", "bart", "lfm2-convolution"])
def test_gathered_weights_compute_what_autocast_does(name, model_folder):
    """Bit for bit, where rounding a weight changes nothing."""
    whole = plain.load(model_folder(name))
    gathered = copy.deepcopy(whole)
    for master, rounded in zip(whole.parameters(), gathered.parameters(), strict=True):
        rounded.data = master.data.bfloat16()
        master.data = rounded.data.float()
    widen_outside_products(gathered)
    ids = torch.arange(5, 25).view(2, 10)
    with torch.autocast("cpu", torch.bfloat16):
        expected, found = (each(input_ids=ids, labels=ids) for each in (whole, gathered))
    assert torch.equal(found.logits, expected.logits)
    found.loss.backward()
    assert all(each.grad is not None and each.dtype == torch.bfloat16 for each in gathered.parameters())
