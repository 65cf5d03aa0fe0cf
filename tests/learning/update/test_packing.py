import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.core.trajectory.tree import token_ids
from hs_jax.learning.update.packing import bucket_sizes, pack
from hs_jax.learning.update.paths import episode_paths
from hs_jax.learning.update.rows import RowForm
from tests.support.episodes import token_call
from tests.support.lengths import ROW_TOKENS, paper_batch

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=4)  # Few ids, so that prefixes coincide.


@st.composite
def call_trees(draw):
    calls = []
    for index in range(draw(st.integers(1, 4))):
        parent = draw(st.sampled_from([None, *range(index)]))
        calls.append(token_call(parent, draw(IDS), draw(IDS), draw(st.sampled_from(["main", "main", "summary"]))))
    return calls


def paths_of(trees):
    return [p for i, calls in enumerate(trees) for p in episode_paths(calls, i, 0, {"main": 1})]


@given(st.lists(call_trees(), min_size=1, max_size=8), st.sampled_from([[32], [8, 16, 32], [256]]), st.integers(1, 3))
def test_each_sampled_token_is_one_target_that_sees_exactly_its_own_context(trees, buckets, rows_per_batch):
    expected = []
    for episode, calls in enumerate(trees):
        offset = 0
        for index, call in enumerate(calls):
            ids, count = token_ids(calls, index), len(call.tokens.sampled)
            if call.role == "main":
                expected += [(episode, offset + n, ids[: len(ids) - count + n + 1]) for n in range(count)]
            offset += count

    found = []
    for rows in pack(paths_of(trees), buckets, rows_per_batch).micro_batches:
        assert rows.token.shape in [(rows_per_batch, size) for size in buckets]
        t = rows.targets
        for row, target in zip(*np.nonzero(t.weight), strict=True):
            source = t.source[row, target]
            seen = [key for key in range(source + 1) if source < rows.subtree_end[row, key]]
            assert rows.position[row, seen].tolist() == list(range(len(seen)))
            context = [*rows.token[row, seen], t.token[row, target]]
            found.append((t.episode[row, target], t.offset[row, target], context))
    assert sorted(found) == sorted(expected)


@given(st.lists(call_trees(), min_size=1, max_size=6))
def test_within_a_row_no_prefix_is_stored_twice(trees):
    paths = paths_of(trees)
    prefixes = {tuple(path.tokens[: n + 1]) for path in paths for n in range(len(path.tokens))}
    assert pack(paths, [256], 1).tree_tokens == len(prefixes)


@given(st.lists(call_trees(), min_size=1, max_size=8), st.sampled_from([[32], [8, 16, 32], [256]]), st.integers(1, 2))
def test_in_chunks_the_chain_of_parents_gives_each_target_exactly_its_own_context(trees, buckets, rows_per_batch):
    paths, chunk = paths_of(trees), 4
    expected = [(*path.tokens[: s + 1], t) for path in paths for s, t in zip(*path.targets[:2], strict=True)]
    found = []
    for rows in pack(paths, buckets, rows_per_batch, RowForm(chunk)).micro_batches:
        for row, target in zip(*np.nonzero(rows.targets.weight), strict=True):
            source = rows.targets.source[row, target]
            seen, parent = [*range(source - source % chunk, source + 1)], source // chunk
            while (parent := rows.chunk_parent[row, parent]) >= 0:
                seen[:0] = range(parent * chunk, (parent + 1) * chunk)
            assert seen == [key for key in range(source + 1) if source < rows.subtree_end[row, key]]
            assert rows.position[row, seen].tolist() == list(range(len(seen)))
            found.append((*rows.token[row, seen], rows.targets.token[row, target]))
    assert sorted(found) == sorted(expected)


def test_a_small_remainder_gets_a_short_row():
    trees = [[token_call(None, [first] * length, [9])] for first, length in [(1, 1000), (2, 100)]]
    assert [rows.token.size for rows in pack(paths_of(trees), [256, 1024], 1).micro_batches] == [1024, 256]


@pytest.mark.parametrize("rows_per_batch", [1, 16])
@pytest.mark.parametrize(("groups", "group_size"), [(16, 8), (128, 1)])
def test_padding_is_under_a_tenth_at_the_papers_size(groups, group_size, rows_per_batch):
    batches = [
        pack(paper_batch(seed, groups, group_size), bucket_sizes(ROW_TOKENS), rows_per_batch) for seed in range(4)
    ]
    slots = sum(rows.token.size for batch in batches for rows in batch.micro_batches)
    assert sum(batch.tree_tokens for batch in batches) > 0.9 * slots
    assert slots < sum(batch.flat_tokens for batch in batches)  # Repeating trunks would hide padding too.


def test_a_path_longer_than_any_row_is_an_error():
    with pytest.raises(ValueError, match="does not fit"):
        pack(paths_of([[token_call(None, [1] * 300, [2])]]), [256], 1)


def test_buckets_are_few_and_hold_the_longest_sequence():
    assert bucket_sizes(40_960) == [2560, 5120, 10_240, 17_920, 28_160, 35_840, 40_960]
    assert bucket_sizes(300) == [256, 512]
