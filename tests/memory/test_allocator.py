"""The model of CUDA's caching allocator, against the rules in its source and against real recordings.

CLINIC_SNAPSHOTS names a folder of recordings to replay. They are other people's data, so none is kept here.
"""

import os
import random
from pathlib import Path

import pytest
import torch

from autograd_clinic import read_snapshot
from autograd_clinic.memory.allocator import MIB, CachingAllocator, round_up
from autograd_clinic.memory.snapshot.file import load
from autograd_clinic.memory.snapshot.history import devices_in, history_of

FOLDER = os.environ.get("CLINIC_SNAPSHOTS")


@pytest.mark.parametrize(
    ("request_", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not split off
    ],
)
def test_rounding(request_, allocated, reserved):
    (allocator := CachingAllocator()).allocate(request_)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_the_smallest_block_that_is_enough_on_the_same_stream():
    allocator = CachingAllocator()
    chunks = [allocator.allocate(size * MIB) for size in (60, 30, 40)]
    for chunk in chunks:
        allocator.free(chunk)
    assert allocator.allocate(32 * MIB).address == chunks[2].address
    allocator.allocate(30 * MIB, stream=7)
    assert allocator.history == [size * MIB for size in (60, 30, 40, 30)]


def test_at_the_limit_only_wholly_free_segments_go_back():
    allocator = CachingAllocator(limit=100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    allocator.free(allocator.allocate(80 * MIB))
    assert (allocator.reserved, allocator.has_overflowed) == (80 * MIB, False)
    allocator.allocate(2 * MIB)
    allocator.allocate(90 * MIB)
    assert (allocator.reserved, allocator.has_overflowed) == (170 * MIB, True)


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_all_comes_back(seed):
    chance, allocator, alive = random.Random(seed), CachingAllocator(), []
    for _ in range(300):
        if alive and chance.random() < 0.45:
            allocator.free(alive.pop(chance.randrange(len(alive))))
        else:
            alive.append(allocator.allocate(size := int(2 ** chance.uniform(0, 27)), chance.randrange(2)))
            assert size <= alive[-1].size < size + MIB + 512
        edges = [
            edge for c in sorted(alive, key=lambda c: c.address) for edge in (c.address, c.address + c.size)
        ]
        assert edges == sorted(edges) and allocator.allocated == sum(chunk.size for chunk in alive)
        assert allocator.reserved == sum(size for blocks in allocator.segments() for size, _ in blocks)
    for chunk in alive:
        allocator.free(chunk)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved, allocator.segments()) == (0, 0, [])


def at_the_start(history):
    """The allocator as it was before the first event, and its blocks in use."""
    allocator, chunks = CachingAllocator(), {}
    for start, segment in history.segments.items():
        rest = allocator._add_segment(start, segment.size, (segment.stream, segment.size == 2 * MIB))
        for address in sorted(one for one in history.blocks if start <= one < start + segment.size):
            if address > rest.address:
                allocator._unlist(gap := rest)
                rest = allocator._split(gap, address - gap.address)
                allocator._list(gap)
            chunks[address] = allocator._take(rest, round_up(history.blocks[address].size, 512))
            rest = chunks[address].after
    return allocator, chunks


def assert_replays(file):
    """The driver chooses a segment's address, so the model is told each one."""
    data = load(file)
    use = devices_in(data)
    history = history_of(data, max(use, key=use.get))
    allocator, chunks = at_the_start(history)
    for event in history.events:
        if event["action"] == "segment_alloc":
            allocator._lowest = event["addr"] + event["size"]
        elif event["action"] == "segment_free":
            allocator.empty_cache()
        elif event["action"] == "alloc":
            chunks[event["addr"]] = allocator.allocate(event["size"], event["stream"])
            assert chunks[event["addr"]].address == event["addr"]
        elif event["action"] == "free_completed":
            allocator.free(chunks.pop(event["addr"]))
    real = [event["size"] for event in history.events if event["action"] == "segment_alloc"]
    assert allocator.history == real and allocator.reserved_peak == read_snapshot(file).reserved_peak
    print(f"{file.name}: {len(real)} segments, {sum(e['action'] == 'alloc' for e in history.events)} blocks")


@pytest.mark.parametrize(
    "file", sorted(Path(FOLDER).glob("*.pickle")) if FOLDER else [], ids=lambda f: f.stem
)
def test_a_recording_replays_segment_by_segment(file):
    assert_replays(file)


@pytest.mark.cuda
def test_a_recording_of_this_gpu(tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history()
    try:
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
        model(torch.randn(4096, 1024, device="cuda")).square().mean().backward()
        torch.cuda.memory._dump_snapshot(str(file := tmp_path / "real.pickle"))
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = read_snapshot(file)
    assert snapshot.reserved_peak == torch.cuda.max_memory_reserved()
    assert snapshot.allocated_peak == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.02)
    assert_replays(file)
