"""bf16 matrices that are packed to 12 bits give the bits that plain ones give."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

kernels = pytest.importorskip("tokenmill_kernels.cpu")
MARK = 0xFFA5FFC3
pytestmark = pytest.mark.parametrize("isa", kernels.instruction_sets()[:-1])  # All but portable.


def weights(outputs, inputs, strays=(), share=0.002):
    """Return bf16 weights as bits. Some are replaced by `strays`, which need patches."""
    random = np.random.default_rng([outputs, inputs])
    bits = random.normal(0, 0.1, (outputs, inputs)).astype(ml_dtypes.bfloat16).view(np.uint16)
    if len(strays):
        indices = random.choice(bits.size, int(share * bits.size), replace=False)
        bits.flat[[0, -1, *indices]] = random.choice(strays, len(indices) + 2)
    return bits


def packed(cpu, bits):
    words = np.zeros((len(bits) // kernels.STRIP, -(-bits.shape[1] // 2), kernels.STRIP), np.uint32)
    cpu.pack(words, bits, np.arange(len(bits), dtype=np.int32))
    return words


def matmul(cpu, words, x):
    out = np.empty((len(x), len(words) * kernels.STRIP), np.float32)
    cpu.linear(out, x, (words, "bfloat16", 0, None), None, None, None, False)
    return out


def rows(cpu, words, inputs):
    out = np.empty((len(words) * kernels.STRIP, inputs), np.float32)
    cpu.embed(out, np.arange(len(out), dtype=np.int32), (words, "bfloat16", 0, None), len(out))
    return (out.view(np.uint32) >> 16).astype(np.uint16)


@pytest.mark.parametrize("inputs", [256, 961, 2114])
def test_matmuls_keep_their_bits(isa, inputs):
    cpu = kernels.Cpu(isa, 2)
    # Zeros, a tiny weight and two huge ones.
    plain = packed(cpu, weights(192, inputs, [0, 0x8000, 0x2012, 0x4780, 0xC7A5], 0.001))
    in_12_bits = plain.copy()
    assert cpu.pack_to_12_bits(in_12_bits) < 0.76 * plain.nbytes
    x = np.random.default_rng(0).normal(size=(101, inputs)).astype(np.float32)
    expected = matmul(cpu, plain, x)
    for count in (1, 2, 3, 4, 5, 6, 7, 16, 49, 101):
        assert matmul(cpu, in_12_bits, x[:count]).tobytes() == expected[:count].tobytes()


def test_any_weight_comes_back(isa):
    cpu, bits = kernels.Cpu(isa, 2), weights(512, 1000, np.arange(1 << 16))
    words = packed(cpu, bits)
    assert cpu.pack_to_12_bits(words) < 0.76 * words.nbytes
    assert_array_equal(rows(cpu, words, 1000), bits)


def test_a_panel_full_of_zeros_stays_plain_beside_packed_ones(isa):
    cpu, bits = kernels.Cpu(isa, 2), weights(192, 300)
    bits[70:100] = 0
    plain, x = packed(cpu, bits), np.ones((8, 300), np.float32)
    words = plain.copy()
    assert cpu.pack_to_12_bits(words) / plain.nbytes == pytest.approx(2.5 / 3, abs=0.01)
    assert_array_equal(rows(cpu, words, 300), bits)
    assert_array_equal(matmul(cpu, words, x), matmul(cpu, plain, x))


def test_weights_cannot_pass_for_the_mark(isa):
    cpu, bits = kernels.Cpu(isa, 1), weights(64, 64)
    bits.view(np.uint32)[0, 0] = MARK
    finite = np.isfinite(matmul(cpu, packed(cpu, bits), np.ones((1, 64), np.float32))[0])
    assert finite.tolist() == [False] + [True] * 63
    assert_array_equal(rows(cpu, packed(cpu, bits), 64)[1:], bits[1:])


@pytest.mark.parametrize("patches", [8, 9, 2**32 - 1])
def test_a_forged_panel_leads_nowhere_outside_it(isa, patches):
    cpu, words = kernels.Cpu(isa, 1), np.zeros((4, 16, kernels.STRIP), np.uint32)
    words[0, 0] = MARK, 0, patches, *[2**32 - 1] * 13
    assert not matmul(cpu, words, np.ones((7, 32), np.float32)).any()
    assert not rows(cpu, words, 32).any()


def test_a_matrix_with_no_columns_is_refused(isa):
    words, x = np.zeros((0, 16, kernels.STRIP), np.uint32), np.ones((1, 32), np.float32)
    with pytest.raises(ValueError, match="no outputs"):
        matmul(kernels.Cpu(isa, 1), words, x)


def test_part_of_a_panel_is_refused(isa):
    with pytest.raises(ValueError, match="whole panels"):
        kernels.Cpu(isa, 1).pack_to_12_bits(np.zeros((3, 16, kernels.STRIP), np.uint32))
