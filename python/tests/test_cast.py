"""lowprec.cast, against ml_dtypes and against a search in each format's table of values."""

import ml_dtypes
import numpy as np
import pytest

import lowprec

NARROW = [
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]
ALL = [*NARROW, "float8_e8m0fnu"]
ROUNDINGS = ["nearest_even", "nearest_away", "toward_zero", "upward", "downward", "to_odd"]
OVERFLOWS = ["no_saturate", "saturate", "saturate_keep_inf"]

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")


def every_code(name):
    codes = np.arange(2 ** ml_dtypes.finfo(name).bits)
    return codes.astype(f"u{np.dtype(name).itemsize}").view(name)


def magnitudes(name):
    """The finite values that are not negative, in the order of their codes."""
    if name == "tfloat32":
        return (np.arange(255 << 10, dtype=np.uint32) << 13).view(np.float32).astype(np.float64)
    values = every_code(name).astype(np.float64)
    return values[np.isfinite(values) & ~np.signbit(values)]


def hard_cases(name, dtype):
    """Values and ties from both ends of the range, and the nearest `dtype` on each side."""
    table = magnitudes(name)
    table = np.append(table, 2 * table[-1] - table[-2])
    points = np.sort(np.concatenate([table, (table[1:] + table[:-1]) / 2])).astype(dtype)
    points = np.concatenate([points[:300], points[300:-300:499], points[-300:]])
    extremes = np.array([np.finfo(dtype).max, np.inf], dtype)
    positive = np.concatenate(
        [points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf)), extremes]
    )
    return np.concatenate([positive, -positive])


def reference(x, name, rounding, overflow):
    table = magnitudes(name)
    largest = table[-1]
    table = np.append(table, 2 * largest - table[-2])  # what would follow the largest value
    size = np.minimum(np.abs(x), table[-1])
    below = np.searchsorted(table, size, "right") - 1
    above = np.searchsorted(table, size, "left")
    middle = (table[below] + table[above]) / 2
    grows = {
        "nearest_even": (size > middle) | ((size == middle) & (below % 2 == 1)),
        "nearest_away": size >= middle,
        "toward_zero": False,
        "upward": x > 0,
        "downward": x < 0,
        "to_odd": below % 2 == 0,
    }[rounding]
    result = table[np.where(grows, above, below)]

    infinity = np.float32(np.inf)
    if name != "tfloat32":
        infinity = infinity.astype(name).astype(np.float64)  # or NaN, or the largest value
    stays_finite = {"toward_zero": True, "to_odd": True, "upward": x < 0, "downward": x > 0}
    clamps = np.isfinite(x) & (stays_finite.get(rounding, False) | (overflow != "no_saturate"))
    beyond = np.where(clamps | (overflow == "saturate"), largest, infinity)
    return np.copysign(np.where(result > largest, beyond, result), x)


def assert_same_values(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.longdouble])
@pytest.mark.parametrize("name", [*NARROW, "tfloat32"])
def test_each_policy_rounds_once(name, dtype):
    x = hard_cases(name, dtype)
    for rounding in ROUNDINGS:
        for overflow in OVERFLOWS:
            actual = lowprec.cast(x, name, rounding=rounding, overflow=overflow)
            assert_same_values(actual, reference(x, name, rounding, overflow))


@pytest.mark.parametrize("name", ALL)
def test_the_default_has_the_bits_of_ml_dtypes(name):
    x = np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32).view(np.float32)
    x = x[~np.isnan(x)]
    actual, expected = lowprec.cast(x, name), x.astype(name)
    assert actual.dtype == name
    assert_same_values(actual, expected)
    is_number = ~np.isnan(expected)
    assert actual[is_number].tobytes() == expected[is_number].tobytes()


@pytest.mark.parametrize("source", [*ALL, "float8_e3m4", "float8_e4m3"])
def test_every_code_converts_to_every_format(source):
    x = every_code(source)
    for name in ["float32", "float64"]:
        assert lowprec.cast(x, name).dtype == name
        assert_same_values(lowprec.cast(x, name), x)
    x = x[~np.isnan(x)]
    for name in NARROW:
        assert_same_values(lowprec.cast(x, name), x.astype(np.float32).astype(name))


def test_powers_of_two():
    x = [0.75, 1.25, 2.0**-130, 0, -1]
    up = lowprec.cast(x, "float8_e8m0fnu", rounding="upward")
    assert_same_values(up, np.array([1, 2, 2.0**-127, np.nan, np.nan]))


