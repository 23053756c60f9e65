"""The contract of every sandbox, and bubblewrap's isolation from files and a server that these tests set up."""

import base64
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from nemo_rl.config.schema.env import EnvConfig, SandboxConfig
from nemo_rl.environments.registry import Environments, problems
from nemo_rl.environments.sandboxes.interface import SandboxError
from nemo_rl.environments.sandboxes.registry import SANDBOXES
from nemo_rl.errors import RunError, UserError

TESTS = {"input_output": {"inputs": ["2"], "outputs": ["4"]}}


class StandIn(http.server.BaseHTTPRequestHandler):
    """Answers as SandboxFusion's `/run_code` does, after using up the server's `faults`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["language"]) == ("/run_code", "python")
        status, body = self.server.faults.pop(0) if self.server.faults else (200, json.dumps(self.run(request)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def run(self, request):
        """As in the real server, nothing reads the pipes until the program has ended."""
        command = ["prlimit", f"--as={request['memory_limit_MB'] << 20}", sys.executable, "-Sc", request["code"]]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen(command, cwd=folder, encoding="utf-8", process_group=0, **pipes) as process,
        ):
            process.stdin.write(request["stdin"])
            process.stdin.close()
            try:
                result = {"status": "Finished", "return_code": process.wait(request["run_timeout"])}
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                result = {"status": "TimeLimitExceeded", "return_code": None}
            result |= {"stdout": process.stdout.read(), "stderr": process.stderr.read()}
            wanted = [path for path in Path(folder).iterdir() if path.name in request.get("fetch_files", ())]
            files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in wanted}
        return {"status": "Success" if result["return_code"] == 0 else "Failed", "run_result": result, "files": files}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("nemo_rl.environments.sandboxes.fusion.PAUSES", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.faults, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def make(request):
    def make(backend="bubblewrap", **keys):
        if backend == "bubblewrap" and not shutil.which("bwrap"):
            pytest.skip("needs bubblewrap")
        if backend == "sandbox_fusion":
            keys["url"] = request.getfixturevalue("server").url
        return SANDBOXES[backend](SandboxConfig(backend=backend, **keys))

    return make


def holders_of(word):
    return [process for process in psutil.process_iter(["cmdline"]) if word in (process.info["cmdline"] or ())]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("backend", SANDBOXES)
def test_every_sandbox_runs_a_program_within_its_limits(make, backend):
    sandbox = make(backend, memory_mb=200, max_output_mb=1)
    within = sandbox.run("hog = bytearray(100 << 20); print(input() * 2)", "é'$(x)\n", 60)
    assert (within.ok, within.stdout) == (True, "é'$(x)é'$(x)\n")
    crash = sandbox.run("1 / 0", "", 60)
    assert not crash.ok and "ZeroDivisionError" in crash.stderr
    assert not sandbox.run("hog = bytearray(300 << 20)", "", 60).ok
    assert not sandbox.run("import os; os.write(1, b'x' * (2 << 20))", "", 60).ok
    assert not sandbox.run("import time; time.sleep(600)", "", 0.2).ok


@pytest.mark.parametrize("backend", SANDBOXES)
def test_every_sandbox_returns_more_output_than_a_pipe_holds(make, backend):
    program = "from __future__ import annotations\nimport sys\nsys.stderr.write('!' * 10**6)\nprint('é' * 10**6)"
    outcome = make(backend).run(program, "", 20)
    assert outcome.ok and outcome.stdout == "é" * 10**6 + "\n"


def test_a_program_can_have_a_pool_of_processes(make):
    program = """
import concurrent.futures, multiprocessing
def square(n): return n * n
for pool in (multiprocessing.Pool, lambda: multiprocessing.Pool(4), concurrent.futures.ProcessPoolExecutor):
    with pool() as workers: print(multiprocessing.cpu_count(), sum(workers.map(square, range(4))))
