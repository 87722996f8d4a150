import numpy as np
import pytest
import torch

from tieredkv.memory import formats
from tieredkv.torch.arena import as_tensor, torch_dtype
from tieredkv.torch.codecs import CODECS, measure_ranges


def vectors(width):
    """Like real keys, they have a large constant dimension and one that varies far more than the rest."""
    found = torch.randn(2, 500, width, generator=torch.Generator().manual_seed(0))
    found[..., 1] += 200
    found[..., 2] *= 10
    return found


@pytest.mark.parametrize("width", [7, 64])
@pytest.mark.parametrize(("bits", "error"), [("8", 0.008), ("4", 0.13)])
def test_large_dimensions_do_not_drown_the_others(bits, error, width):
    original = vectors(width)
    ranges = measure_ranges(original[:, :100])
    packed = CODECS[bits].encode(original, ranges)
    assert (packed.dtype, packed.shape[-1]) == (torch.uint8, formats.CODECS[bits].nbytes(width))
    assert (CODECS[bits].decode(packed, ranges) - original)[..., 3:].square().mean().sqrt() < error


@pytest.mark.parametrize("bits", CODECS)
def test_errors_do_not_pile_up(bits):
    ranges = measure_ranges(vectors(64))
    packed = CODECS[bits].encode(vectors(64), ranges)
    assert torch.equal(CODECS[bits].encode(CODECS[bits].decode(packed, ranges), ranges), packed)


@pytest.mark.parametrize("opening", [0.0, 3.0])
def test_an_opening_that_never_varied_still_gives_usable_ranges(opening):
    ranges, original = measure_ranges(torch.full((2, 50, 16), opening)), vectors(16)[..., 3:].repeat(1, 1, 2)[..., :16]
    assert (CODECS["8"].decode(CODECS["8"].encode(original, ranges), ranges) - original).abs().max() < 0.04


def test_a_bad_number_shows_in_the_scale():
    original = vectors(8)
    ranges = measure_ranges(original)
    original[0, 3, 5] = torch.nan
    assert CODECS["4"].scales(CODECS["4"].encode(original, ranges)).isnan().nonzero().tolist() == [[0, 3, 0]]


@pytest.mark.parametrize("dtype", formats.FLOATS)
@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf])
def test_only_finite_numbers_are_taken_as_finite(dtype, odd):
    most = torch.finfo(torch_dtype(dtype)).max
    numbers = formats.narrowed(np.array([0, -0.0, 1, -1, most, -most]), dtype)
    assert formats.is_finite(numbers) and formats.is_finite(numbers[:0])
    numbers[2:3] = formats.narrowed(np.array([odd]), dtype)
    assert not formats.is_finite(numbers)


def test_bfloat16_is_rounded_and_widened_as_torch_does_it():
    bits = np.random.default_rng(0).integers(1 << 32, size=20_000, dtype=np.uint32)
    bits[:5000] = bits[:5000] & 0xFFFF0000 | 0x8000  # ties
    numbers = bits.view(np.float32)
    narrow, expected = formats.narrowed(numbers, formats.BF16), torch.from_numpy(numbers).bfloat16()
    for got in (as_tensor(narrow).float(), torch.from_numpy(formats.widened(narrow))):
        torch.testing.assert_close(got, expected.float(), atol=0, rtol=0, equal_nan=True)
