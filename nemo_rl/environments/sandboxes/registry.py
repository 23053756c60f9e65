"""Creates the sandbox that a recipe names, and checks its settings."""

import inspect
import re

from nemo_rl import plugins
from nemo_rl.config.schema.env import SandboxConfig
from nemo_rl.environments.sandboxes.fusion import SandboxFusion
from nemo_rl.environments.sandboxes.interface import Sandbox, SandboxError
from nemo_rl.environments.sandboxes.local import Bubblewrap, Unisolated
from nemo_rl.errors import UserError
from nemo_rl.plugins import cannot_load

SANDBOXES: dict[str, type[Sandbox]] = {"bubblewrap": Bubblewrap, "sandbox_fusion": SandboxFusion, "none": Unisolated}

_UNREAD = {
    "bubblewrap": ("url", "cfg"),
    "sandbox_fusion": ("max_processes", "scratch_mb", "cfg"),
    "none": ("url", "max_processes", "scratch_mb", "cfg"),
}
_FIXES = {
    "bubblewrap": (
        "install bubblewrap 0.7 or later (`apt-get install bubblewrap`) where this user may create namespaces, or set "
        "{key}.backend=sandbox_fusion and {key}.url. To run a model's code with no isolation, set {key}.backend=none"
    ),
    "sandbox_fusion": "start the server, or correct {key}.url",
    "none": "install util-linux",
}
_TRIAL_SECONDS = 60


def open_sandbox(key: str, config: SandboxConfig) -> Sandbox:
    """Create a sandbox and run a trial program, so that a broken one cannot pass for a model that is always wrong."""
    label = f"{key}.backend={config.backend}"
    cls = SANDBOXES.get(config.backend) or plugins.load(config.backend, f"{key}.backend")
    if not inspect.isclass(cls) or not issubclass(cls, Sandbox):
        raise UserError(f"{label} is not a subclass of {Sandbox.__module__}.Sandbox; name one")
    fix = _FIXES.get(config.backend, "mend it").format(key=key)
    try:
        sandbox = cls(config)
        outcome = sandbox.run("print(int(input()) + 1)", "41\n", _TRIAL_SECONDS)
    except Exception as error:
        why = str(error) if isinstance(error, SandboxError) else plugins.describe(error)
        raise UserError(f"{label} cannot run a program ({why}); {fix}") from error
    if not outcome.ok or outcome.stdout.strip() != "42":
        why = outcome.stderr.strip().rpartition("\n")[2] or f"it printed {outcome.stdout!r:.40} in place of 42"
        raise UserError(f"{label} failed a trial program ({why}); raise {key}.memory_mb if it is low, or {fix}")
    return sandbox


def problems(key: str, config: SandboxConfig) -> list[str]:
    """Return what is wrong with the settings. A local sandbox is tried now, and any other when the run starts."""
    backend, given = config.backend, config.model_dump(exclude_defaults=True)
    if backend not in SANDBOXES:
        problem = cannot_load(backend) if re.search("[.:]", backend) else f"use {', '.join(SANDBOXES)} or a class"
        return [f"{key}.backend={backend}: {problem}"] if problem else []
    if unread := [name for name in _UNREAD[backend] if name in given]:
        return [f"{key}.{name}={given[name]} has no effect with {key}.backend={backend}; remove it" for name in unread]
    if "url" not in _UNREAD[backend]:
        return [] if config.url else [f"{key}.backend={backend} needs the server's address; set {key}.url"]
    try:
        open_sandbox(key, config)
    except UserError as error:
        return [str(error)]
    return []
