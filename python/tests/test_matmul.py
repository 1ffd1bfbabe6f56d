"""lowprec.matmul, against NumPy's product of the same values in float64."""

import itertools
import typing

import numpy as np
import pytest

import lowprec
from lowprec._blocks import BlockFormat

TYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "int64"]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_is_product(c, a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    expected = a @ b
    assert (c.shape, c.dtype, np.isscalar(c)) == (expected.shape, "float32", np.isscalar(expected))
    assert np.all(abs(c - expected) <= (a.shape[-1] + 2) * 2.0**-24 * (abs(a) @ abs(b)))


@pytest.mark.parametrize(("left", "right"), list(itertools.product(TYPES, TYPES)))
def test_each_pair_of_types(left, right):
    a, b = normal(37, 70).astype(left), normal(70, 45).astype(right)
    assert_is_product(lowprec.matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((2, 3, 4, 5), (5, 6)),
        ((2, 4, 5), (5,)),
        ((5,), (2, 3, 5, 6)),
        ((4, 5), (2, 5, 6)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0, 4, 5), (1, 5, 3)),
    ],
)
def test_shapes_follow_numpy(left, right):
    a, b = normal(*left), normal(*right) + 1
    assert_is_product(lowprec.matmul(a, b), a, b)


def test_any_layout():
    x = normal(90, 90)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    layouts = [x.T, x[::-1, ::-1], np.broadcast_to(x[0], x.shape), x.astype(">f4"), unaligned]
    for a, b in itertools.product(layouts, layouts):
        assert_is_product(lowprec.matmul(a, b), a, b)
    assert lowprec.matmul([[1, 2]], [[3], [4.5]]).tolist() == [[12]]


@pytest.mark.parametrize("name", typing.get_args(BlockFormat))
def test_blocks_on_either_side(name):
    w = lowprec.quantize(normal(48, 160), name)
    columns = lowprec.quantize(normal(160, 20), name, direction="down_columns")
    for a, b in [
        (normal(160), w.T),
        (normal(2, 9, 160).astype("bfloat16"), w.T),
        (normal(30, 48).astype("float16"), w),
        (normal(0, 48), w),
        (normal(3, 0), lowprec.quantize(normal(4, 0), name).T),
        (w, normal(160)),
        (w.T, normal(2, 48, 7)),
        (w, columns),
        (normal(5, 3), lowprec.quantize(normal(2, 3, 8), name)),
    ]:
        assert_is_product(lowprec.matmul(a, b), a, b)


@pytest.mark.parametrize(("arithmetic", "limit"), [("block_int16", 1e-3), ("block_int8", 2e-2)])
def test_integers_have_their_documented_error(arithmetic, limit):
    a, plain = normal(256, 512), normal(512, 320)
    for b in plain, lowprec.quantize(plain.T, "mxfp4").T:
        exact = a.astype(np.float64) @ np.asarray(b)
        c = lowprec.matmul(a, b, arithmetic=arithmetic)
        error = np.linalg.norm(c - exact) / np.linalg.norm(exact)
        assert error < limit
        if lowprec.instruction_set().startswith(("avx2", "avx512_")) and b is plain:
            assert error > 1e-5, "the product did not take integers"


def test_the_result_is_rounded_once():
    a, b = normal(8, 300).astype("bfloat16"), normal(300, 9).astype("bfloat16")
    expected = lowprec.matmul(a, b).astype("bfloat16")
    np.testing.assert_array_equal(lowprec.matmul(a, b, dtype="bfloat16"), expected, strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": 1.0}, ValueError, "scalars"),
        ({"b": np.ones((4, 2))}, ValueError, r"\(2, 3\) and \(4, 2\)"),
        ({"a": np.ones((2, 2, 3)), "b": np.ones((3, 3, 2))}, ValueError, "broadcast"),
        ({"a": np.ones((2, 3), complex)}, TypeError, "real numbers"),
        ({"arithmetic": "int8"}, ValueError, "arithmetic must be one of"),
        ({"dtype": int}, TypeError, "cannot cast"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        lowprec.matmul(**{"a": np.ones((2, 3)), "b": np.ones((3, 2)), **changes})
