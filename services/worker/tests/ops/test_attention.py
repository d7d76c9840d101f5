"""Paged attention: each backend against the reference, and the same bits however it is chunked."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tokenmill_worker.models.rotary import Rotary, read_rotary
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.interface import Heads

from ..support.marks import slow_except
from ..support.ops import (
    HEADS,
    Sequences,
    attention_layer,
    batch_of,
    emulated,
    normal,
    relative_error,
)


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("block_size", slow_except([16, 48], 16))
def test_attention_over_mixed_chunks(backend, reference, heads, block_size):
    long, short = 531, 37
    if emulated(backend) and heads.queries > 2:  # The interpreter takes its time over each tile.
        long, short = (67, 5) if heads.queries < 100 else (7, 2)
    lengths, cut = [long, 1, short], long // 2 - 1
    ours, theirs = (Sequences(ops, heads, lengths, block_size) for ops in (backend, reference))
    for chunks in (
        [(0, 0, cut), (1, 0, 1), (2, 0, short - 1)],
        [(2, short - 1, short), (0, cut, long - 1)],
        [(0, long - 1, long)],
    ):
        got, expected = ours.step(*chunks), theirs.step(*chunks)
        # Keys are rounded to bf16, and on some paths the queries and weights too. That leaves an
        # error even where hundreds of values cancel.
        assert_allclose(got, expected, atol=0.03)
        assert np.linalg.norm(got - expected) < max(0.008 * np.linalg.norm(expected), 1e-4)


@pytest.mark.parametrize("heads", HEADS[:5], ids=str)
def test_attention_has_the_same_bits_however_a_sequence_is_chunked(on_threads, heads):
    length = 530
    whole = Sequences(on_threads(1), heads, [length, length]).step((0, 0, length))
    for size in (1, 2, 7, 100, 257):
        sequences = Sequences(on_threads(3), heads, [length, length])
        for start in range(0, length, size):
            end = min(length, start + size)
            got = sequences.step((1, start, end), (0, start, end))[end - start :]
            assert got.tobytes() == whole[start:end].tobytes()


def test_a_token_attends_alike_in_a_prefill_and_in_a_decode_beside_others(backend):
    heads, length = Heads(2, 1, 32, 0.2), 530
    whole = Sequences(backend, heads, [length, length]).step((0, 0, length))
    sequences = Sequences(backend, heads, [length, length])
    cuts = [0, 1, 63, 65, 255, 256, 257, 260, 511, 513, 529, 530]
    for turn, (start, end) in enumerate(itertools.pairwise(cuts)):
        got = sequences.step((1, turn, turn + 1), (0, start, end))[1:]
        assert got.tobytes() == whole[start:end].tobytes()


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("block_size", [16, 48])
def test_sequences_with_common_blocks_attend_together_as_they_do_alone(native, window, block_size):
    heads = Heads(6, 2, 32, 0.2, window=window)
    # Each sequence's length, and how many tokens it has in common with the first.
    shapes = [(700, 700), (600, 576), (300, 0), (530, 528), (640, 288), (260, 240), (700, 672)]
    lengths = [length for length, _ in shapes]
    apart, together = (Sequences(native, heads, lengths, block_size) for _ in range(2))
    apart.qkv = together.qkv
    for i, (length, common) in enumerate(shapes):
        table, blocks = together.tables[i], common // block_size
        together.qkv[i][:common] = together.qkv[0][:common]
        together.blocks[table : table + blocks] = together.blocks[:blocks]
        for sequences in (apart, together):
            sequences.step((i, 0, length - 1))
    chunks = [(i, length - 1 - i % 2, length) for i, length in enumerate(lengths)]
    expected = np.concatenate([apart.step(chunk) for chunk in chunks])
    assert together.step(*chunks).tobytes() == expected.tobytes()


@pytest.mark.parametrize("left", [np.nan, 6e4])
@pytest.mark.parametrize("heads", HEADS[2:4], ids=str)
def test_what_a_blocks_last_owner_left_does_not_reach_the_next(backend, heads, left):
    clean, reused = (Sequences(backend, heads, [40]) for _ in range(2))
    reused.qkv[0][:, -heads.keys * heads.dim :] = left
    if np.isnan(left):
        reused.qkv[0][:] = left
    assert_allclose(reused.step((0, 0, 40)), left, rtol=0.01)
    reused.qkv = clean.qkv
    for chunk in [(0, 0, 1), (0, 1, 18), (0, 18, 19), (0, 19, 35)]:
        assert reused.step(chunk).tobytes() == clean.step(chunk).tobytes()


@pytest.mark.parametrize("heads", [HEADS[2], Heads(2, 1, 32, 0.2)], ids=str)
def test_a_value_that_overflows_spoils_only_the_tokens_that_see_it(backend, heads):
    """The value may belong to a rejected draft token, or follow a prefix that others share."""
    clean, spoiled = (Sequences(backend, heads, [7]) for _ in range(2))
    spoiled.qkv[0][5, -1] = np.inf
    got = spoiled.step((0, 0, 7))
    assert got[:5].tobytes() == clean.step((0, 0, 5)).tobytes()
    assert not np.isfinite(got[5:]).all(axis=1).any()


@pytest.mark.parametrize(
    ("positions", "tables", "blocks", "cause"),
    [
        ([64], [0], [0] * 5, "past the rotary table"),
        ([-1], [0], [0], "past the rotary table"),
        ([0], [1], [0], "starts out of range"),
        ([16], [0], [0], "too short"),
        ([16], [0], [0, 4], "outside the cache"),
        ([16], [0], [-1, 0], "outside the cache"),
        ([17, 0], [0, 0], [0], "skips a position"),
    ],
)
def test_a_wrong_index_never_reaches_attention(native, positions, tables, blocks, cause):
    layer = Sequences(native, HEADS[0], [64]).layer
    batch = batch_of(positions, positions, tables, blocks)
    with pytest.raises(ValueError, match=cause):
        layer(normal(len(positions), 6), batch)


LENGTH = 560
KINDS = {
    "window of one": (Heads(1, 1, 16, 0.25, window=1), 1),
    "short window": (Heads(1, 1, 24, 0.2, window=21), 0.25),
    "long window, capped": (Heads(2, 1, 48, 0.3, soft_cap=2.0, window=301), 1 / 3),
    "no rotary": (Heads(1, 1, 6, 0.4, window=70), 0),
}


def attend(ops, kind, cuts, poisoned=0):
    """One sequence, in chunks."""
    heads, turned = KINDS[kind]
    parameters = {"rope_theta": 1000, "partial_rotary_factor": turned}
    rotary = read_rotary(parameters, heads.dim) if turned else Rotary()
    blocks = np.random.default_rng(0).permutation(-(-LENGTH // 16))
    layer = attention_layer(ops, heads, rotary.table(LENGTH), len(blocks))
    qkv = normal(LENGTH, (heads.queries + 2 * heads.keys) * heads.dim)
    qkv[:poisoned] = np.nan
    results = []
    for positions in np.split(np.arange(LENGTH), cuts):
        batch = Batch(*map(ops.upload, batch_of(positions, positions, positions * 0, blocks)))
        results.append(ops.download(layer(ops.upload(qkv[positions]), batch)))
    return np.concatenate(results)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_agrees_and_has_the_same_bits_however_it_is_chunked(backend, reference, kind):
    if emulated(backend) and backend.dtype == "float16":
        pytest.skip("Windows and caps are computed in float32, and emulating them is slow.")
    whole, expected = attend(backend, kind, []), attend(reference, kind, [290])
    assert_allclose(whole, expected, atol=0.04)
    assert np.linalg.norm(whole - expected) < 0.008 * np.linalg.norm(expected)
    # Single tokens and short runs, where a window's start or end meets a multiple of 256.
    cutting = [[255, 256, 257, 275, 277, 553, 558, 559]]
    if not emulated(backend):
        cutting += [range(size, LENGTH, size) for size in (1, 7, 257)]
    for cuts in cutting:
        assert attend(backend, kind, cuts).tobytes() == whole.tobytes()


def test_keys_far_before_the_window_are_never_read(backend):
    # A value that was only masked would still spread: zero times NaN is NaN.
    assert np.isfinite(attend(backend, "short window", [], poisoned=300)[400:]).all()


@pytest.mark.parametrize("heads", HEADS[:5], ids=str)
def test_float16_attention_is_close_and_has_the_same_bits_however_it_is_chunked(
    on_threads, reference, heads
):
    length = 300
    whole = Sequences(on_threads(1, "float16"), heads, [length]).step((0, 0, length))
    assert relative_error(whole, Sequences(reference, heads, [length]).step((0, 0, length))) < 4e-4
    for size in (1, 2, 7, 257):
        sequences = Sequences(on_threads(2, "float16"), heads, [length])
        cuts = [(0, start, min(length, start + size)) for start in range(0, length, size)]
        assert np.concatenate([*map(sequences.step, cuts)]).tobytes() == whole.tobytes()


@pytest.mark.parametrize("value", [1e5, -1e5])
@pytest.mark.parametrize("place", [1, 2], ids=["key", "value"])
def test_what_float16_cannot_hold_spoils_only_the_tokens_that_see_it(on_threads, place, value):
    heads = Heads(1, 1, 32, 0.2)
    clean, spoiled = (Sequences(on_threads(1, "float16"), heads, [7]) for _ in range(2))
    spoiled.qkv[0][5, 32 * place + 31] = value
    got, expected = spoiled.step((0, 0, 7)), clean.step((0, 0, 7))
    assert got[:5].tobytes() == expected[:5].tobytes() and np.isnan(got[5:]).all()
    spoiled.qkv = clean.qkv
    assert spoiled.step((0, 0, 5)).tobytes() == expected[:5].tobytes()
