"""However the driver ends, it leaves no process and no files."""

import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.cluster.probes import eventually, living

nightly = pytest.mark.nightly


def signalled(request, mode, number):
    """Send a signal to the whole process group of a working driver. Gives its status, stdout and stderr."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        driver = subprocess.Popen(
            [sys.executable, "-m", "tests.cluster.driver", mode, "1"],
            cwd=request.config.rootpath,
            env=os.environ | {"RAY_TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            assert driver.stdout.readline() == "ready\n", driver.stderr.read()
            processes = psutil.Process(driver.pid).children(recursive=True)
            assert len(processes) >= 5 and os.listdir(scratch)
            os.killpg(driver.pid, number)
            out, err = driver.communicate(timeout=120)
        finally:
            driver.kill()
        assert eventually(lambda: not living(processes))
        assert not os.listdir(scratch)
    return driver.returncode, out, err


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=nightly)])
def test_a_driver_that_handles_a_signal_keeps_its_workers_and_a_quiet_terminal(request, number):
    assert signalled(request, "handles", number) == (7, "saved [3.0, 3.0]\n", "")


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=nightly), pytest.param(signal.SIGTERM, marks=nightly)]
)
def test_a_driver_that_dies_in_a_call_takes_everything_with_it(request, number):
    assert signalled(request, "dies", number)[:2] == (-number, "")
