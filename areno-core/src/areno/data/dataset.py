"""A dataset's rows as batches of tokenised examples."""

import heapq
import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from areno.base.errors import ArenoError
from areno.chat.chat import TooLong
from areno.data.examples import Encoder, Example
from areno.data.scan import Fault, Scan, refuse_many

# This many rows, evenly spaced over the dataset, are tokenised before the model loads.
PROBED_ROWS, _PROBED_VIDEOS = 256, 16  # a video may take seconds to decode
# If any of them is skipped, a dataset of up to this many rows is tokenised whole, to count those.
_COUNTED_ROWS = 5000

Position = tuple[int, int]  # an epoch, and the rows taken from it
Batch = tuple[list[Example], Position]  # with the position after it


class Dataset:
    """A selection of rows, tokenised lazily. Rows that are faulty or too long are skipped."""

    def __init__(
        self,
        name: str,
        scan: Scan,
        indices: Sequence[int],
        encoder: Encoder,
        notice: Callable[[str], None],
    ) -> None:
        self.name, self.encoder = name, encoder
        self.too_long: set[int] = set()
        self.faults = scan.faults_among(indices)
        self._scan, self.indices, self._notice = scan, indices, notice
        self._copies = None if isinstance(indices, range) else Counter(indices)
        self.is_counted = True  # or else `usable_rows` is an estimate from the probed rows
        self.usable_rows, self.long_rows = len(self), 0
        self._reported: set[str] = set()  # the notes and causes that the user knows of

    def __len__(self) -> int:
        """Counts the rows that are not yet known to be too long or faulty."""
        skipped = self.too_long | self.faults.keys()
        return len(self.indices) - sum(self._copies[i] if self._copies else 1 for i in skipped)

    @property
    def questions(self) -> list[int]:
        """Returns a hash of each row's prompt, to find rows that two splits share."""
        return [*filter(None, map(self._scan.questions.__getitem__, self.indices))]

    @property
    def first_long_place(self) -> str:
        return self._scan.rows.place(min(self.too_long))

    @property
    def about_images(self) -> str:
        """Says how much of the first row that is too long is images, if any of it is."""
        try:
            return self.encoder(self._scan.rows, min(self.too_long)).about_images
        except TooLong as error:
            return f" {error}" if self.encoder.chat.image_reader else ""

    def probe(
        self, check: Callable[[list[Example]], list[str | None]], every_row: bool = False
    ) -> list[Example]:
        """Encodes a sample of the rows, and raises if many are faulty. The result includes rows
        that are too long. `check` returns a further fault, or None, for each example."""
        sound = [index for index in self.indices if index not in self.faults]
        decodes = self._scan.has_videos and "video" in self.encoder.chat.visual_kinds
        probed, counted = (_PROBED_VIDEOS, 0) if decodes else (PROBED_ROWS, _COUNTED_ROWS)
        every_row = every_row or len(sound) <= 2 * probed
        spaced = sound if every_row else sound[:: -(-len(sound) // probed)]
        unusual = (index for index in self._scan.unusual if index in (self._copies or self.indices))
        examples = [*filter(None, map(self._encoded, sorted({*spaced, *unusual})))]
        for example, cause in zip(examples, check(examples), strict=True):
            if cause:
                self.faults[example.index] = Fault(example.place, cause)
        refuse_many(self.name, [self.faults[i] for i in spaced if i in self.faults], len(spaced))
        examples = [example for example in examples if example.index not in self.faults]
        fitting = self.fitting(examples)
        # A sample would miss the few long rows of a big file, so try the largest until one fits.
        for index in heapq.nlargest(probed, sound, self._scan.sizes.__getitem__):
            if index not in self.too_long and (one := self._encoded(index)) and self._fits(one):
                break
        if self.too_long and len(spaced) < len(sound) <= counted:
            rest = filter(self._fits, filter(None, map(self._encoded, {*sound} - {*spaced})))
            spaced, one_more = sound, [*deque(rest, maxlen=1)]
            if not fitting:
                examples += (fitting := one_more)
        self._count_skipped(sound, spaced)
        if not fitting:
            raise ArenoError(
                f"Every row {'' if len(spaced) == len(sound) else 'tried '}of "
                f"{self.name} is longer than {self.encoder.limit} tokens. Raise "
                f"{self.encoder.limit_flag}, or shorten them."
                + (f" One is {self.first_long_place}.{self.about_images}" if self.too_long else "")
            )
        self._reported |= {note for example in examples for note in example.notes}
        self._reported |= {fault.cause for fault in self.faults.values()}
        return examples

    def _count_skipped(self, sound: Sequence[int], tried: Sequence[int]) -> None:
        self.is_counted, scale = len(tried) == len(sound), len(sound) / len(tried)
        estimate = round(scale * sum(index in self.too_long for index in tried))
        self.long_rows = max(estimate, len(self.too_long))
        skipped = round(scale * sum(index in self.faults for index in tried))
        self.usable_rows = max(1, len(sound) - self.long_rows - skipped)

    def fitting(self, examples: Iterable[Example]) -> list[Example]:
        # A row is never truncated, because that could remove every token there is to train.
        return [example for example in examples if self._fits(example)]

    def batches(
        self, size: int, seed: int | None, epochs: int | None, start: Position = (0, 0)
    ) -> Iterator[Batch]:
        """Yields each batch and the position after it. An epoch's last batch may be short."""
        shuffler = random.Random(seed)
        for epoch in range(epochs) if epochs else itertools.count():
            if not len(self):
                return
            order = list(self.indices)
            if seed is not None:
                shuffler.shuffle(order)
            if epoch < start[0]:
                continue
            batch: list[Example] = []
            for taken in range(start[1] if epoch == start[0] else 0, len(order)):
                batch += self._usable(order[taken])
                if len(batch) == size or (batch and taken + 1 == len(order)):
                    yield batch, (epoch, taken + 1)
                    batch = []

    def _fits(self, example: Example) -> bool:
        if example.length > self.encoder.limit:
            self.too_long.add(example.index)
        return example.index not in self.too_long

    def _encoded(self, index: int) -> Example | None:
        try:
            return self.encoder(self._scan.rows, index)
        except TooLong:
            self.too_long.add(index)
            return None
        except ArenoError as error:
            self.faults[index] = Fault.of(error, self._scan.rows.place(index))
            return None

    def _usable(self, index: int) -> list[Example]:
        if index in self.too_long or index in self.faults:
            return []
        if (example := self._encoded(index)) is None or not self._fits(example):
            if fault := self.faults.get(index):
                self._report(fault.cause, f"Warning: skipping {fault}")
            elif not self.long_rows:
                place, flag = self._scan.rows.place(index), self.encoder.limit_flag
                self._report(flag, f"Warning: skipping {place}, which is too long for {flag}.")
            return []
        for note in example.notes:
            self._report(note, f"{note} (first in {example.place}).")
        return [example]

    def _report(self, kind: str, text: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            self._notice(text)

    def examples_at(self, indices: Iterable[int]) -> Iterator[Example]:
        """Yields the example of each row that can be trained on."""
        for index in indices:
            if index not in (self._copies or self.indices):
                raise ArenoError(f"The row {index!r} is none of those that the run trains on.")
            yield from self._usable(index)

    def rearranged(self, batches: Iterator[Batch], indices: Sequence[int]) -> Iterator[Batch]:
        """Yields `batches` with the rows at `indices` in place of their first examples."""
        examples = self.examples_at(indices)
        for batch, position in batches:
            yield [next(examples, example) for example in batch], position


class BatchQueue:
    """Batches in order, with look-ahead for asynchronous rollout."""

    def __init__(
        self, batches: Iterator[Batch], start: Position, traded: Sequence[int] = ()
    ) -> None:
        self.position = start  # moved by `take`, and never by `peek`
        self.latest: list[Example] = []  # the batch that was taken last
        # The indices of the next rows, if `trade` has reordered them. A checkpoint stores these.
        self.traded = [*traded]
        self._batches = batches
        self._ahead: list[Batch] = []

    def __bool__(self) -> bool:
        return bool(self.peek(1))

    def peek(self, count: int) -> list[Batch]:
        self._ahead += itertools.islice(self._batches, max(0, count - len(self._ahead)))
        return self._ahead[:count]

    def take(self) -> list[Example]:
        """Returns the next batch, or an empty list once the data has run out."""
        if not self:
            return []
        self.latest, self.position = self._ahead.pop(0)
        self.traded = self.traded[len(self.latest) :]
        return self.latest

    def trade(self, index: int, later: list[Example], its_index: int) -> None:
        """Swaps an example of the latest batch with one of a batch to come."""
        self.latest[index], later[its_index] = later[its_index], self.latest[index]
        coming = [example.index for batch, _ in self._ahead for example in batch]
        self.traded = coming + self.traded[len(coming) :]
