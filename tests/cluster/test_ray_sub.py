"""`ray.sub`, with stand-ins for Slurm's commands that run every node on this machine's loopback."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cluster.probes import living

SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && echo "${1#*=}" >>"$BASE_LOG_DIR/started"; shift; done
exec "$@" --loopback --parent $PPID
"""
SCONTROL = """#!/bin/bash
[[ $* == "show hostnames node[1-2]" ]] && printf 'node1\\nnode2\\n'
"""


@pytest.fixture
def submit(tmp_path, request):
    jobs = []
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    slurm = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "BASE_LOG_DIR": str(tmp_path),
        "RAY_PYTHON": sys.executable,
    }

    def submit(**variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | slurm | variables
        jobs.append(subprocess.Popen(["bash", "ray.sub"], cwd=request.config.rootpath, env=environment, **pipes))
        return jobs[-1]

    yield submit
    for job in jobs:
        job.kill()


def test_the_command_runs_on_all_nodes_and_gets_slurms_warning(submit, tmp_path):
    job = submit(COMMAND=f"{shlex.quote(sys.executable)} -m tests.cluster.driver handles 2")
    assert job.stdout.readline() == "ready\n", job.stderr.read()
    processes = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(signal.SIGTERM)
    assert job.communicate(timeout=120) == ("saved [3.0, 3.0]\n", "")
    assert job.returncode == 7
    assert (tmp_path / "started").read_text() == "node1\nnode2\n"
    assert not living(processes)


@pytest.mark.parametrize(
    ("variables", "status", "message"),
    [
        ({"COMMAND": ""}, 2, "COMMAND is not set"),
        ({"COMMAND": "true", "CONTAINER": "image.sqsh"}, 2, "not supported"),
        ({"COMMAND": "true", "RAY_PYTHON": "false", "RAY_AUTH_TOKEN": "x"}, 1, "Ray did not start on node1"),
    ],
)
def test_a_job_that_cannot_start_says_why(submit, variables, status, message):
    job = submit(**variables)
    assert message in job.communicate(timeout=60)[1]
    assert job.returncode == status
