"""This process's connection to Ray: to the user's cluster, or to a private node that ends with the connection."""

import logging
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
from ray.exceptions import AuthenticationError

from nemo_rl.cluster.quiet import debugging
from nemo_rl.cluster.ray_internals import object_store_size, patched_for_init
from nemo_rl.errors import RunError, UserError

logger = logging.getLogger(__name__)

_NODE_START_S = 180
_CONNECT_S = 10


class _Session:
    """Ray allows one connection in a process, so clusters that overlap share it and the last to end closes it."""

    def __init__(self) -> None:
        self._users = 0
        self._address: str | None = None
        self._stack = ExitStack()

    @contextmanager
    def connected(self, address: str | None) -> Iterator[None]:
        """Stay connected for the block to the cluster at `address`, or with None to a private node on this machine."""
        if self._users and address != self._address:
            raise RunError(f"Cannot use {_name(address)} while this process has workers on {_name(self._address)}")
        if not ray.is_initialized():
            with ExitStack() as stack:
                if address is None:
                    stack.enter_context(private_token())
                target = address or stack.enter_context(run_node())
                stack.callback(ray.shutdown)
                _join(target)
                self._stack = stack.pop_all()
        self._address = address
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._stack.close()


connected = _Session().connected


@contextmanager
def private_token() -> Iterator[None]:
    """Give this process and its children a Ray token, so that no other user of the machine can run code on the node."""
    previous = os.environ.get("RAY_AUTH_TOKEN")
    os.environ["RAY_AUTH_TOKEN"] = previous or secrets.token_hex(32)
    try:
        yield
    finally:
        if previous is None:
            del os.environ["RAY_AUTH_TOKEN"]


@contextmanager
def run_node(join: str | None = None) -> Iterator[str]:
    """Run a Ray node on loopback and yield the cluster's address. Signals to our process group do not reach it."""
    if object_store_size()[1]:
        logger.warning(
            "/dev/shm has under 1 GiB free, so Ray's object store is a file on disk, which is slower. "
            "Give a container more, as with `docker run --shm-size=32g`."
        )
    command = [sys.executable, "-m", "nemo_rl.cluster.node", "--loopback", "--parent", str(os.getpid())]
    command += ["--join", join] if join else []
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
        ) as node,
    ):
        try:
            assert node.stdout
            if not select.select([node.stdout], [], [], _NODE_START_S)[0]:
                raise RunError(f"Ray did not start within {_NODE_START_S} s")
            if not (address := node.stdout.readline().strip()):
                errors.seek(0)
                raise RunError("Ray did not start:\n" + "".join(errors.readlines()[-10:]).rstrip())
            yield address
        finally:
            node.terminate()
            node.wait()


def _join(address: str) -> None:
    host = "" if address == "auto" else _reach(address)
    with patched_for_init(loopback=host in ("127.0.0.1", "localhost", "::1"), print_errors=debugging()):
        try:
            ray.init(address, log_to_driver=debugging(), logging_level=logging.INFO if debugging() else logging.ERROR)
        except (AuthenticationError, ConnectionError, RuntimeError) as error:
            raise UserError(
                f"RAY_ADDRESS={address}: cannot join the cluster ({error.__cause__ or error}). "
                f"Run on one of its nodes, with its token and Ray {ray.__version__}"
            ) from error


def _reach(address: str) -> str:
    """Check that `address` accepts a connection, and return its host. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "://" in host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"RAY_ADDRESS={address} is not the address of a Ray head; write `host:port` or `auto`")
    host = host.strip("[]")
    try:
        socket.create_connection((host, int(port)), _CONNECT_S).close()
    except OSError as error:
        raise UserError(
            f"RAY_ADDRESS={address} does not answer ({error}); start the cluster, or unset it to use this machine"
        ) from error
    return host


def _name(address: str | None) -> str:
    return f"the Ray cluster at {address}" if address else "a private Ray node"
