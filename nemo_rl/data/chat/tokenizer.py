"""Loads the tokenizer with the chat template that the recipe asks for."""

import copy
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.hub import first_line, why_unreachable
from nemo_rl.data.readers.text import read_text
from nemo_rl.errors import UnavailableError, UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_parsing.response_templates import ResponseTemplate

    from nemo_rl.data.chat.processor import Processor

logger = logging.getLogger(__name__)

type Tokenizer = PreTrainedTokenizerBase  # an alias is lazy, so naming it does not import transformers

JOIN_CONTENTS = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def load_tokenizer(policy: PolicyConfig) -> Tokenizer:
    """Load a model's tokenizer, set its chat template and padding token, and try the template on one message."""
    name = policy.tokenizer.name or policy.model_name
    key = policy.key("model_name") if name == policy.model_name else f"{policy.key('tokenizer')}.name"
    template_key = f"{policy.key('tokenizer')}.chat_template"
    if not name:
        raise UserError(f"{key} is not set; give a Hub name or a folder")
    template = _template(policy.tokenizer.chat_template, template_key)
    tokenizer = _load(name, key, policy)
    if template is None and not tokenizer.chat_template:
        logger.warning(f"{name} has no chat template, so messages are joined as they are; {template_key} can set one")
        template = JOIN_CONTENTS
    if template is not None:
        tokenizer.chat_template = template
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    _try_template(tokenizer, policy, template_key)
    if isinstance(policy.tokenizer.response_template, dict):
        load_response(policy.tokenizer.response_template, f"{policy.key('tokenizer')}.response_template")
    return tokenizer


def read_tokenizer(name: str | Path, *, offline: bool, trusted: bool = False) -> Tokenizer:
    """Load a tokenizer as it is stored. It is never one of mistral-common's, which run no Jinja template."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        name, local_files_only=offline, trust_remote_code=trusted, mistral_format=False
    )


def load_response(spec: dict[str, Any], name: str) -> "ResponseTemplate":
    """Compile a response template, which an error calls `name`."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        return load_response_template(spec)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{name} is not a response template of transformers ({first_line(error)}); "
            "set response_template to a valid one, or to a name such as hermes"
        ) from error


def text_only(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer without its image processor, for a worker, which may be unable to import that class."""
    if processor_of(tokenizer):
        del vars(tokenizer := copy.copy(tokenizer))["processor"]
    return tokenizer


def processor_of(tokenizer: Tokenizer) -> "Processor | None":
    """Return the image processor that `load_tokenizer` attaches to the tokenizer under `policy.is_vlm`, if any."""
    return vars(tokenizer).get("processor")


def special_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the names of all special tokens. `all_special_tokens` has only those that the config lists by role."""
    return [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]


def _load(name: str, key: str, policy: PolicyConfig) -> Tokenizer:
    folder, section, is_vlm = Path(name).expanduser(), policy.key("tokenizer"), policy.key("is_vlm")
    unreachable = None if folder.is_dir() else why_unreachable(name, "model", key)
    source, trusted = folder if folder.is_dir() else name, policy.trust_remote_code

    try:
        tokenizer = read_tokenizer(source, offline=bool(unreachable), trusted=trusted)
    except Exception as error:
        if unreachable:
            raise UnavailableError(
                f"{key}={name} is not a folder or in the cache, and the Hub cannot be reached ({unreachable})"
            ) from error
        raise UserError(f"{key}={name}: its tokenizer cannot be loaded ({first_line(error, policy)})") from error
    # Given a config and no tokenizer files, transformers 5 builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise UserError(f"{key}={name} holds no tokenizer; name one in {section}.name")
    changes = policy.tokenizer.processor_kwargs
    if policy.is_vlm:
        from nemo_rl.data.chat.processor import Processor

        try:
            processor = Processor(source, tokenizer, changes, bool(unreachable), trusted)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"{is_vlm}=true, but {key}={name} gives no image processor that works ({first_line(error, policy)}); "
                f"name a folder that has one{f', or mend {section}.processor_kwargs' * bool(changes)}"
            ) from error
        vars(tokenizer)["processor"] = processor
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    elif changes:
        raise UserError(f"{section}.processor_kwargs is for images; remove it, or set {is_vlm}=true")
    return tokenizer


def _template(setting: str | None, key: str) -> str | None:
    """Return the Jinja text that replaces the tokenizer's own template, or None to keep that."""
    if setting is None:
        return JOIN_CONTENTS
    if setting.lower() == "default":
        return None
    if "{{" in setting or "{%" in setting:
        return setting
    if setting.endswith(".jinja"):
        return read_text(setting, key)
    raise UserError(f"{key}={setting} is not `default`, null, Jinja text or a path ending in .jinja")


def _try_template(tokenizer: Tokenizer, policy: PolicyConfig, key: str) -> None:
    question = "Is this shown?"
    content: Any = [{"type": "text", "text": question}] if policy.is_vlm else question
    try:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            tokenize=False,
            add_generation_prompt=True,
            **(policy.tokenizer.chat_template_kwargs or {}),
        )
    except Exception as error:
        raise UserError(f"{key} fails on one user message: {first_line(error)}") from error
    if question not in text:
        raise UserError(f"{key} leaves out the user's message; it must print each `content` in `messages`")
