"""Random tokens, in place of each user's data."""

import torch


def random_examples(count, length, vocabulary=30000):
    ids = torch.randint(4, vocabulary, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "labels": row} for row in ids]
