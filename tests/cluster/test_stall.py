from nemo_rl.cluster.actors.stall import StackSnapshot, culprits

WORLD, LEFT, RIGHT = ("0", (0, 1, 2, 3)), ("1", (0, 1)), ("2", (2, 3))


def test_ranks_that_wait_outside_a_collective_are_known_by_their_counts():
    """As under NCCL. Rank 3 hangs, 2 waits for it in their pair, and 0 and 1 wait for both."""
    counts = [{WORLD: 6, LEFT: 9}, {WORLD: 6, LEFT: 9}, {WORLD: 5, RIGHT: 9}, {WORLD: 5, RIGHT: 8}]
    assert culprits({rank: StackSnapshot("", False, own) for rank, own in enumerate(counts)}) == [3]


def test_nobody_is_blamed_when_all_are_in_collectives():
    assert culprits({0: StackSnapshot("", True, {LEFT: 1}), 1: StackSnapshot("", True, {LEFT: 2})}) == []
