"""The scheduler admits samples, gives them pages, sets them aside when pages run out, and plans each step.

It knows nothing of models or devices.
"""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nemo_rl.generation.engines.builtin.pages import NO_PAGE, PagePool
from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.kernels.paged_attention import PAGE_SIZE


@dataclass(frozen=True)
class Limits:
    """
    Attributes:
        windows: the sliding window of each group of layers, or None. Every group has a page table of its own.
        max_batch_size: the most samples that decode at once.
        prefill_tokens: the tokens that one prefill reads. It reads more only to finish an image.
        burst: the decode steps between two looks at their results.
        prefix_caching: whether pages can be found again by their tokens.
    """

    windows: tuple[int | None, ...]
    max_batch_size: int
    prefill_tokens: int
    burst: int
    prefix_caching: bool = True

    def pages_for(self, length: int, longest_image: int = 0) -> list[int]:
        """The most pages that a sample of `length` tokens ever holds in each group."""
        step, whole = max(self.prefill_tokens + longest_image, self.burst), _pages(length)
        return [min(whole, _pages(window - 1 + step) + 1) if window else whole for window in self.windows]


@dataclass(frozen=True)
class Chunk:
    """A span of a sample's tokens for a prefill to read.

    If it reaches the sample's end, then `drawing` has the sample and those that share its context. They all draw their
    next token from its last logits.
    """

    sample: Sample
    span: range
    drawing: Sequence[Sample]


@dataclass(frozen=True)
class Prefill:
    """One forward pass over chunks. After it, each of `copies` copies a page that is partly full to another."""

    chunks: Sequence[Chunk]
    copies: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Decode:
    """Some steps that each read every sample's newest token. Samples whose pages start alike are neighbours."""

    samples: Sequence[Sample]
    steps: int


