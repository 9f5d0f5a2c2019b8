"""The matrix-multiply rate of this machine, and the multiplying that a job cannot do without."""

import time

import torch
import transformers

from loadmaster.kernels.compat import onednn_linear


def matmul_rates(device, dtype, side, seconds=1.0):
    """Operations a second on random square matrices, by library. Sustained, since a hot GPU lowers its clock."""
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    products = {"cuBLAS" if device == "cuda" else "torch's BLAS": torch.nn.functional.linear}
    if device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products["oneDNN"] = onednn_linear
    rates = {}
    for name, product in products.items():
        product(left, right)[0, 0].item()
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(10):
                result = product(left, right)
            result[0, 0].item()
            count += 10
        rates[name] = count * 2 * side**3 / (time.perf_counter() - started)
    return rates


def needed_flops(config, full, examples):
    """For examples of (inputs, labelled) tokens: no padding, no recomputation, and no logits without a label.

    A weight takes one product forward, one for its input's gradient, and if it is trained one for its own.
    """
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    by_side = [0, 0]  # The weights that each input passes through, and each label.
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            decodes = name.startswith("decoder") and not name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
            by_side[decodes or layer is model.get_output_embeddings()] += layer.weight.numel()
    total = 0
    for inputs, labelled in examples:
        pairs = inputs**2 + labelled**2 / 2 + inputs * labelled if config.is_encoder_decoder else inputs**2 / 2
        total += (6 if full else 4) * (inputs * by_side[0] + labelled * by_side[1])
        total += 12 * pairs * config.hidden_size * config.num_hidden_layers
    return total
