"""The products that can be asked for, by the names that shapes.hpp reads."""

import argparse
import itertools
import math
import random
import re

PASSES = ("forward", "data", "weights")
MOST_ELEMENTS = 2**31


def gemm(text: str) -> list[str]:
    """MxNxK, with B transposed as a layer's weights are, or with nn, nt, tn or tt after it."""
    found = re.fullmatch(r"(\d{1,10})x(\d{1,10})x(\d{1,10})[ ,]?([nt]{2})?", text, re.ASCII)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 16x4096x4096 or 16x4096x4096,nn")
    m, n, k = map(int, found.groups()[:3])
    check_sizes(text, m * k, k * n, m * n)
    return [f"gemm {m}x{n}x{k} {found[4] or 'nt'}"]


def conv(text: str) -> list[str]:
    """NxHxWxC,FILTERS,SIDE, and optionally ,STRIDE,PADDING,GROUPS: all three passes."""
    if not re.fullmatch(r"\d{1,10}(x\d{1,10}){3}(,\d{1,10}){2,5}", text, re.ASCII):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 8x56x56x64,64,3 or 8x56x56x64,64,3,1,1,1"
        )
    given = [int(number) for number in re.split("[x,]", text)]
    n, h, w, c, k, r, s, p, g = given + [1, 0, 1][len(given) - 6 :]
    if min(s, g) < 1 or c % g or k % g or r > min(h, w) + 2 * p:
        raise argparse.ArgumentTypeError(
            f"in {text!r}, the stride, the groups or the filter do not fit"
        )
    positions = math.prod((side + 2 * p - r) // s + 1 for side in (h, w))
    check_sizes(text, n * h * w * c, k * r * r * c // g, n * positions * k)
    return [f"conv {n}x{h}x{w}x{c} k{k} r{r} s{s} p{p} g{g} {each}" for each in PASSES]


def check_sizes(text: str, *sizes: int) -> None:
    if not all(0 < size < MOST_ELEMENTS for size in sizes):
        raise argparse.ArgumentTypeError(
            f"each array of {text!r} must have from 1 to 2^31 - 1 elements"
        )


def resnet50() -> list[str]:
    """Each shape of convolution in ResNet-50, over 8 images."""
    layers = ["8x224x224x3,64,7,2,3"]
    side, channels = 56, 64
    for width in (64, 128, 256, 512):
        stride = 1 if width == 64 else 2
        before, after = f"8x{side}x{side}", f"8x{side // stride}x{side // stride}"
        layers += [
            f"{before}x{channels},{width},1",
            f"{before}x{width},{width},3,{stride},1",
            f"{before}x{channels},{4 * width},1,{stride}",
            f"{after}x{width},{4 * width},1",
            f"{after}x{4 * width},{width},1",
            f"{after}x{width},{width},3,1,1",
        ]
        side, channels = side // stride, 4 * width
    return layers


def sweep() -> list[str]:
    """The corners of all sizes from 1 to 4096, and odd ones between, in every transposition."""
    draw = random.Random(0)
    sizes = list(itertools.product((1, 16, 256, 4096), repeat=3))
    for _ in range(36):
        m, n, k = (int(2 ** draw.uniform(1, 12)) | 1 for _ in range(3))
        sizes.append((m, n, k))
    orders = ("nn", "nt", "tn", "tt")
    gemms = [f"{m}x{n}x{k},{draw.choice(orders)}" for m, n, k in sizes]
    one_channel = ["64x28x28x1,32,3", "8x224x224x1,16,5,1,2"]
    depthwise = [
        "8x112x112x32,32,3,1,1,32",
        "8x56x56x144,144,3,2,1,144",
        "8x14x14x384,384,7,1,3,384",
    ]
    convs = resnet50() + one_channel + depthwise
    names = [name for text in gemms for name in gemm(text)] + [
        name for text in convs for name in conv(text)
    ]
    return list(dict.fromkeys(names))


def random_products(count: int, seed: int) -> list[str]:
    """GEMMs and convolutions in turn, so that there is no list of shapes to tune to."""
    draw = random.Random(seed)
    return [
        name
        for number in range(count)
        for name in (conv(random_conv(draw)) if number % 2 else gemm(random_gemm(draw)))
    ]


def between(draw: random.Random, least: int, most: int) -> int:
    """Each doubling is as likely as the next."""
    return round(least * math.pow(most / least, draw.random()))


def random_gemm(draw: random.Random) -> str:
    m, n, k = (between(draw, 1, 2048) for _ in range(3))
    if draw.random() < 0.5:  # a layer's product, whose weights can be in blocks
        return f"{m}x{n}x{64 * math.ceil(k / 64)},nt"
    return f"{m}x{n}x{k},{draw.choice(('nn', 'nt', 'tn', 'tt'))}"


def random_conv(draw: random.Random) -> str:
    """Dense, grouped or depthwise, with at most 2^30 multiplications."""
    groups, channels, filters = draw.choice(
        [
            (1, between(draw, 1, 512), between(draw, 4, 512)),
            (between(draw, 2, 32), *[draw.choice((4, 8, 16, 32))] * 2),
            (between(draw, 8, 512), 1, 1),
        ]
    )
    images, side = between(draw, 1, 16), between(draw, 7, 112)
    taps, stride = draw.choice((1, 3, 3, 5, 7)), draw.choice((1, 1, 2))
    if images * (side / stride * taps) ** 2 * groups * channels * filters > 2**30:
        return random_conv(draw)
    shape = f"{images}x{side}x{side}x{groups * channels}"
    return f"{shape},{groups * filters},{taps},{stride},{taps // 2},{groups}"
