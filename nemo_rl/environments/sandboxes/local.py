"""Sandboxes on this machine, whose resource limits are set by util-linux's `prlimit`."""

import contextlib
import math
import os
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from nemo_rl.environments.sandboxes import seccomp
from nemo_rl.environments.sandboxes.interface import MB, Outcome, Sandbox, SandboxError

_PYTHON = os.path.realpath(sys.executable)
_PACKAGES = os.path.realpath(sysconfig.get_path("purelib"))
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONPATH": _PACKAGES,
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # so that the order of a set, and with it a reward, is the same each time
    "PYTHONINTMAXSTRDIGITS": "0",
    # Each thread of these would count against the limits on processes and address space.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_DEVICES = ("null", "zero", "full", "random", "urandom")
_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "shm": "/tmp"}
"""The links in `/dev`. `multiprocessing` keeps its locks in `shm`, which thus shares the scratch folder's limit."""
_CPUS = "0-1\n"
"""The processors that a program is told of, so that a pool with a worker for each fits `max_processes` anywhere."""
_STDERR_BYTES = 2000


class _Local(Sandbox):
    def _limits(self, seconds: float) -> list[str]:
        sizes = [f"--as={self.config.memory_mb * MB}", f"--fsize={self.config.max_output_mb * MB}"]
        return ["prlimit", *sizes, f"--cpu={math.ceil(seconds) + 1}", "--core=0", "--nofile=64"]

    def _execute(
        self, command: list[str], stdin: str, seconds: float, folder: str, files: Sequence[IO[bytes]] = ()
    ) -> tuple[Outcome, bool]:
        """Run a command, and return its outcome and whether it timed out.

        Output goes to files, so that the limit on a file's size bounds it.
        """
        with _file(stdin) as given, _file() as stdout, _file() as stderr:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=given,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=folder,
                    env=_ENVIRONMENT | {"HOME": folder, "TMPDIR": folder},
                    pass_fds=[file.fileno() for file in files],
                    start_new_session=True,
                )
            except OSError as error:
                raise SandboxError(f"cannot start {command[0]}: {error.strerror}") from error
            late = _wait(process, seconds)
            limit = self.config.max_output_mb * MB
            output = os.pread(stdout.fileno(), min(_size(stdout), limit), 0)
            errors = os.pread(stderr.fileno(), _STDERR_BYTES, max(0, _size(stderr) - _STDERR_BYTES))
        ok = process.returncode == 0 and len(output) < limit
        return Outcome(ok, output.decode(errors="replace"), errors.decode(errors="replace")), late


class Bubblewrap(_Local):
    """Runs a program in new namespaces, where it can read only the system's files and Python, and write only `/tmp`."""

    def run(self, program: str, stdin: str, seconds: float) -> Outcome:
        if not (bwrap := shutil.which("bwrap")):
            raise SandboxError("there is no `bwrap` on PATH")
        denied, is_root = seccomp.program(), _is_machines_root()
        with _file(program) as source, _file(_CPUS) as cpus, _file(denied or b"") as rules, _file() as status:
            command = [bwrap, "--die-with-parent", "--new-session", "--json-status-fd", str(status.fileno())]
            command += ["--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
            command += ["--seccomp", str(rules.fileno())] if denied else []
            command += [*self._mounts(source.fileno(), cpus.fileno()), *_as_ordinary_user(is_root)]
            processes = self.config.max_processes + (not is_root)  # In a user namespace, bwrap's own one counts.
            command += [*self._limits(seconds), f"--nproc={processes}", _PYTHON, "/main.py"]
            outcome, late = self._execute(command, stdin, seconds, "/tmp", [source, cpus, rules, status])
            status.seek(0)
            # bwrap's own failure has status 1, like a program's, but it reports an exit code only for the program.
            if not late and b'"exit-code"' not in status.read():
                raise SandboxError(outcome.stderr.strip() or "bwrap ended without running the program")
        return outcome

    def _mounts(self, source: int, cpus: int) -> list[str]:
        mounts = ["--proc", "/proc", "--file", str(source), "/main.py", "--dir", "/dev"]
        mounts += [word for name in _DEVICES for word in ("--dev-bind", f"/dev/{name}", f"/dev/{name}")]
        mounts += [word for name, target in _LINKS.items() for word in ("--symlink", target, f"/dev/{name}")]
        mounts += ["--dir", "/sys/devices/system/cpu", "--file", str(cpus), "/sys/devices/system/cpu/online"]
        mounts += ["--perms", "1777", "--size", str(self.config.scratch_mb * MB), "--tmpfs", "/tmp"]
        base = Path(sys.base_prefix).resolve()
        for path in dict.fromkeys(map(str, (*_SYSTEM, base / "lib", base / sys.platlibdir, _PYTHON, _PACKAGES))):
            if path in _SYSTEM or not path.startswith("/usr/"):
                # Without `--dir`, bwrap 0.8 makes the empty folders above a mount readable by their owner alone.
                mounts += ["--dir", os.path.dirname(path), "--ro-bind-try", path, path]
        return [*mounts, "--remount-ro", "/", "--chdir", "/tmp"]


class Unisolated(_Local):
    """Runs a program as an ordinary process in a temporary folder, with the run's access to files and the network."""

    def run(self, program: str, stdin: str, seconds: float) -> Outcome:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "main.py").write_bytes(program.encode(errors="replace"))
            command = ["setpriv", "--pdeathsig=KILL", *self._limits(seconds), _PYTHON, "main.py"]
            return self._execute(command, stdin, seconds, folder)[0]


def _is_machines_root() -> bool:
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


def _as_ordinary_user(is_root: bool) -> list[str]:
    """Return the last of bwrap's options and the start of its command, which together drop privileges.

    The kernel exempts the machine's root from the limit on processes, even in a user namespace. So root's programs run
    under an unused user id, and each has its own, since processes are counted by user.
    """
    if not is_root:
        return ["--unshare-user", "--cap-drop", "ALL", "--"]
    user = 2**30 + secrets.randbelow(2**29)
    capabilities = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    return [*capabilities, "--", "setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"]


def _wait(process: subprocess.Popen[bytes], seconds: float) -> bool:
    """Kill the process's group once the process has exited or timed out, and return whether it timed out."""
    late = threading.Event()

    def expire() -> None:
        late.set()
        os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, expire)
    timer.start()
    try:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # Until it is reaped, no other group has its id.
    finally:
        timer.cancel()
        timer.join()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return late.is_set()


@contextlib.contextmanager
def _file(content: str | bytes = "") -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        os.fchmod(file.fileno(), 0o666)  # It has no name. A program under another id may open it as /dev/stdin.
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
        file.seek(0)
        yield file


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size
