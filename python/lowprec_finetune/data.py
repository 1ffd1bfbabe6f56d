"""Tokenizes a file as it reads it, and cuts it into sequences that fit the context."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowprec_finetune.formats import open_data
from lowprec_finetune.records import RecordReader
from lowprec_finetune.terminal import Refused
from lowprec_finetune.text_file import TextFile
from lowprec_finetune.tokens import Encoder, Sample

MIN_CONTEXT = 8
TOKEN_BYTES = 4


class TokenStore:
    """Tokens on the disk, in a file without a name, so that not even a kill leaves it behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.size = self.labels = 0

    def append(self, sample: Sample) -> None:
        self.file.write(sample.packed())
        self.size += len(sample)
        self.labels += sample.labels()

    def read(self, start: int, end: int) -> Sample:
        self.file.flush()
        content = os.pread(self.file.fileno(), TOKEN_BYTES * (end - start), TOKEN_BYTES * start)
        return Sample.unpacked(content)


@dataclass
class Corpus:
    """A text is one record of one long sample."""

    path: Path
    is_text: bool
    store: TokenStore
    spans: NDArray[np.int64]  # a row for each sample: its record, its start and its end
    form: str  # in words
    start: list[int]  # the tokens that the tokenizer puts before every text
    mapped: Collection[str] = ()  # the keys that --column has renamed, in lower case

    def summary(self) -> str:
        tokens = self.store.size
        labels = tokens - 1 if self.is_text else self.store.labels
        return f"Read {self.path}: {self.form}. Of {tokens:,} tokens, {labels:,} count in the loss."

    def first(self) -> Sample:
        _, start, end = self.spans[0]
        return self.store.read(start, min(end, start + 48) if self.is_text else end)

    def lengths(self) -> NDArray[np.int64]:
        return self.spans[:, 2] - self.spans[:, 1]

    def split_at_the_end(self) -> tuple["Corpus", "Corpus"]:
        """Its first nine tenths, and the rest."""
        if self.is_text:
            cut = self.store.size * 9 // 10
            parts = np.array([[0, 0, cut]]), np.array([[0, cut, self.store.size]])
        else:
            is_early = self.spans[:, 0] < (self.spans[-1, 0] + 1) * 9 // 10
            parts = self.spans[is_early], self.spans[~is_early]
        return replace(self, spans=parts[0]), replace(self, spans=parts[1])

    def sequences(self, context: int, is_alone: bool = True) -> Iterator[tuple[int, Sample]]:
        """Each with the number of its record. A window of a text is a record of its own. Among
        other files, a text that is too short for a window is one short sample."""
        if self.is_text and (length := self.lengths()[0]) + len(self.start) >= context:
            yield from enumerate(self.windows(context))
        elif self.is_text and is_alone:
            raise Refused(
                f"{self.path} leaves {length} tokens for training or for validation, "
                f"which is less than a --context of {context}"
            )
        else:
            for record, start, end in self.spans:
                sample = self.store.read(start, end)
                pieces = self.pieces(sample.after(self.start) if self.is_text else sample, context)
                yield from ((record, each) for each in pieces if each.labels())

    def windows(self, context: int) -> Iterator[Sample]:
        ((_, start, end),) = self.spans
        while True:
            read = self.store.read(start, min(start + context, end))
            if len(window := read.after(self.start)[:context]) < context:
                return
            yield window
            start += context - (0 if read.starts_with(self.start) else len(self.start))

    def pieces(self, sample: Sample, context: int) -> list[Sample]:
        """A long record is cut from its end, so that its answer keeps the most of its question. The
        pieces overlap by a token, so that no label is lost."""
        later = []
        while len(sample) > context:
            cut = len(sample) - context + len(self.start)
            piece = sample[cut:]
            if self.start:  # after which the token of the overlap would be a label twice
                piece = Sample.of(piece.tokens, np.append(0, piece.counts[1:])).after(self.start)
            later.append(piece)
            sample = sample[: cut + 1]
        return [sample, *reversed(later)]


def read_text(encoder: Encoder, path: Path, lines: Iterable[str]) -> Corpus:
    store = TokenStore()
    for piece in encoder.of_text(lines):
        store.append(piece)
    return Corpus(path, True, store, np.array([[0, 0, store.size]]), "plain text", encoder.start)


def read_corpus(
    encoder: Encoder,
    path: Path,
    is_plain_text: bool = False,
    keys_to_ignore: Sequence[str] = (),
    columns: Mapping[str, str] = {},
) -> Corpus:
    """`columns` has our key for each of the file's own."""
    found = open_data(path, is_plain_text, columns)
    if isinstance(found, TextFile):
        return read_text(encoder, path, found.lines)
    file_format, records = found
    reader, store, spans = RecordReader([*keys_to_ignore], {**columns}), TokenStore(), array("q")
    for place, record in records:
        try:
            example = reader.read(record)
            for sample in encoder.of_example(example) if example else []:
                spans.extend([reader.forms.total() - 1, store.size, store.size + len(sample)])
                store.append(sample)
        except (Refused, ValueError, RecursionError) as fault:
            raise Refused(f"{path}, {place}: {fault}") from None
    if not spans:
        raise Refused(f"{path} has no record with an answer to learn from")
    form = f"{file_format}, {reader.summary()}"
    return Corpus(
        path, False, store, np.reshape(spans, (-1, 3)), form, encoder.start, reader.mapped
    )
