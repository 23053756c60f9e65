"""Hides other libraries' warnings and progress bars. It imports nothing heavy, so it can run before they load."""

import gc
import logging
import os
import warnings

from nemo_rl import env_vars

# These libraries set their loggers' levels when imported, so only their variables can quieten them.
_VARIABLES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "GLOO_LOG_LEVEL": "ERROR",
    # A default only: it hides bars such as "Loading weights", while the Hub's downloads pass `disable` themselves.
    "TQDM_DISABLE": "1",
}
_LOGGERS = ("nemo_automodel", "torchao", "httpx", "bitsandbytes")
# torch resets the levels of its loggers when imported, but leaves their filters alone. torchao trips the first.
_TORCH_LOGGERS = ("torch.utils._pytree", "torch.utils.cpp_extension", "torch.utils.flop_counter")
_WARNINGS_FROM = (
    r"(torch|torchao|torchdata|transformers|huggingface_hub|datasets|nemo_automodel|megatron_fsdp|ray)(\.|$)"
)


def debugging() -> bool:
    """Whether NRL_LOG_LEVEL is DEBUG."""
    return env_vars.log_level() == logging.DEBUG


def silence_libraries() -> None:
    """Hide libraries' messages below the level of errors. Call this before importing torch.

    The user's own environment variables take precedence, and NRL_LOG_LEVEL=DEBUG hides nothing. It also makes garbage
    collection rarer, which speeds up the imports that follow.
    """
    gc.set_threshold(10_000)  # at Python's 700, the collector takes a third of the time of these imports
    if debugging():
        return
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in _TORCH_LOGGERS:
        logging.getLogger(name).addFilter(_is_error)
    warnings.filterwarnings("ignore", module=_WARNINGS_FROM)
    # A library's first import compiles it, and the compiler's warnings name a file instead of a module.
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*/(site|dist)-packages/")


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
