"""Keeps the code that `torch.compile` builds in a cache folder that lasts from one run to the next."""

import os

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from nemo_rl import env_vars

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def keep_compiled_code() -> None:
    """Move Inductor's cache from the temporary folder to ours, unless the user has chosen a place for it."""
    default = os.path.abspath(default_cache_dir())
    # torch writes its default into the variable when it is first asked, which importing transformers does.
    if os.path.abspath(os.environ.get(_VARIABLE) or default) != default:
        return
    folder = env_vars.cache_dir() / "inductor"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a home folder that cannot be written must not cost the run its compiled code
        return
    if os.access(folder, os.W_OK):
        os.environ[_VARIABLE] = str(folder)
