from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nemo_rl.cluster.child_process import ChildDied, ChildProcess
from nemo_rl.errors import UserError
from tests.cluster.probes import eventually, living

SERVER = """
import os, subprocess, time
from nemo_rl.errors import UserError

class Evaluator:
    def run(self, code):
        return eval(code)

    def refuse(self):
        raise UserError("mend it")
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "evaluator.py").write_text(SERVER)
    monkeypatch.syspath_prepend(tmp_path)
    process = ChildProcess(__import__("evaluator").Evaluator)
    yield process
    process.kill()


def test_a_user_error_is_raised_in_the_parent_and_the_child_goes_on(child):
    with pytest.raises(UserError, match="mend it"):
        child.call("refuse", timeout=60)
    assert child.call("run", "os.getpid()", timeout=60) == child.popen.pid


def test_a_time_out_kills_a_descendant_that_leads_its_own_session(child):
    code = "subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    descendant = psutil.Process(child.call("run", code, timeout=60))
    with pytest.raises(TimeoutError):
        child.call("run", "time.sleep(600)", timeout=0.1)
    assert eventually(lambda: not living([descendant]))


def test_a_death_is_noticed_while_a_fork_holds_the_socket(child):
    with pytest.raises(ChildDied) as caught:
        child.call("run", "os._exit(3) if os.fork() else time.sleep(600)", timeout=60)
    assert caught.value.status == 3


def test_a_kill_from_another_thread_ends_a_call(child, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(child.call, "run", f"os.mkdir({str(tmp_path / 'busy')!r}) or time.sleep(600)", timeout=60)
        assert eventually((tmp_path / "busy").exists)
        child.kill()
    assert isinstance(call.exception(), ChildDied)
