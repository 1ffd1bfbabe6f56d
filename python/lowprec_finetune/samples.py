"""Divides the data into training and validation, and writes both for samples.hpp."""

import argparse
import zlib
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowprec_finetune.data import MIN_CONTEXT, TOKEN_BYTES, Corpus
from lowprec_finetune.terminal import Refused, say
from lowprec_finetune.tokens import Sample

# To hold out more would tell the best model no better, and would delay the first step.
ENOUGH_TOKENS, ENOUGH_RECORDS = 2048, 8
# The model reads a sample's first `inputs` tokens, as no later one affects the loss.
FIELDS = ["start", "inputs", "labels", "length", "record", "checksum"]
Index = NDArray[np.void]  # a row of those fields for each sample


def choose_lengths(
    asked: int | None, parts: list[list[Corpus]], shape: dict[str, Any]
) -> tuple[int, int]:
    """The most tokens in a window of a text, and in a piece of a record. Each of the `parts` of the
    data should have room for a whole window."""
    if shape["learns_positions"] and (asked or 0) > shape["max_positions"]:
        raise Refused(f"--context passes the model's n_positions of {shape['max_positions']}")
    texts = ([each.lengths()[0] for each in part if each.is_text] for part in parts)
    window = min([256, *(max(each) for each in texts if each)])
    records = [each.lengths() for part in parts for each in part if not each.is_text]
    piece = min(2048, max((each.max(initial=0) for each in records), default=0))
    window, piece = (
        asked or min(max(int(each), MIN_CONTEXT), shape["max_positions"])
        for each in (window, piece)
    )
    if count := sum((each > piece).sum() for each in records):
        say(f"{count} records are longer than --context {piece}, and are split.")
    return window, piece


def split_at_random(index: Index, seed: int) -> tuple[Index, Index]:
    """Holds out whole records: a tenth of them, or fewer if those are enough."""
    _, records = np.unique(index["record"], return_inverse=True)
    sizes = np.bincount(records, index["length"])
    # NumPy promises that this generator's numbers never change, and a resumed run relies on that.
    order = np.random.RandomState(divmod(seed, 2**32)).permutation(len(sizes))
    enough = max(int(np.searchsorted(sizes[order].cumsum(), ENOUGH_TOKENS)) + 1, ENOUGH_RECORDS)
    count = min(-(-len(order) // 10), enough)
    is_held_out = np.isin(records, order[:count])
    return index[~is_held_out], index[is_held_out]


def checksum(index: Index) -> int:
    return zlib.crc32(index["checksum"].tobytes())


class Samples:
    def __init__(
        self,
        flags: argparse.Namespace,
        seed: int,
        data: list[Corpus],
        validation: list[Corpus],
        shape: dict[str, Any],
        folder: Path,
    ) -> None:
        self.paths = {name: folder / name for name in ("tokens", "training", "validation")}
        self.paths["tokens"].touch()
        self.occurs = np.zeros(shape["vocabulary"], bool)  # for each token
        early, late = data, validation
        if not validation:
            early, late = map(list, zip(*map(Corpus.split_at_the_end, data), strict=True))
        self.window, self.piece = choose_lengths(flags.context, [early, late], shape)
        if validation or flags.split == "end":
            self.training, self.validation = self.write(early), self.write(late)
        else:
            self.training, self.validation = split_at_random(self.write(data), seed)
        if not (len(self.training) and len(self.validation)):
            raise Refused(
                f"{data[0].path} has too little to hold some of it out; give it more, "
                "or give --validation"
            )
        for name, index in (("training", self.training), ("validation", self.validation)):
            np.column_stack([index[key] for key in FIELDS[:3]]).tofile(self.paths[name])
        self.context = int(max(self.training["length"].max(), self.validation["length"].max()))

    def write(self, corpora: list[Corpus]) -> Index:
        rows = array("q")
        with self.paths["tokens"].open("ab") as file:
            for number, corpus in enumerate(corpora):
                context = self.window if corpus.is_text else self.piece
                for record, sample in corpus.sequences(context, is_alone=len(corpora) == 1):
                    if (token := sample.tokens.max()) >= len(self.occurs):
                        raise Refused(
                            f"the tokenizer gives token {token}, past the model's vocab_size"
                        )
                    self.occurs[sample.tokens] = True
                    content, start = sample.packed(), file.tell() // TOKEN_BYTES
                    rows.extend([start, sample.counts.nonzero()[0][-1], sample.labels()])
                    rows.extend([len(sample), number << 40 | record, zlib.crc32(content)])
                    file.write(content)
        return np.frombuffer(rows, [(key, np.int64) for key in FIELDS])

    def held_out(self, count: int) -> list[Sample]:
        """The first sample of that many records."""
        _, firsts = np.unique(self.validation["record"], return_index=True)
        with self.paths["tokens"].open("rb") as file:
            found = []
            for row in self.validation[firsts[:count]]:
                file.seek(TOKEN_BYTES * row["start"])
                found.append(Sample.unpacked(file.read(TOKEN_BYTES * row["length"])))
        return found

    def summary(self) -> str:
        return (
            f"{len(self.training):,} samples to train on and {len(self.validation):,} to validate, "
            f"of up to {self.context:,} tokens. In training, "
            f"{self.training['labels'].sum():,} tokens count in the loss."
        )
