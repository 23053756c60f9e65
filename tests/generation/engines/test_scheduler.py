"""The page pool, the scheduler and the tables, with a stand-in for the model that records what each slot holds."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.batch import Image
from nemo_rl.generation.engine import Job
from nemo_rl.generation.engines.builtin import tables
from nemo_rl.generation.engines.builtin.pages import PagePool
from nemo_rl.generation.engines.builtin.sample import LocalPicture, Sample
from nemo_rl.generation.engines.builtin.scheduler import Decode, Limits, Scheduler
from nemo_rl.generation.interface import Sampling
from nemo_rl.kernels.paged_attention import PAGE_SIZE

STOP = 9


def job(number, prompt, new_tokens, version=0, image=None):
    """`image` is a file and the first and last of its places."""
    pictures = ()
    if image:
        places = tuple(range(image[1], image[2] + 1))
        pictures = (LocalPicture(image[0], places, {}, Image(image[0].encode(), places, None, None)),)
    return Job(number, list(prompt), number, new_tokens, Sampling(), [STOP], False, False, version, pictures)


class Simulation:
    """A slot holds all that its key depends on. Every key that a token attends to must be what its own sample wrote."""

    def __init__(self, pages, limits, stop_chance=0.0):
        self.scheduler, self.limits = Scheduler(PagePool(pages), limits), limits
        self.memory, self.weights, self.weights_of = {}, 0, {}
        self.samples, self.stop_chance, self.tokens_read = [], stop_chance, 0

    def add(self, job):
        if self.scheduler.fits(sample := Sample(job)):
            self.scheduler.add(sample)
            self.samples.append(sample)
        return sample

    def refit(self, recompute):
        self.scheduler.weights_changed(recompute)
        self.weights += 1
        self.weights_of = {own: seen for own, seen in self.weights_of.items() if own.pages}

    def content(self, sample, group, index):
        images = [own.digest for own in sample.job.pictures if own.places[0] <= index]
        return self.weights_of[sample], sample.job.version, group, sample.tokens[: index + 1], images

    def write(self, sample, index):
        self.tokens_read += 1
        for group, pages in enumerate(sample.pages):
            assert pages[index // PAGE_SIZE]
            self.memory[pages[index // PAGE_SIZE], index % PAGE_SIZE] = self.content(sample, group, index)

    def check(self, sample, group, pages, keys):
        for key in keys:
            assert self.memory[pages[key // PAGE_SIZE], key % PAGE_SIZE] == self.content(sample, group, key)

    def draw(self, sample):
        luck = random.Random(f"{sample.job.seed} {sample.drawn}")
        sample.extend([STOP if luck.random() < self.stop_chance else luck.randrange(2)], [0.0])

    def step(self):
        step = self.scheduler.schedule()
        self.decode(step) if isinstance(step, Decode) else self.prefill(step)
        self.scheduler.finish(step)
        self.weights_of = {own: seen for own, seen in self.weights_of.items() if own.pages}
        self.check_references()
        return step

    def prefill(self, step):
        for chunk in step.chunks:
            for sample in (chunk.sample, *chunk.drawing):
                self.weights_of.setdefault(sample, self.weights)
            for image in chunk.sample.images:
                assert not any(image.places[0] < cut <= image.places[-1] for cut in (chunk.span[0], chunk.span.stop))
            for index in chunk.span:
                self.write(chunk.sample, index)
        for chunk in step.chunks:
            for group, window in enumerate(self.limits.windows):
                keys = range(first_key(chunk.span.start, window), chunk.span.stop)
                self.check(chunk.sample, group, chunk.sample.pages[group], keys)
        for source, target in step.copies:
            self.memory |= {(target, place): self.memory.get((source, place)) for place in range(PAGE_SIZE)}
        for sample in (sample for chunk in step.chunks for sample in chunk.drawing):
            self.draw(sample)

    def decode(self, step):
        """The keys are read through the tiles, each by the page table of the tile's first row."""
        assert 0 < len(step.samples) <= self.limits.max_batch_size
        indices = np.array([sample.cached for sample in step.samples])
        ends = indices + [min(step.steps, sample.remaining) for sample in step.samples]
        prompts, planned = np.array([len(sample.job.prompt) for sample in step.samples]), []
        for group, window in enumerate(self.limits.windows):
            pages = tables.page_table(step.samples, group, len(step.samples), 64)
            firsts = np.array([first_key(index, window) for index in indices])
            planned.append((pages, *tables.decode_tiles(pages, prompts, firsts, ends)))
        for number in range(step.steps):
            live = [(row, sample) for row, sample in enumerate(step.samples) if not sample.done]
            for row, sample in live:
                assert indices[row] + number == len(sample.tokens) - 1
                self.write(sample, len(sample.tokens) - 1)
            for row, sample in live:
                for group, (pages, on_prompts, on_own, parts) in enumerate(planned):
                    seen = range(first_key(len(sample.tokens) - 1, self.limits.windows[group]), len(sample.tokens))
                    tiles = [tile for tile in (*on_prompts, *on_own) if tile[0] <= row < tile[0] + tile[1]]
                    assert sorted(tile[5] for tile in tiles) == list(range(*parts[row]))
                    spans = [range(max(tile[3], seen.start), min(tile[4], seen.stop)) for tile in tiles]
                    assert sorted(key for span in spans for key in span) == list(seen)
                    for tile, span in zip(tiles, spans, strict=True):
                        self.check(sample, group, pages[tile[2]], span)
                self.draw(sample)

    def check_references(self):
        pool = self.scheduler.pool
        held = [page for sample in self.samples for pages in sample.pages for page in pages if page]
        assert sorted(pool.references.elements()) == sorted(held)
        assert all(1 <= page <= pool.size for page in held)

    def run(self):
        """Each step reads or draws a token, and a sample is read again only after another has drawn one."""
        for _ in range(20_000):
            if not (self.scheduler.waiting or self.scheduler.running):
                return
            self.step()
        pytest.fail("a sample never ends")