def test_doubles_to_floats():
    x = np.array([1 + 2.0**-30, -1e300, 1e-300])
    assert_same_values(lowprec.cast(x, np.float32), x.astype(np.float32))
    up = lowprec.cast(x, np.float32, rounding="upward")
    assert up.tolist() == [1 + 2.0**-23, np.finfo(np.float32).min, 2.0**-149]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.longlong, ">i8"])
def test_an_integer_just_over_a_tie_rounds_up(dtype):
    top = 8 * np.dtype(dtype).itemsize - 2
    x = np.array([2**top + 2 ** (top - 8) + 1], dtype)
    assert float(lowprec.cast(x, "bfloat16")[0]) == 2**top + 2 ** (top - 7)


@pytest.mark.parametrize("source", ["float32", "float64", "float16"])
def test_stochastic_rounding_has_no_bias(source):
    x = np.full(100_000, 1 + 1 / 32, source)
    y = lowprec.cast(x, "float8_e4m3fn", rounding="stochastic", seed=0).astype(np.float64)
    assert set(np.unique(y)) == {1, 1.125}
    assert np.mean(y > 1) == pytest.approx(0.25, abs=0.005)


def test_noise_depends_only_on_the_seed_and_the_position():
    x = normal(300, 200).astype(np.float16)

    def rounded(x, seed):
        return lowprec.cast(x, "float8_e5m2", rounding="stochastic", seed=seed).tobytes()

    expected = rounded(x, 7)
    for same in x, x.astype(np.float32), x.astype(np.float64), np.asfortranarray(x):
        assert rounded(same, np.int8(7)) == expected
    assert rounded(x, 8) != expected
    assert rounded(x, None) != rounded(x, None)
    first, second = np.random.default_rng(1), np.random.default_rng(1)
    assert rounded(x, first) == rounded(x, second) != rounded(x, first)


@pytest.mark.parametrize("source", ["float32", "float64", "bfloat16"])
def test_any_layout(source):
    x = normal(5, 6, 7).astype(source)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1)
    broadcast = np.broadcast_to(x[0, 0], (3, 7))
    for each in x.T, x[::-1, 1::2], x[:0], x[0, 0, 0, ...], broadcast, unaligned:
        y = lowprec.cast(each, ml_dtypes.float8_e4m3fn)
        assert y.shape == each.shape
        assert_same_values(y, each.astype("float8_e4m3fn"))
    swapped = x.byteswap().view(x.dtype.newbyteorder())
    assert_same_values(lowprec.cast(swapped, np.float32), x)


def test_numbers_and_lists():
    assert lowprec.cast(0.1, "bfloat16").shape == ()
    assert float(lowprec.cast(0.1, "bfloat16")) == 0.10009765625
    assert lowprec.cast([[1, 7], [0, -5]], "float4_e2m1fn").tolist() == [[1, 6], [0, -4]]
    assert lowprec.cast([True, False], np.dtype(np.float16)).tolist() == [1, 0]


def test_out_may_have_any_strides_and_overlap_the_input():
    x = normal(10_000)
    for name in "bfloat16", "float64":
        for out in np.empty(10_000, name), np.empty(20_000, name)[::2]:
            assert lowprec.cast(x, name, out=out) is out
            assert_same_values(out, x.astype(name))
    expected = lowprec.cast(x[:-1], "tfloat32")
    assert_same_values(lowprec.cast(x[:-1], "tfloat32", out=x[1:]), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1j]}, TypeError, "real numbers"),
        ({"x": np.zeros(1, ml_dtypes.complex32)}, TypeError, "real numbers"),
        ({"x": ["1"]}, TypeError, "real numbers"),
        ({"x": None}, TypeError, "real numbers"),
        ({"dtype": np.int8}, TypeError, "cannot cast to int8"),
        ({"dtype": "fp9"}, TypeError, "fp9"),
        ({"x": [2**53 + 1], "dtype": "float64", "rounding": "upward"}, ValueError, "default"),
        ({"rounding": "up"}, ValueError, "rounding must be one of 'nearest_even', .* not 'up'"),
        ({"overflow": "clip"}, ValueError, "overflow must be one of"),
        ({"rounding": "stochastic", "seed": -1}, ValueError, "seed"),
        ({"rounding": "stochastic", "seed": 0.5}, TypeError, "integer"),
        ({"out": [0]}, TypeError, "NumPy array"),
        ({"out": np.zeros(1, "bfloat16")}, TypeError, "float16"),
        ({"out": np.zeros(2, "float16")}, ValueError, "shape"),
        ({"out": np.frombuffer(b"00", "float16")}, ValueError, "read-only"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        lowprec.cast(**{"x": [1.0], "dtype": "float16", **changes})