"""
    outcome = make().run(program, "", 60)
    assert outcome.stdout == "2 14\n" * 3, outcome.stderr


def test_memory_that_no_limit_would_count_cannot_be_had(make):
    program = """
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
calls = [("memfd_create", b"m", 0), ("shmget", 0, 4096, 0o1600), ("semget", 0, 1, 0o1600), ("msgget", 0, 0o1600)]
for name, *arguments in [*calls, ("mount", b"none", b"/tmp", b"tmpfs", 0, None)]:
    print(getattr(libc, name)(*arguments), errno.errorcode.get(ctypes.get_errno()))
"""
    assert make().run(program, "", 60).stdout == "-1 ENOSYS\n" * 5
    fill = "for path in ('/tmp/a', '/dev/shm/b'): open(path, 'wb').write(bytes(3 << 19))"
    assert "No space left" in make(scratch_mb=2).run(fill, "", 60).stderr


@pytest.mark.parametrize(("backend", "reached"), [("bubblewrap", False), ("none", True)])
def test_only_with_no_isolation_can_a_program_reach_a_server_or_files(make, backend, reached, tmp_path):
    sandbox = make(backend)
    (tmp_path / "answers").write_text("4")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connecting = sandbox.run(f"import socket; socket.create_connection({listener.getsockname()})", "", 60)
    assert connecting.ok if reached else "ConnectionRefusedError" in connecting.stderr
    reading = sandbox.run(f"open({str(tmp_path / 'answers')!r}).read()", "", 60)
    assert reading.ok if reached else "FileNotFoundError" in reading.stderr
    # Bubblewrap's own /tmp may take this path, but nothing of it may arrive here.
    sandbox.run(f"import os; os.makedirs({str(tmp_path / 'left')!r})", "", 60)
    assert (tmp_path / "left").exists() == reached


def test_all_that_can_be_written_is_a_small_scratch_folder_that_starts_empty(make):
    sandbox = make(scratch_mb=2)
    writable = "import os\nfor line in open('/proc/mounts'):\n    _, path, kind, options, *_ = line.split()\n"
    writable += (
        "    if options.startswith('rw') and os.path.isdir(path) and kind not in ('proc', 'devpts'): print(path)"
    )
    assert sandbox.run(writable, "", 60).stdout == "/tmp\n"
    fill = "import os\nassert not os.path.exists('0')\nfor n in range({}): open(str(n), 'wb').write(bytes(1 << 20))"
    assert sandbox.run(fill.format(1), "", 60).ok
    assert "No space left" in sandbox.run(fill.format(3), "", 60).stderr


@pytest.mark.parametrize("backend", ["bubblewrap", "none"])
def test_a_program_gets_none_of_the_runs_variables(make, backend, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "hunter2")
    outcome = make(backend).run("import os; print(os.environ)", "", 60)
    assert "PATH" in outcome.stdout and "hunter2" not in outcome.stdout


def test_processes_are_limited_and_end_with_the_program(make):
    word = uuid.uuid4().hex
    program = f"import subprocess\nfor n in range(12):\n    subprocess.Popen([{word!r}, '60'], executable='sleep', "
    program += "start_new_session=True)\n    print(n)"
    outcome = make(max_processes=5).run(program, "", 60)
    assert "BlockingIOError" in outcome.stderr
    assert len(outcome.stdout.split()) == 4
    assert eventually(lambda: not holders_of(word))


def test_closing_ends_a_running_program(make, episode):
    make()
    word = uuid.uuid4().hex
    reply = f"import os; os.execvp('sleep', [{word!r}, '600'])"
    config = EnvConfig(num_workers=1, timeout_seconds=600)
    with ThreadPoolExecutor(1) as thread, Environments({"code": config}, {"code"}) as environments:
        call = thread.submit(environments.score, [episode(reply, env="code", **TESTS)])
        assert eventually(lambda: holders_of(word))
    assert isinstance(call.exception(), RunError)
    assert eventually(lambda: not holders_of(word))


def test_with_no_isolation_to_be_had_the_recipe_must_opt_out(tmp_path, monkeypatch, episode, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    [problem] = problems({}, {"code"})
    assert "there is no `bwrap`" in problem and "set env.code.sandbox.backend=none" in problem
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1")
    os.chmod(tmp_path / "bwrap", 0o755)
    with pytest.raises(UserError, match=r"cannot run a program \(bwrap: No permissions"):
        Environments({}, {"code"})
    with Environments({"code": EnvConfig(num_workers=1, sandbox={"backend": "none"})}, {"code"}) as environments:
        assert environments.score([episode(f"print({n})", env="code", **TESTS) for n in (4, 5)]) == [1, 0]
    assert "backend=none: a model's code can reach" in caplog.text


@pytest.mark.parametrize(
    ("sandbox", "message"),
    [
        ({"backend": "docker"}, "backend=docker: use bubblewrap, sandbox_fusion, none or a class"),
        ({"backend": "gone.py:Mine"}, "cannot read"),
        ({"backend": "sandbox_fusion"}, "set env.code.sandbox.url"),
        ({"url": "http://127.0.0.1:1"}, "url=http://127.0.0.1:1 has no effect with env.code.sandbox.backend=bubble"),
        ({"backend": "none", "max_processes": 3}, "max_processes=3 has no effect"),
        ({"backend": "none", "memory_mb": 1}, "raise env.code.sandbox.memory_mb"),
    ],
)
def test_a_sandboxs_mistakes_are_found_before_the_run(sandbox, message):
    [problem] = problems({"code": EnvConfig(sandbox=sandbox)}, {"code"})
    assert message in problem


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((503, ""), "HTTP Error 503"),
        ((200, "<html>"), "does not answer as SandboxFusion does"),
        ((200, '{"status": "SandboxError", "message": "disk full"}'), "answered SandboxError: disk full"),
    ],
)
def test_a_servers_fault_is_tried_again_twice(make, server, fault, message):
    sandbox, server.faults = make("sandbox_fusion"), [fault] * 5
    with pytest.raises(SandboxError, match=message):
        sandbox.run("print(1)", "", 60)
    assert sandbox.run("print(1)", "", 60).stdout == "1\n"


def test_a_server_scores_both_kinds_of_test(server, episode):
    config = EnvConfig(num_workers=1, sandbox={"backend": "sandbox_fusion", "url": server.url})
    episodes = [episode(f"print({n})", env="code", **TESTS) for n in (4, 5)]
    episodes += [episode(f"f = lambda: {n}", env="code", test_list=["assert f() == 4"]) for n in (4, 5)]
    with Environments({"code": config}, {"code"}) as environments:
        assert environments.score(episodes) == [1, 0, 1, 0]


def test_a_users_sandbox_that_breaks_gives_failures_and_then_ends_the_run(python_file, episode, caplog):
    source = """
        from nemo_rl.environments.sandboxes.interface import Outcome, Sandbox, SandboxError
        class Mine(Sandbox):
            def run(self, program, stdin, seconds):
                if "break" in program:
                    raise SandboxError(self.config.cfg["why"])
                return Outcome(True, "42")
    """
    config = EnvConfig(num_workers=1, sandbox={"backend": f"{python_file(source)}:Mine", "cfg": {"why": "rain"}})
    broken, empty, wrong = (episode(reply, env="code", **TESTS) for reply in ("break", "", "pass"))
    with Environments({"code": config}, {"code"}) as environments:
        assert environments.score([broken, wrong]) == [None, 0]
        assert environments.score([broken, empty]) == environments.score([broken, empty]) == [None, 0]
        with pytest.raises(RunError, match="has run nothing in 3 batches"):
            environments.score([broken, empty])
    assert "had no sandbox (rain)" in caplog.text
