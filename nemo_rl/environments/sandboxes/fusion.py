"""A remote sandbox that speaks SandboxFusion's protocol: one `POST /run_code` for each run."""

import base64
import http.client
import inspect
import json
import time
import urllib.request

from nemo_rl.environments.sandboxes import capture
from nemo_rl.environments.sandboxes.interface import MB, Outcome, Sandbox, SandboxError

PAUSES = (0.25, 1.0)
"""The seconds to wait before each retry."""
REPLY_SECONDS = 30
"""The seconds that the server may take on top of the program's time limit."""
_CAPTURE, _LARGE_OUTPUT = inspect.getsource(capture), "nemo_rl_large_output"


class SandboxFusion(Sandbox):
    """Runs programs on a SandboxFusion server. A request that fails is tried twice more."""

    def run(self, program: str, stdin: str, seconds: float) -> Outcome:
        for pause in PAUSES:
            try:
                return self._ask(program, stdin, seconds)
            except SandboxError:
                time.sleep(pause)
        return self._ask(program, stdin, seconds)

    def _ask(self, program: str, stdin: str, seconds: float) -> Outcome:
        url = f"{str(self.config.url).rstrip('/').removesuffix('/run_code')}/run_code"
        limit = self.config.max_output_mb * MB
        code = f"{_CAPTURE}\ncapture({limit}, {_LARGE_OUTPUT!r})\nexec(compile({program!r}, 'main.py', 'exec'))\n"
        body = {"code": code, "stdin": stdin, "language": "python", "fetch_files": [_LARGE_OUTPUT]}
        limits = {"run_timeout": seconds, "memory_limit_MB": self.config.memory_mb}
        data = json.dumps(body | limits, ensure_ascii=False).encode(errors="replace")
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        longest = 2 * limit + MB  # the output, in base64
        try:
            with urllib.request.urlopen(request, timeout=seconds + REPLY_SECONDS) as response:
                text = response.read(longest)
        except (OSError, http.client.HTTPException) as error:
            raise SandboxError(f"{url}: {error}") from error
        if len(text) == longest:
            return Outcome(ok=False)
        try:
            reply = json.loads(text)
            if reply["status"] not in ("Success", "Failed"):
                raise SandboxError(f"{url} answered {reply['status']}: {reply.get('message')!s:.200}")
            result = reply["run_result"]
            stdout, stderr = result.get("stdout") or "", result.get("stderr") or ""
            if stdout == _LARGE_OUTPUT:
                stdout = base64.b64decode(reply["files"][_LARGE_OUTPUT]).decode(errors="replace")
            exited = result["status"] == "Finished" and result["return_code"] == 0
            return Outcome(exited, stdout, stderr)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SandboxError(f"{url} does not answer as SandboxFusion does: {text[:100]!r}") from error
