import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from loadmaster import Job
from loadmaster.data.batching.division import divide_packed, divide_padded
from loadmaster.data.batching.feed import order_steps

LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=40)
RANKS = st.integers(1, 6)
TOKENS = st.integers(1, 700)


def assert_each_example_once(division, count, ranks):
    assert len(division) == ranks
    assert all(group for groups in division for group in groups)
    assert sorted(example for groups in division for group in groups for example in group) == list(range(count))


@given(LENGTHS, RANKS, TOKENS)
def test_packed_rows_fit_and_ranks_are_even(lengths, ranks, tokens):
    division = divide_packed(lengths, np.array(lengths, dtype=float), [1] * ranks, tokens)
    assert_each_example_once(division, len(lengths), ranks)
    assert all(len(row) == 1 or sum(lengths[each] for each in row) <= tokens for rows in division for row in rows)
    loads = [sum(lengths[each] for row in rows for each in row) for rows in division]
    assert max(loads) - min(loads) <= max(lengths)


def test_two_ranks_finish_within_a_percent_or_two():
    random, waits = np.random.default_rng(0), []
    for _ in range(50):
        lengths = random.lognormal(5, 0.6, 16).astype(int)
        division = divide_packed(lengths.tolist(), lengths.astype(float), [1, 1], 512)
        waits.append(max(sum(lengths[row].sum() for row in rows) for rows in division) / (lengths.sum() / 2) - 1)
    assert np.mean(waits) < 0.01


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300)), min_size=1, max_size=40), RANKS, TOKENS, RANKS)
def test_padded_groups_fit(widths, ranks, tokens, max_examples):
    widths = np.array(widths)
    division = divide_padded(widths, [1] * ranks, tokens, max_examples, 20)
    assert_each_example_once(division, len(widths), ranks)
    for group in itertools.chain(*division):
        assert len(group) <= max_examples
        assert len(group) == 1 or widths[group].max() * len(group) <= tokens


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(0, 200))
def test_grouping_is_as_cheap_as_brute_force(lengths, pass_tokens):
    def cost(groups):
        return sum(max(group) * len(group) + pass_tokens for group in groups)

    (groups,) = divide_padded(np.array(lengths)[:, None], [1], 10**6, 99, pass_tokens)
    ordered, inner = sorted(lengths), range(1, len(lengths))
    cuts = (cut for count in range(len(lengths)) for cut in itertools.combinations(inner, count))
    best = min(cost([ordered[a:b] for a, b in itertools.pairwise((0, *cut, len(lengths)))]) for cut in cuts)
    assert cost([[lengths[each] for each in group] for group in groups]) == best


@given(st.integers(1, 50), st.integers(1, 20), st.booleans())
def test_each_epoch_has_every_example_once(examples, batch_size, shuffle):
    steps = list(order_steps(np.arange(examples + 1), Job(batch_size=batch_size, epochs=2, shuffle=shuffle)))
    seen = np.concatenate([step.indices for step in steps]).tolist()
    assert sorted(seen[:examples]) == sorted(seen[examples:]) == list(range(examples))
    assert [step.epoch for step in steps if step.ends_epoch] == [1, 2]
    assert all(len(step.indices) == batch_size for step in steps if not step.ends_epoch)


def test_order_follows_the_seed_and_the_epoch():
    def order(**options):
        return [step.indices.tolist() for step in order_steps(np.arange(31), Job(batch_size=30, steps=2, **options))]

    assert order(seed=1) == order(seed=1) != order(seed=2)
    assert order()[0] != order()[1]
    assert order(no_shuffle=True) == [list(range(30))] * 2


def test_a_faster_rank_takes_more():
    lengths = np.random.default_rng(0).integers(50, 150, 60)
    packed = divide_packed(lengths.tolist(), lengths.astype(float), [0.75, 0.25], 512)
    for division in (packed, divide_padded(lengths[:, None], [0.75, 0.25], 512, 99, 20)):
        fast, slow = (sum(lengths[group].sum() for group in groups) for groups in division)
        assert 2.6 < fast / slow < 3.5