def first_key(index, window):
    return max(0, index + 1 - window) if window else 0


LIMITS = st.builds(
    Limits,
    windows=st.sampled_from([(None,), (20,), (None, 5), (None, 33, 33)]),
    max_batch_size=st.integers(1, 6),
    prefill_tokens=st.sampled_from([7, 16, 40, 500]),
    burst=st.sampled_from([1, 3, 16]),
    prefix_caching=st.sampled_from([True, True, False]),
)
# A prompt begins with part of an earlier sample's tokens, so that there are prefixes to find.
ADD = st.tuples(
    st.just("add"),
    st.tuples(st.integers(0, 9), st.integers(0, 90), st.integers(0, 40)),
    st.tuples(st.integers(1, 4), st.integers(1, 40), st.sampled_from([0, 0, 0, 1])),
    st.sampled_from([None, None, None, ("a", 10, 35), ("b", 10, 35)]),
)
EVENT = st.one_of(
    ADD,
    ADD,
    st.tuples(st.just("steps"), st.integers(1, 30)),
    st.tuples(st.just("abort"), st.integers(0, 20)),
    st.tuples(st.just("refit"), st.booleans()),
)


@settings(max_examples=300)
@given(LIMITS, st.integers(4, 40), st.sampled_from([0, 0.05]), st.lists(EVENT, min_size=3, max_size=14))
def test_no_page_is_leaked_or_shared_wrongly_and_every_sample_ends(limits, pages, stop_chance, events):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "PART_KEYS", 2 * PAGE_SIZE)
        world, aborted = Simulation(pages * len(limits.windows), limits, stop_chance), set()
        for kind, *event in events:
            if kind == "add":
                (earlier, kept, fresh), (copies, new_tokens, version), image = event
                start = world.samples[earlier % len(world.samples)].tokens[:kept] if world.samples else [0] * kept
                prompt = [*start, *[earlier % 2] * fresh] or [0]
                for _ in range(copies):
                    world.add(job(len(world.samples), prompt, new_tokens, version, image if len(prompt) > 36 else None))
            elif kind == "steps":
                for _ in range(event[0]):
                    if world.scheduler.waiting or world.scheduler.running:
                        world.step()
            elif kind == "abort":
                aborted |= {event[0]} if event[0] < len(world.samples) else set()
                world.scheduler.abort(event)
            else:
                world.refit(*event)
        world.run()
    assert all(sample.done for sample in world.samples if sample.job.id not in aborted)
    pool = world.scheduler.pool
    assert sorted(pool.allocate() for _ in range(pool.free)) == list(range(1, pool.size + 1))


ROOMY = Limits((None,), max_batch_size=8, prefill_tokens=64, burst=1)


