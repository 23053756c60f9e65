"""Reads a recipe's YAML and the files that it inherits from."""

import io
import re
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from nemo_rl.config import bundled
from nemo_rl.config.secrets import Secrets
from nemo_rl.config.tree import map_text
from nemo_rl.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 10_000
_REPLACE = "_override_"
_NEW_NAME = re.compile(r"(?<![\w-])automodel_cfg(?![\w-])")
_INTERPOLATION = re.compile(r"(?<!\\)\$\{[^${}]+")
_FREE_FORM = re.compile(r"\b(kwargs|cfg)\b")


def read(source: Path | dict[str, Any]) -> dict[str, Any]:
    """Merge a file, a bundled recipe or a dict over its `defaults:`, leaving interpolations unresolved."""
    if isinstance(source, dict):
        return _without_markers(_over_bases(dict(source), (), {}))
    return _without_markers(_inherit(bundled.locate(str(source)), (), {}))


def merge(base: Any, over: Any) -> Any:
    """Merge `over` onto `base`. Mappings merge deeply unless `over` has `_override_: true`; all else replaces."""
    if not isinstance(base, dict) or not isinstance(over, dict) or over.get(_REPLACE) is True:
        return over
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def renamed_key(key: str) -> str:
    """Spell a dotted key with `dtensor_cfg`, which NeMo-RL's later recipes call `automodel_cfg`."""
    return key if _FREE_FORM.search(key.partition("automodel_cfg")[0]) else _NEW_NAME.sub("dtensor_cfg", key)


def renamed(node: Any, key: str = "") -> Any:
    """Apply `renamed_key` to the keys and the interpolations in `node`, which is the value of `key`."""
    if isinstance(node, list):
        return [renamed(item, key) for item in node]
    if not isinstance(node, dict):
        return _INTERPOLATION.sub(lambda match: renamed_key(match[0]), node) if isinstance(node, str) else node
    node = {name: renamed(value, f"{key}.{name}".lstrip(".")) for name, value in node.items()}
    if "automodel_cfg" in node and not _FREE_FORM.search(key):
        new = node.pop("automodel_cfg")
        old = node.get("dtensor_cfg", new)
        if merge(old, new) != merge(new, old):
            raise UserError(f"{key}.automodel_cfg and {key}.dtensor_cfg are one section, and disagree; keep only one")
        node["dtensor_cfg"] = merge(old, new)
    return node


def leaves(tree: dict[Any, Any], prefix: str = "", *, lists: bool = False) -> dict[str, Any]:
    """Flatten nested mappings, and with `lists` the lists of mappings too, into a mapping by dotted keys."""
    flat = {}
    for name, value in tree.items():
        if lists and isinstance(value, list) and dict in map(type, value):
            value = dict(enumerate(value))
        key = f"{prefix}{name}"
        flat |= leaves(value, f"{key}.", lists=lists) if isinstance(value, dict) else {key: value}
    return flat


def _inherit(path: Path, chain: tuple[Path, ...], done: dict[Path, dict[str, Any]]) -> dict[str, Any]:
    """Read a file with its bases. `chain` lists the files that inherit from it, and `done` caches those read."""
    if not path.is_file():
        source = f"{chain[-1]}: `defaults` names {path}, but there" if chain else "There"
        raise UserError(f"{source} is no recipe file {path.absolute()}{bundled.advice(path)}")
    if any(path.samefile(earlier) for earlier in chain):
        raise UserError(f"`defaults` goes round in a circle: {' -> '.join(map(str, (*chain, path)))}")
    if len(chain) > MAX_DEPTH:
        raise UserError(f"{chain[0]}: `defaults` goes more than {MAX_DEPTH} files deep")
    if path.resolve() not in done:
        own = _parse(path)
        own = map_text(bundled.anchored, own) if path.resolve().is_relative_to(bundled.EXAMPLES) else own
        done[path.resolve()] = _over_bases(own, (*chain, path), done)
    return done[path.resolve()]


def _over_bases(own: dict[str, Any], chain: tuple[Path, ...], done: dict[Path, dict[str, Any]]) -> dict[str, Any]:
    """Merge `own` over its `defaults`. It is from the last file in `chain`, or from a dict if that is empty."""
    name, folder = (chain[-1], chain[-1].parent) if chain else ("The config", Path())
    bases = own.pop("defaults", None) or []
    merged: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise UserError(f"{name}: `defaults` holds {base!r}; write a path or a list of paths")
        merged = merge(merged, _inherit(bundled.locate(base, folder), chain, done))
    return merge(merged, renamed(own))


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # as bytes, so that YAML's reader tells UTF-8 from UTF-16
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a recipe")
    try:
        _check_shape(path, content)
        config = OmegaConf.load(io.BytesIO(content), max_yaml_expanded_nodes=MAX_NODES)
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise UserError(f"{path}:{line}: {error.reason}; save the file as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        Secrets(content.decode(errors="replace").splitlines())  # YAML's message may quote one
        raise UserError(_syntax_message(path, content, error)) from None
    except GrammarParseError as error:
        raise UserError(f"{path}: {error.full_key} has a malformed `${{...}}`; write `\\${{` for plain text") from None
    except (OmegaConfBaseException, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from None
    return cast(dict[str, Any], OmegaConf.to_container(config))


def _check_shape(path: Path, content: bytes) -> None:
    """Check the top level, the depth and the size from YAML's flat event stream, before any alias is expanded."""
    size, anchored = 0, {}
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and the size at its start
    for event in yaml.parse(content, yaml.CSafeLoader):
        where = f"{path}:{event.start_mark.line + 1}"
        is_empty = isinstance(event, yaml.ScalarEvent) and not event.value
        if not unclosed and isinstance(event, yaml.ScalarEvent | yaml.SequenceStartEvent) and not is_empty:
            raise UserError(f"{where}: a recipe is a mapping of sections, such as `policy:`")
        if isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value)
            size += len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            anchored[anchor] = size - start
        if len(unclosed) > MAX_DEPTH:
            raise UserError(f"{where}: nested more than {MAX_DEPTH} levels deep")
        if size > MAX_BYTES:
            raise UserError(f"{where}: its aliases expand to over {MAX_BYTES >> 20} MiB, the limit for a recipe")


def _syntax_message(path: Path, content: bytes, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    text = b"".join(content.splitlines()[line : line + 1])
    problem = (error.problem or "").split(" See http")[0]
    if b"\t" in text[: len(text) - len(text.lstrip(b"\0 \t"))]:
        problem = "the line is indented with a tab; use spaces"
    elif "\N{NO-BREAK SPACE}".encode() in (recent := b"\n".join(content.splitlines()[: line + 1])):
        line = recent.count(b"\n", 0, recent.rindex("\N{NO-BREAK SPACE}".encode()))
        problem = f"the line has a no-break space, and then: {problem}; use a plain space"
    elif text.startswith(b"```"):
        problem = "the line is a Markdown fence; remove it"
    elif error.context and error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"{path}:{line + 1}: {problem}"


def _without_markers(node: Any) -> Any:
    if isinstance(node, dict):
        kept = {key: value for key, value in node.items() if not (key == _REPLACE and isinstance(value, bool))}
        return {key: _without_markers(value) for key, value in kept.items()}
    return [_without_markers(item) for item in node] if isinstance(node, list) else node
