import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.core.trajectory.images import Image, ImageSpan
from hs_jax.learning.update.packing import pack
from hs_jax.learning.update.paths import Path, cut_path
from hs_jax.learning.update.rows import RowForm, blank_targets
from hs_jax.learning.vision.places import PATCH, positions, token_keys

PAD = 9
IMAGES = [(Image(f"{number}" * 64 + ".png", 1, 1), *grid) for number, grid in enumerate([(2, 3), (2, 3), (5, 1)])]
PIECES = st.lists(st.sampled_from([1, 2, PAD, *IMAGES]), min_size=1, max_size=8)  # A bare PAD is a sampled one.


def written_out(pieces):
    """The ids, their spans, and what the model must be given at each place."""
    ids, spans, given_at, position = [], [], [], 0
    for piece in pieces:
        if isinstance(piece, int):
            ids, given_at, position = [*ids, piece], [*given_at, (piece, (position,) * 3)], position + 1
            continue
        image, rows, columns = piece
        spans.append(ImageSpan(image, len(ids), len(ids) + rows * columns, columns))
        for index, (row, column) in enumerate(np.ndindex(rows, columns)):
            given_at.append(((image, index), (position, position + row, position + column)))
        ids, position = ids + [PAD] * rows * columns, position + max(rows, columns)
    return ids, spans, given_at


@given(PIECES, st.integers(0, 20))
def test_the_positions_of_any_stretch_are_those_of_the_whole(pieces, start):
    ids, spans, given_at = written_out(pieces)
    assert list(map(tuple, positions(spans, start, len(ids)))) == [position for _, position in given_at[start:]]


@given(st.lists(st.tuples(PIECES, st.integers(1, 50)), min_size=1, max_size=5), st.sampled_from([1, 4]))
def test_in_a_packed_row_each_path_sees_just_its_own_tokens_patches_and_positions(sequences, chunk):
    paths, expected = [], []
    for number, (pieces, most) in enumerate([([IMAGES[0]], 50), *sequences]):
        ids, spans, given_at = written_out(pieces)
        targets = blank_targets(1)._replace(
            source=np.array([min(len(ids), most) - 1]), episode=np.array([number]), weight=np.ones(1)
        )
        paths.append(cut_path(Path(token_keys(ids, spans), targets, images=spans), most))
        expected.append(given_at[:most])
    (rows,) = pack(paths, [512], 1, RowForm(chunk)).micro_batches
    patches = {
        place: (image, skipped + index)
        for image, places, skipped in rows.images[0]
        for index, place in enumerate(places)
    }
    assert sorted(patches) == list(np.flatnonzero(rows.token[0] == PATCH))
    for number, last in zip(rows.targets.episode[0, : len(paths)], rows.targets.source[0], strict=False):
        seen = [key for key in range(last + 1) if last < rows.subtree_end[0, key]]
        assert [(patches.get(at, rows.token[0, at]), tuple(rows.position[0, at])) for at in seen] == expected[number]
