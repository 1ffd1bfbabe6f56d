"""The block formats, against their definitions written in NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import lowprec

# The element, the block's length and the scale.
FORMATS = {
    "mxfp8": ("float8_e4m3fn", 32, "float8_e8m0fnu"),
    "mxfp8_e5m2": ("float8_e5m2", 32, "float8_e8m0fnu"),
    "mxfp6_e2m3": ("float6_e2m3fn", 32, "float8_e8m0fnu"),
    "mxfp6_e3m2": ("float6_e3m2fn", 32, "float8_e8m0fnu"),
    "mxfp4": ("float4_e2m1fn", 32, "float8_e8m0fnu"),
    "nvfp4": ("float4_e2m1fn", 16, "float8_e4m3fn"),
    "int8_blocks": ("int8", 32, "bfloat16"),
    "fp8_blocks": ("float8_e4m3fn", 128, "float32"),
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def reference(x, name, direction):
    """Returns the scales and the decoded matrix."""
    element, length, scale = FORMATS[name]
    largest = np.float32(127 if element == "int8" else ml_dtypes.finfo(element).max)
    height = 1 if direction == "along_rows" else length
    width = 1 if direction == "down_columns" else length
    rows, columns = map(np.arange, x.shape)
    amax = np.maximum.reduceat(np.maximum.reduceat(abs(x), rows[::height]), columns[::width], 1)

    of_tensor = amax.max() / (largest * 448) if name == "nvfp4" else np.float32(1)
    if scale == "float8_e8m0fnu":
        scales = np.exp2(np.floor(np.log2(amax)) - np.floor(np.log2(largest)))
    else:
        scales = (amax / largest / of_tensor).astype(scale).astype(np.float32)
    of_each = scales[np.ix_(rows // height, columns // width)]
    values = np.clip(x / (of_each * of_tensor), -largest, largest)
    values = (np.rint(values) if element == "int8" else values).astype(element)
    return scales, values.astype(np.float32) * of_each * of_tensor


@pytest.mark.parametrize("direction", ["along_rows", "down_columns", "squares"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_follows_its_definition(name, direction):
    x = normal(150, 300) * np.geomspace(0.1, 10, 300, dtype=np.float32)
    blocks = lowprec.quantize(x, name, direction=direction)
    scales, decoded = reference(x, name, direction)
    assert blocks.shape == x.shape
    np.testing.assert_array_equal(blocks.scales.astype(np.float32), scales)
    np.testing.assert_array_equal(lowprec.dequantize(blocks), decoded, strict=True)


def test_blocks_from_a_file():
    values = np.array([[0x21, 0xF7] * 8], np.uint8)
    scales = np.array([[128]], np.uint8).view(ml_dtypes.float8_e8m0fnu)
    blocks = lowprec.BlockArray("mxfp4", values, scales)
    assert (blocks.shape, blocks.nbytes) == ((1, 32), 17)
    assert np.asarray(blocks).tolist() == [[1, 2, 12, -12] * 8]


def test_parts_that_are_strided_or_unaligned_are_copied():
    blocks = lowprec.quantize(normal(4, 256), "fp8_blocks")
    shifted = np.frombuffer(b"\0" + blocks.scales.tobytes(), np.float32, offset=1).reshape(4, 2)
    rebuilt = lowprec.BlockArray("fp8_blocks", np.asfortranarray(blocks.values), shifted)
    assert rebuilt.scales.flags.aligned
    np.testing.assert_array_equal(rebuilt, blocks)


def test_any_rank_type_and_layout():
    x = normal(2, 3, 40).astype(ml_dtypes.bfloat16)
    _, expected = reference(x.astype(np.float32).reshape(6, 40), "nvfp4", "along_rows")
    for same in x, np.asfortranarray(x.astype(np.float32)), x.astype(">f8"), x.tolist():
        blocks = lowprec.quantize(same, "nvfp4")
        np.testing.assert_array_equal(blocks, expected.reshape(x.shape))
    np.testing.assert_array_equal(blocks.T, expected.reshape(x.shape).T)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(blocks.T)).T, blocks)


@pytest.mark.parametrize("shape", [(0,), (0, 4), (4, 0), (4,)])
@pytest.mark.parametrize("direction", ["along_rows", "down_columns", "squares"])
def test_small_shapes(shape, direction):
    for name in FORMATS:
        blocks = lowprec.quantize(np.zeros(shape), name, direction=direction)
        np.testing.assert_array_equal(blocks, np.zeros(shape, np.float32), strict=True)


def test_doubles_are_rounded_once():
    assert np.asarray(lowprec.quantize([4, 2.5 + 1e-12], "mxfp4")).tolist() == [4, 3]


def test_fitted_scales_do_not_clamp():
    assert np.asarray(lowprec.quantize([7.9, 0], "mxfp4"))[0] == 6
    assert np.asarray(lowprec.quantize([7.9, 0], "mxfp4", scaling="fitted"))[0] == 8


def test_infinity_shows_in_its_own_block_only():
    x = np.ones(64)
    x[0] = np.inf
    np.testing.assert_array_equal(lowprec.quantize(x, "mxfp4"), [np.nan] * 32 + [1] * 32)


def test_stochastic_rounding_has_no_bias_and_repeats():
    x = np.tile([4, 2.25], 50_000)
    first, again, other = (
        np.asarray(lowprec.quantize(x, "mxfp4", rounding="stochastic", seed=seed))
        for seed in (0, 0, 1)
    )
    assert first[1::2].mean() == pytest.approx(2.25, abs=0.01)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": 1.0}, "at least one axis"),
        ({"x": np.ones((2, 3))}, "multiple of 2"),
        ({"x": np.ones(6), "format": "mxfp6_e2m3"}, "multiple of 4"),
        ({"format": "int4"}, "format must be one of 'mxfp8', "),
        ({"direction": "rows"}, "direction must be one of"),
        ({"scaling": "max"}, "scaling must be one of"),
        ({"rounding": "upward"}, "rounding must be one of"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        lowprec.quantize(**{"x": np.ones(4), "format": "mxfp4", **changes})


def test_parts_that_do_not_match():
    good = lowprec.quantize(normal(4, 64), "mxfp4")
    with pytest.raises(ValueError, match="shapes"):
        lowprec.BlockArray("mxfp4", good.values, good.scales.T)
    with pytest.raises(TypeError, match="scales of nvfp4 must be float8_e4m3fn"):
        lowprec.BlockArray("nvfp4", good.values, good.scales)
    with pytest.raises(ValueError, match="whole tensor"):
        lowprec.BlockArray("mxfp4", good.values, good.scales, tensor_scale=2)
    with pytest.raises(TypeError, match="BlockArray"):
        lowprec.dequantize(good.values)
