"""Fetches a model's files from the Hugging Face Hub by name, as transformers does, since a mirror may not list them."""

import contextlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from transformers.dynamic_module_utils import get_relative_imports

from nemo_rl.errors import UnavailableError, UserError, one_line
from nemo_rl.models.quantization import SIDE_FILES
from nemo_rl.models.tensor_files import ENTRY_FILES, SINGLE_FILE, shards_of

_TIMEOUT_S = 10
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# An export copies some of these from the model's folder, and a hosted engine reads the others there.
COMPANIONS = ("tokenizer.json", "tokenizer_config.json", *PROCESSOR_FILES)
ADAPTER_CONFIG, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_PARTS = (
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)


def download(name: str, key: str, *, weights: bool) -> Path:
    """Download a model's config and any code that it names, and with `weights` its weights. No code is run.

    Returns their folder in the Hub's cache. If the Hub does not answer, only the cached files are used.
    """
    unreachable = _why_unreachable(name, key)
    fetch = partial(_fetch, name, key, unreachable)
    config = fetch("config.json", None, required=True)
    assert config
    folder, commit = config.parent, config.parent.name  # The other files come from the same commit.
    code: list[str] = []
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):  # its reader reports a bad config
        code += code_files(json.loads(config.read_bytes())["auto_map"])
    for file in code:  # the list grows by what each file imports
        if path := fetch(file, commit):
            code += {f"{module.replace('.', '/')}.py" for module in get_relative_imports(path)} - {*code}
    with ThreadPoolExecutor(8) as pool:
        small = ("generation_config.json", ADAPTER_CONFIG, *SIDE_FILES, *COMPANIONS * weights)
        list(pool.map(lambda file: fetch(file, commit), small))
        entry = next(filter(None, (fetch(file, commit) for file in ENTRY_FILES * weights)), None)
        if entry and entry.suffix == ".json":
            shards = shards_of(entry, "delete it, so that it is downloaded again")
            list(pool.map(lambda file: fetch(file, commit, required=True), shards))
        elif weights and unreachable and not entry:
            fetch(SINGLE_FILE, commit, required=True)
    return folder


def download_adapter(name: str, key: str) -> Path | None:
    """Download a PEFT adapter with any tokenizer beside it, and return its folder, or None if `name` has none."""
    try:
        unreachable = _why_unreachable(name, key, ADAPTER_CONFIG)
    except UserError:
        return None
    fetch = partial(_fetch, name, key, unreachable)
    if (config := fetch(ADAPTER_CONFIG, None)) is None:
        return None
    commit = config.parent.name
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: fetch(file, commit), ("generation_config.json", *COMPANIONS, *_TOKENIZER_PARTS)))
    any(fetch(file, commit) for file in ADAPTER_FILES)
    return config.parent


def _fetch(
    name: str, key: str, unreachable: Exception | None, file: str, commit: str | None, *, required: bool = False
) -> Path | None:
    try:
        return Path(hf_hub_download(name, file, revision=commit, local_files_only=bool(unreachable)))
    except Exception as error:  # the Hub client raises several unrelated families, its HTTP library's among them
        # The client reports most failures as a file that is not in the cache, with the true one as the cause.
        cause = unreachable or error.__cause__ or error
        if not required and (unreachable or _is_not_found(error) or _is_not_found(cause)):
            return None
        raise UnavailableError(
            f"{key}={name} is not a folder, and its {file} could not be fetched from the Hugging Face "
            f"Hub ({type(cause).__name__}: {one_line(' '.join(str(cause).split()), 160)}); check the name and the "
            "network, run `hf auth login` if the model is gated, or name a local folder"
        ) from error


def code_files(auto_map: Mapping[str, Any]) -> set[str]:
    """Return the files of a model's own repository that the `auto_map` of its config names."""
    references = [own for own in auto_map.values() if isinstance(own, str) and "--" not in own]
    return {f"{reference.partition('.')[0]}.py" for reference in references}


def lacks_weights(name: str, key: str) -> bool:
    """Whether the Hub says that a model has no weights that can be read here. Nothing is downloaded."""
    for file in ENTRY_FILES:
        try:
            get_hf_file_metadata(hf_hub_url(name, file), timeout=_TIMEOUT_S)
        except Exception as error:  # any other failure is reported by the download
            if _is_not_found(error):
                continue
        return False
    return not _why_unreachable(name, key)  # a mirror that lacks the whole model says nothing about the cached copy


def _why_unreachable(name: str, key: str, file: str = "config.json") -> Exception | None:
    """Probe the Hub once with a timeout and return any error, since a download would retry for a long time."""
    try:
        get_hf_file_metadata(hf_hub_url(name, file), timeout=_TIMEOUT_S)
    except errors.HFValidationError:
        raise UserError(f"{key}={name} is neither a folder nor a Hub name such as `org/model`") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{key}={name} has no {file}; name a model saved by transformers") from None
    except Exception as error:
        return error
    return None


def _is_not_found(error: BaseException) -> bool:
    """The client raises the Hub's own 404 directly. A mirror's may lack the Hub's header, and is then only a cause."""
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
