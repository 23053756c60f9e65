"""Source that runs on a SandboxFusion server ahead of a program, and keeps the program's output out of the pipes.

The server reads its pipes only once the program has ended, so one that fills them would wait until its time is up. The
server may have another Python, so this file keeps to older syntax. It leaves the program no name but `capture`.
"""


def capture(limit: int, large_output: str) -> None:
    """Fork, and return in the child with its output sent to files of at most `limit` bytes.

    The parent waits, and passes on the child's status and output. What would not fit a pipe goes to the file
    `large_output` in the current folder.
    """
    import os
    import resource
    import shutil
    import tempfile

    stdout, stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        return
    status = os.wait()[1]
    stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - 2000))
    os.write(2, stderr.read().decode(errors="replace").encode())
    size = stdout.seek(0, os.SEEK_END)
    stdout.seek(0)
    if size <= 32768:
        os.write(1, stdout.read())
    elif size < limit:
        with open(large_output, "wb") as file:
            shutil.copyfileobj(stdout, file)
        os.write(1, large_output.encode())
    os._exit(int(status != 0 or size >= limit))