def test_a_group_reads_its_prompt_once_and_a_later_turn_reads_only_what_is_new():
    world = Simulation(100, ROOMY)
    group = [world.add(job(number, range(10, 110), 5)) for number in range(4)]
    world.run()
    assert world.tokens_read == 100 + 4 * 4
    world.tokens_read = 0
    world.add(job(4, [*group[2].tokens, *range(20)], 1))
    world.run()
    assert world.tokens_read == 125 - 96


@pytest.mark.parametrize("change", ["refit", "version", "image", "off"])
def test_a_prefix_is_read_again_under_other_weights_with_another_image_or_without_caching(change):
    world = Simulation(100, replace(ROOMY, prefix_caching=change != "off"))
    world.add(job(0, range(10, 110), 1, image=("a", 3, 8)))
    world.run()
    if change == "refit":
        world.refit(recompute=False)
    world.add(job(1, range(10, 110), 1, int(change == "version"), ("b" if change == "image" else "a", 3, 8)))
    world.run()
    assert world.tokens_read == 200


def test_a_long_prompt_is_read_in_chunks_and_a_new_sample_joins_at_the_next_step():
    world = Simulation(100, ROOMY)
    first = world.add(job(0, range(10, 160), 20))
    assert [world.step().chunks[0].span for _ in range(3)] == [range(64), range(64, 128), range(128, 150)]
    assert world.step().samples == [first]
    second = world.add(job(1, [1, 2, 3], 2))
    assert world.step().chunks[0].drawing == [second]
    assert set(world.step().samples) == {first, second}
    assert world.step().samples == [first]


def test_when_pages_run_out_the_youngest_is_set_aside_and_later_goes_on():
    world = Simulation(6, ROOMY)
    older, younger = (world.add(job(number, [number] * 10, 60)) for number in range(2))
    while not younger.drawn or younger in world.scheduler.running:
        world.step()
    assert (older.drawn, younger.drawn, younger.pages) == (40, 39, [])  # each had filled three pages
    kept = list(younger.tokens)
    world.run()
    assert (older.drawn, younger.drawn, younger.tokens[: len(kept)]) == (60, 60, kept)


def test_a_window_frees_its_old_pages_so_a_sample_can_outgrow_the_pool():
    world = Simulation(4, Limits((20,), max_batch_size=1, prefill_tokens=16, burst=1))
    sample = world.add(job(0, range(10, 310), 300))
    world.run()
    assert sample.drawn == 300
    assert not Scheduler(PagePool(4), ROOMY).fits(Sample(job(0, range(60), 6)))


def test_a_groups_prompt_is_in_one_tile_for_each_part_and_a_samples_cuts_are_its_own():
    def tiles_of(world):
        while not isinstance(step := world.scheduler.schedule(), Decode):
            world.prefill(step)
            world.scheduler.finish(step)
        pages = tables.page_table(step.samples, 0, len(step.samples), 64)
        lengths = np.array([len(sample.job.prompt) for sample in step.samples])
        return [own.tolist() for own in tables.decode_tiles(pages, lengths, 0 * lengths, lengths + 1)]

    alone, together = Simulation(100, ROOMY), Simulation(100, ROOMY)
    alone.add(job(0, range(10, 310), 5))
    for number, prompt in enumerate([range(10, 310), [1] * 20, range(10, 310), range(10, 310)]):
        together.add(job(number, prompt, 5))
    assert tiles_of(alone) == [[[0, 1, 0, 0, 256, 0], [0, 1, 0, 256, 288, 1]], [[0, 1, 0, 288, 301, 2]], [[0, 3]]]
    on_prompts, on_own, _ = tiles_of(together)
    assert on_prompts == [[0, 3, 0, 0, 256, 0], [3, 1, 3, 0, 16, 0], [0, 3, 0, 256, 288, 1]]
    assert on_own == [*([row, 1, row, 288, 301, 2] for row in range(3)), [3, 1, 3, 16, 21, 1]]


def test_a_system_prompt_that_all_share_is_cut_into_tiles_that_can_run_side_by_side():
    pages, lengths = np.array([[9] * 16] * 3 + [[1] * 16] * 40), np.full(43, 32)
    on_prompts, _, _ = tables.decode_tiles(pages, lengths, 0 * lengths, lengths + 1)
    assert on_prompts[:, :2].tolist() == [[0, 3], [3, 16], [19, 16], [35, 8]]
