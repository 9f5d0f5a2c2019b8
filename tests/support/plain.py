"""The reference: a plain padded transformers loop on one device, sharing no code with the product."""

from dataclasses import dataclass

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.support import tiny


@dataclass
class Trace:
    losses: list
    first_gradients: dict  # Before clipping.
    changes: dict


def load(folder, adapter=None, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = tiny.auto_class(config).from_pretrained(folder, dtype=torch.float32, **options)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def save_adapter(folder, destination, **options):
    """An adapter whose second factor is not zero, so that every gradient is exercised."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    peft.get_peft_model(load(folder), peft.LoraConfig(**options)).save_pretrained(destination)
    return destination


def tokenize(tokenizer, row):
    question, answer = row["question"], row["answer"]
    if not tokenizer.chat_template:
        return tokenizer(question)["input_ids"], tokenizer(text_target=answer)["input_ids"]
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(turns, return_dict=False)[:-1]  # A line break follows the stop token.
    return ids, [-100] * len(prompt) + ids[len(prompt) :]


def loss_of(model, examples):
    inputs, labels = ([torch.tensor(list(map(int, each[side]))) for each in examples] for side in (0, 1))
    return model(
        input_ids=pad_sequence(inputs, batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
        use_cache=False,
    ).loss


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def train(model, steps, lr, weight_decay=0.0, max_grad_norm=1.0, warmup=0, loss_of=loss_of):
    parameters = trainable(model.train())
    before = {name: each.detach().clone() for name, each in parameters.items()}
    groups = [{"params": [each], "weight_decay": weight_decay * (each.ndim > 1)} for each in parameters.values()]
    optimizer = torch.optim.AdamW(groups, lr=lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, len(steps))
    losses, first = [], None
    for examples in steps:
        loss = loss_of(model, examples)
        loss.backward()
        first = first or {name: each.grad.clone() for name, each in parameters.items() if each.grad is not None}
        torch.nn.utils.clip_grad_norm_(parameters.values(), max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Trace(losses, first, {name: each.detach() - before[name] for name, each in parameters.items()})


def distance(ours, theirs):
    """Relative, by norm over all tensors."""
    assert ours.keys() == theirs.keys()
    ours, theirs = (torch.cat([each[name].flatten() for name in sorted(each)]) for each in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_equal(ours, theirs):
    """Equal, as docs/training.md defines it."""
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=1e-4, atol=0)
    assert distance(ours.first_gradients, theirs.first_gradients) < 1e-4
    assert distance(ours.changes, theirs.changes) < 1e-2
