"""The life of a link between two groups, without any worker."""

import sys
from unittest import mock

from nemo_rl.cluster import transfer
from nemo_rl.cluster.actors import stall
from nemo_rl.cluster.link import Link


def test_a_link_is_kept_until_a_group_is_formed_anew_and_then_it_is_cut():
    senders, receivers, planned = mock.MagicMock(store=("a", 1)), mock.MagicMock(), []
    for port in (2, 2, 3):
        receivers.store = "b", port
        transfer.run(transfer.Supply(senders, [], lambda _: None), receivers, planned.append)
    first, second, third = (own.link for own in planned)
    assert first == second != third
    for group in (senders, receivers):
        assert [call.args[0].__self__ for call in group.interrupt.call_args_list] == [first]


def test_a_rank_that_waits_on_a_link_is_not_blamed_for_a_hang():
    snapshots = {0: stall.snapshot(sys._getframe())}

    def done():
        snapshots[1] = stall.snapshot(sys._getframe())
        return True

    Link(("a", 1), "name").end().wait(done, lambda: None)
    assert stall.culprits(snapshots) == [0]
