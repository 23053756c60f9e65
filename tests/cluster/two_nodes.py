"""A Ray cluster of two nodes on this machine's loopback."""

import os
from contextlib import contextmanager
from unittest import mock

from nemo_rl.cluster.actors.session import private_token, run_node


@contextmanager
def two_nodes():
    """Yields the address. Inside, `os.environ` has RAY_ADDRESS and the cluster's token, for subprocesses too."""
    with (
        private_token(),
        run_node() as address,
        run_node(join=address),
        mock.patch.dict(os.environ, RAY_ADDRESS=address),
    ):
        yield address
