"""Reads datasets from the Hugging Face Hub, or from its local cache when the Hub cannot be reached."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.data.hub import first_line, why_unreachable
from nemo_rl.data.readers.rows import Rows
from nemo_rl.errors import UnavailableError, UserError


def read_hub(name: str, subset: str | None, splits: Sequence[str], key: str) -> Rows:
    """Load a dataset with `datasets`, and return the first of `splits` that it has."""
    with _hub_access(name, key) as offline:
        import datasets.config
        from huggingface_hub import constants

        from nemo_rl.data.readers.arrow_files import ArrowRows

        before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
        if offline:  # `datasets` has no argument for this.
            datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
        try:
            loaded = datasets.load_dataset(name, subset)
        finally:
            datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
    split = next((split for split in splits if split in loaded), None)
    if split is None:
        raise UserError(f"{name} has no {' or '.join(splits)} split; set {key}.split to one of {list(loaded)}")
    return ArrowRows(f"{name}[{split}]", loaded[split].data.to_batches())


def download(name: str, pattern: str, key: str) -> list[Path]:
    """Download the matching files of a repository that `datasets` cannot load, as it has a script or mixed formats."""
    with _hub_access(name, key) as offline:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(name, repo_type="dataset", allow_patterns=pattern, local_files_only=offline)
        if not (files := sorted(Path(folder).glob(pattern))):
            raise FileNotFoundError(f"it has no files {pattern}")
    return files


@contextmanager
def _hub_access(name: str, key: str) -> Iterator[bool]:
    """Yield whether to work offline from the cache, and turn any failure into a message that names `key`."""
    unreachable = why_unreachable(name, "dataset", key)
    try:
        yield bool(unreachable)
    except Exception as error:
        if unreachable:
            raise UnavailableError(
                f"{key}: {name} is not a local path or in the cache, and the Hub does not serve it ({unreachable}); "
                f"set {key}.data_path to a local copy"
            ) from error
        raise UserError(
            f"{key}: {name} cannot be loaded ({first_line(error)}); check {key}.subset and {key}.split, "
            f"or set {key}.data_path to a local copy"
        ) from error
