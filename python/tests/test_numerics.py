"""round_to against gfloat's and NumPy's rounding, and sums in float64 against exact ones."""

import math
from fractions import Fraction

import gfloat
import numpy as np
import pytest

import lowprec

MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "upward": gfloat.RoundMode.TowardPositive,
    "downward": gfloat.RoundMode.TowardNegative,
}
HALF = {"exponent_bits": 5, "mantissa_bits": 10}


def spread(count=3000):
    """Short numbers over a wide range, so that many are ties."""
    random = np.random.default_rng(0)
    return np.ldexp(random.integers(-4096, 4096, count), random.integers(-45, 12, count))


def ieee_format(exponent_bits, mantissa_bits):
    return gfloat.FormatInfo(
        name="any",
        k=1 + exponent_bits + mantissa_bits,
        precision=mantissa_bits + 1,
        bias=2 ** (exponent_bits - 1) - 1,
        has_nz=True,
        domain=gfloat.Domain.Extended,
        num_high_nans=2**mantissa_bits - 1,
        has_subnormals=True,
        is_signed=True,
        is_twos_complement=False,
    )


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("bits", [(2, 1), (3, 4), (5, 10), (6, 9)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_to_agrees_with_gfloat(dtype, bits, rounding):
    x = spread()
    y = lowprec.round_to(
        x.astype(dtype), exponent_bits=bits[0], mantissa_bits=bits[1], rounding=rounding
    )
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, gfloat.round_ndarray(ieee_format(*bits), x, MODES[rounding]))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("float16", HALF),
        ("float8_e4m3fn", {"exponent_bits": 4, "mantissa_bits": 3, "specials": "nan_only"}),
        ("float4_e2m1fn", {"exponent_bits": 2, "mantissa_bits": 1, "specials": "none"}),
        (
            "float8_e5m2fnuz",
            {
                "exponent_bits": 5,
                "mantissa_bits": 2,
                "specials": "nan_for_negative_zero",
                "bias": 16,
            },
        ),
    ],
)
def test_round_to_draws_the_noise_of_cast(name, format):
    x = spread(20_000).reshape(100, -1).T
    noise = {"rounding": "stochastic", "seed": 5}
    expected = lowprec.cast(x, name, **noise).astype(np.float64)
    np.testing.assert_array_equal(lowprec.round_to(x, **format, **noise), expected)


def test_round_to_in_place_without_subnormals_and_from_other_types():
    x = np.array([0.4, 0.6, 1.0]) * 2.0**-14
    assert lowprec.round_to(x, **HALF, subnormals=False, out=x) is x
    assert x.tolist() == [0, 2.0**-14, 2.0**-14]
    assert lowprec.round_to([2049, 10**6], **HALF, overflow="saturate").tolist() == [2048, 65504]
    assert lowprec.round_to(np.float16(0.3), exponent_bits=5, mantissa_bits=1) == 0.25


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"exponent_bits": 1}, ValueError, "exponent_bits must be from 2 to 11"),
        ({"x": np.ones(1, np.float32), "mantissa_bits": 30}, ValueError, "array of floats, not 30"),
        ({"mantissa_bits": 2.5}, TypeError, "integer"),
        ({"bias": 2**40}, ValueError, "no format has a bias"),
        ({"specials": "fn"}, ValueError, "specials must be one of"),
        ({"x": [2**53 + 1]}, ValueError, "float64 cannot hold"),
    ],
)
def test_round_to_names_a_bad_argument(changes, error, message):
    with pytest.raises(error, match=message):
        lowprec.round_to(**{"x": [1.0], **HALF, **changes})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["float64", "float16", "float8_e5m2", "float4_e2m1fn", "int32"])
def test_reductions_stay_within_their_bound(name, dtype):
    x = (np.random.default_rng(1).standard_normal((150, 130)) * 2).astype(name).T
    for y in x[::-1], x[::-1].astype(np.float32):
        a, b = x.astype(np.float64).ravel(), y.astype(np.float64).ravel()
        for found, terms in [
            (lowprec.sum(x, dtype=dtype), a),
            (lowprec.dot(x, y, dtype=dtype), a * b),
            (lowprec.norm(x, dtype=dtype), np.array([math.sqrt(math.fsum(a * a))])),
        ]:
            assert type(found) is dtype
            bound = 550 * float(np.finfo(dtype).eps) / 2 * abs(terms).sum()
            assert abs(float(found) - math.fsum(terms)) <= bound


def test_reductions_at_their_limits():
    assert lowprec.sum(np.full(10_000, 0.125, np.float16)) == 1250
    assert lowprec.sum([]) == lowprec.norm([]) == 0
    assert lowprec.norm([3 * 2.0**1000, 4 * 2.0**1000]) == 5 * 2.0**1000
    assert lowprec.norm(np.float32([3, 4]) * 2**-100, dtype=np.float32) == 5 * 2.0**-100
    with pytest.raises(ValueError, match=r"one shape, not \(2,\) and \(3,\)"):
        lowprec.dot([1, 2], [1, 2, 3])
    with pytest.raises(TypeError, match="float32 or float64, not in float16"):
        lowprec.sum([1], dtype=np.float16)


@pytest.mark.parametrize("name", ["float64", "float16", "float6_e2m3fn"])
@pytest.mark.parametrize("shape", [(40,), (40, 3), (2, 40, 3)])
def test_matmul_accumulates_in_float64(name, shape):
    random = np.random.default_rng(2)
    a, b = random.standard_normal((5, 40)).astype(name), random.standard_normal(shape)
    exactly = np.vectorize(Fraction, otypes=[object])
    wide = a.astype(np.float64)
    error = exactly(lowprec.matmul(a, b, dtype=np.float64)) - exactly(wide) @ exactly(b)
    assert np.all(abs(error) <= 41 * 2.0**-53 * (abs(wide) @ abs(b)))