class Scheduler:
    """First come, first served. Call `schedule`, extend the samples that the step drew for, and then call `finish`.

    Every sample ends, provided that the pool can hold it alone: the oldest is never set aside.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.waiting: deque[Sample] = deque()  # only the first may hold pages, while its prompt is being read
        self.running: list[Sample] = []
        self._refits = 0

    def fits(self, sample: Sample) -> bool:
        """Whether the pool could hold the sample at its longest. Its last token is never read."""
        length = len(sample.tokens) + sample.remaining - 1
        return sum(self.limits.pages_for(length, _longest_image(sample))) <= self.pool.size

    def add(self, sample: Sample) -> None:
        self.waiting.append(sample)

    def abort(self, ids: Iterable[int]) -> None:
        ids = set(ids)
        for sample in (*self.running, *self.waiting):
            if sample.job.id in ids:
                self._release(sample)
        self.running = [sample for sample in self.running if sample.job.id not in ids]
        self.waiting = deque(sample for sample in self.waiting if sample.job.id not in ids)

    def weights_changed(self, recompute: bool) -> None:
        """Let no sample that is admitted from now on read older weights' pages. The running ones keep theirs, unless
        `recompute` has them read again."""
        self._refits += 1
        self._restart_prefill()
        while recompute and self.running:
            self._set_aside_youngest()
        self.pool.forget()

    def schedule(self) -> Prefill | Decode:
        """The next step. Prefills come first, so that decoding runs with a full batch."""
        prefill = self._prefill()
        return prefill if prefill.chunks else self._decode()

    def finish(self, step: Prefill | Decode) -> None:
        """Take note of what the step has cached, and free the pages that no one will read again."""
        if isinstance(step, Decode):
            for sample in step.samples:
                self._mark_cached(sample, len(sample.tokens) - 1)
            samples = step.samples
        else:
            samples = [sample for chunk in step.chunks for sample in chunk.drawing or [chunk.sample]]
        for sample in samples:
            if sample.done:
                self._release(sample)
            else:
                self._slide_windows(sample)
        self.running = [sample for sample in self.running if not sample.done]

    def _prefill(self) -> Prefill:
        chunks, copies, budget = [], [], self.limits.prefill_tokens
        while budget > 0 and self.waiting and len(self.running) < self.limits.max_batch_size:
            sample = self.waiting[0]
            if not (sample.pages or self._admit(sample)):
                break
            end = min(len(sample.tokens), sample.cached + budget)
            end = max([end, *(image.stop for image in _images(sample) if image.start < end)])
            span, budget = range(sample.cached, end), budget - (end - sample.cached)
            self._grow(sample, end)
            # A pass writes a layer's keys before it reads any, so later chunks of this pass can use these pages.
            self._mark_cached(sample, end)
            first = len(self.running)
            if end == len(sample.tokens):
                self.running.append(self.waiting.popleft())
                copies += self._fork(sample)
            chunks.append(Chunk(sample, span, self.running[first:]))
        return Prefill(chunks, copies)

    def _admit(self, sample: Sample) -> bool:
        """Give the sample its longest cached prefix, if there is room for the rest of it. Nothing decodes until it has
        been read, so that room stays."""
        if sample.hashes[:1] != (version := [_hash(repr((sample.job.version, self._refits)).encode())]):
            sample.hashes = version
        self._take_cached_prefix(sample)
        new = _pages(len(sample.tokens)) - sample.cached // PAGE_SIZE
        peaks = self.limits.pages_for(len(sample.tokens), _longest_image(sample))
        if self.running and not self._has_room(sum(min(new, peak) for peak in peaks)):
            self._release(sample)
        return bool(sample.pages)

    def _has_room(self, pages: int) -> bool:
        """Whether these can be spared with a page left over for each sample, which would else soon be set aside."""
        return pages + (len(self.running) + 1) * len(self.limits.windows) <= self.pool.free

    def _take_cached_prefix(self, sample: Sample) -> None:
        """The last token is always left to be read, since its logits are needed."""
        most = (len(sample.tokens) - 1) // PAGE_SIZE
        _extend_hashes(sample, most)
        found = [
            [self.pool.find((group, key)) for key in sample.hashes[1 : most + 1]]
            for group in range(len(self.limits.windows))
        ]
        count, runs = 0, [0] * len(found)  # `runs` counts the pages that each group has in a row, up to the current one
        for number, pages in enumerate(zip(*found, strict=True), 1):
            runs = [run + 1 if page else 0 for run, page in zip(runs, pages, strict=True)]
            needed = (number - _behind(number * PAGE_SIZE, window) for window in self.limits.windows)
            in_image = any(image.start < number * PAGE_SIZE < image.stop for image in _images(sample))
            if not in_image and all(run >= own for run, own in zip(runs, needed, strict=True)):
                count = number
        sample.cached, sample.pages = count * PAGE_SIZE, []
        for pages, window in zip(found, self.limits.windows, strict=True):
            behind = _behind(sample.cached, window)
            sample.pages.append([NO_PAGE] * behind + pages[behind:count])
            self.pool.share(sample.pages[-1])

    def _fork(self, parent: Sample) -> list[tuple[int, int]]:
        """Start the samples next in line that have the parent's context. They share its full pages, and each gets a
        copy of the last if that is partly full. Returns those copies."""
        copies, full = [], parent.cached // PAGE_SIZE
        while (
            self.waiting
            and len(self.running) < self.limits.max_batch_size
            and self._has_room(len(self.limits.windows))
            and self.waiting[0].has_context_of(parent)
        ):
            self.running.append(child := self.waiting.popleft())
            child.cached, child.hashes = parent.cached, list(parent.hashes)
            child.pages = [pages[:full] for pages in parent.pages]
            for pages in child.pages:
                self.pool.share(pages)
            self._grow(child, child.cached)
            copies += [(a[full], b[full]) for a, b in zip(parent.pages, child.pages, strict=True) if len(b) > full]
        return copies

    def _decode(self) -> Decode:
        steps, seated = min(self.limits.burst, max(sample.remaining for sample in self.running)), 0
        while seated < len(self.running):
            sample = self.running[seated]
            end = sample.cached + min(steps, sample.remaining)
            if (_pages(end) - len(sample.pages[0])) * len(sample.pages) <= self.pool.free:
                self._grow(sample, end)
                seated += 1
            else:
                self._set_aside_youngest()
        return Decode(sorted(self.running, key=lambda sample: sample.pages), steps)

    def _set_aside_youngest(self) -> None:
        """It keeps its tokens, and is read again later, as far as its pages have been overwritten by then."""
        self._release(sample := self.running.pop())
        self.waiting.appendleft(sample)

    def _restart_prefill(self) -> None:
        if self.waiting:
            self._release(self.waiting[0])

    def _grow(self, sample: Sample, length: int) -> None:
        for pages in sample.pages:
            pages += [self.pool.allocate() for _ in range(_pages(length) - len(pages))]

    def _mark_cached(self, sample: Sample, length: int) -> None:
        """Publish the pages that have become full."""
        filled, sample.cached = range(sample.cached // PAGE_SIZE, length // PAGE_SIZE), length
        if filled and self.limits.prefix_caching:
            _extend_hashes(sample, filled.stop)
            for group, pages in enumerate(sample.pages):
                for number in filled:
                    self.pool.publish(pages[number], (group, sample.hashes[number + 1]))

    def _slide_windows(self, sample: Sample) -> None:
        for pages, window in zip(sample.pages, self.limits.windows, strict=True):
            number = _behind(sample.cached, window) - 1
            while number >= 0 and pages[number]:
                self.pool.release([pages[number]])
                pages[number], number = NO_PAGE, number - 1

    def _release(self, sample: Sample) -> None:
        """Last pages first, so that a prefix outlasts what follows it."""
        self.pool.release(page for pages in reversed(list(zip(*sample.pages, strict=True))) for page in pages)
        sample.pages, sample.cached = [], 0


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _behind(index: int, window: int | None) -> int:
    """How many pages lie wholly before the window of the token at `index`."""
    return max(0, index + 1 - window) // PAGE_SIZE if window else 0


def _images(sample: Sample) -> list[range]:
    """An image's tokens may attend both ways, so it is read in one pass and found in the cache only whole."""
    return [range(image.places[0], image.places[-1] + 1) for image in sample.images]


def _longest_image(sample: Sample) -> int:
    return max(map(len, _images(sample)), default=0)


def _extend_hashes(sample: Sample, pages: int) -> None:
    """Different images have the same token ids, so the page on which an image begins also takes in its digest."""
    for number in range(len(sample.hashes) - 1, pages):
        tokens = array("q", sample.tokens[number * PAGE_SIZE : (number + 1) * PAGE_SIZE]).tobytes()
        images = "".join(own.digest for own in sample.job.pictures if own.places[0] // PAGE_SIZE == number)
        sample.hashes.append(_hash(sample.hashes[-1] + tokens + images.encode()))


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
