"""Tests whether the Hugging Face Hub serves a repository, with one short request. Its libraries retry for minutes."""

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError

TIMEOUT = 10


def why_unreachable(name: str, repo_type: str, key: str) -> str | None:
    """Return why the Hub cannot be reached, or None if it serves `name`.

    Raise `UserError`, naming the recipe's `key`, if the Hub answers that the repository is gated or does not exist.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(name, "config.json" if repo_type == "model" else "README.md", repo_type=repo_type)
        get_hf_file_metadata(url, timeout=TIMEOUT)
    except errors.HFValidationError as error:
        raise UserError(f"{key}={name} is neither a path that exists nor a Hub name") from error
    except errors.GatedRepoError as error:
        raise UserError(f"{key}={name} is gated; accept its terms on the Hub and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{key}={name} is neither a path that exists nor a {repo_type} on the Hub; if it is private, set HF_TOKEN"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The HTTP client, and so its errors, changes between versions of huggingface_hub.
        return f"{type(error).__name__}: {first_line(error)}"
    return None


def needs_remote_code(error: BaseException, policy: PolicyConfig | None = None) -> str | None:
    """Reword transformers' advice to pass `trust_remote_code`. Return None for any other error.

    Only a model, whose config is `policy`, has such a key.
    """
    if "trust_remote_code" not in str(error) or (policy and policy.trust_remote_code):
        return None
    if not policy:
        return "it needs code from its own repository, which is never run"
    return f"it needs code from its own repository; if you trust that, set {policy.key('trust_remote_code')}=true"


def first_line(error: BaseException, policy: PolicyConfig | None = None) -> str:
    """Return the first line of a library's error, short enough to quote in a message."""
    return needs_remote_code(error, policy) or str(error).strip().partition("\n")[0][:200]
