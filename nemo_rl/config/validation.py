"""Checks a resolved recipe against the schema and the table of NeMo-RL's keys, and finds every problem in one pass."""

import difflib
import logging
import re
from collections.abc import Mapping
from types import NoneType
from typing import Any

from pydantic import BaseModel, ValidationError

from nemo_rl.config import fields, keys
from nemo_rl.config.files import merge
from nemo_rl.config.translation import translate
from nemo_rl.config.tree import Key, dotted, lookup, map_text, show
from nemo_rl.errors import UserError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OFF = (None, False, "false", "False")
_UNREAD = ("loss_fn", "env", "policy", "logger", "checkpointing", "on_policy_distillation")
"""Sections that only some commands have."""
_OWN_CODE = ("reward_function", "class_path", "judge", "agent", "agent_command", "tools", "mcp_servers")
_OWN_CODE += ("verifiers", "openenv")
"""The keys that show an environment to be the user's own, so that it is a mistake if no dataset uses it."""
_DROP: Any = object()
"""Replaces a value that is to be left out of the recipe, so that its key takes the default."""


class RecipeValidator:
    """Validates a resolved recipe on construction, and adds a message to `problems` for each bad key.

    `recipe` is built from the valid keys alone, and is None if a required one is lacking. `hints` lists the keys that
    were accepted and have no effect.
    """

    def __init__(self, tree: dict[str, Any], schema: type[BaseModel], problems: dict[str, str]) -> None:
        self.problems = problems
        """The message for each bad key, by its dotted name."""
        self.hints: list[str] = []
        tree = translate(tree, self.hints)
        self._schema = schema
        self._evaluating = "eval" in schema.model_fields
        self._rules = keys.EVAL_RULES if self._evaluating else keys.RULES
        data = tree.get("data")
        self._used_environments = _environments_of({"train": data} if self._evaluating else data)
        self._used_environments.append(lookup(tree, "grpo.safe_rlhf.cost_env_name") or "cost")
        self._values = merge(fields.defaults_of(schema), tree)
        valid = self._section(tree, schema, ())
        self.recipe = None if valid is _DROP else schema.model_validate(valid)

    # Keys of the schema.

    def _section(self, node: dict[str, Any], section: type[BaseModel], key: Key) -> Any:
        known = fields.fields_of(section)
        valid = {}
        for name, value in node.items():
            switch = keys.READ_WHEN.get(_pattern((*key, name)))
            if switch and lookup(self._values, switch[0]) not in switch[1]:
                if name == "vllm_cfg":
                    _announce_unread_fp8(value, (*key, name), lookup(self._values, switch[0]))
                continue
            if name in known:
                valid[name] = self._value(value, known[name].annotation, (*key, name))
            elif section.model_config.get("extra") == "allow" and _pattern((*key, name)) not in self._rules:
                valid[name] = value
            else:
                self._outside_schema(value, (*key, str(name)))
        for name, field in known.items():
            if field.is_required() and node.get(name) is None and fields.sections(field.annotation):
                valid[name] = self._value({}, field.annotation, (*key, name))  # to name the key that it lacks
        return self._validate({name: value for name, value in valid.items() if value is not _DROP}, section, key)

    def _value(self, value: Any, annotation: Any, key: Key) -> Any:
        options, sections = fields.options(annotation), fields.sections(annotation)
        mapped, listed = fields.item_type(annotation, dict), fields.item_type(annotation, list)
        if isinstance(value, dict) and sections:
            closest = max(sections, key=lambda section: len(value.keys() & fields.fields_of(section).keys()))
            return self._section(value, closest, key)
        if isinstance(value, dict) and key == ("env",):
            return self._environments(value, mapped)
        if _pattern(key) in keys.NUMERIC:
            value = map_text(_as_number, value)
        if isinstance(value, list) and listed:
            items = [self._value(item, listed, (*key, index)) for index, item in enumerate(value)]
            return _DROP if any(item is _DROP for item in items) else items
        if value is None and NoneType not in options and (sections or mapped) and isinstance(key[-1], str):
            return _DROP  # a section with nothing in it
        if value is None and _pattern(key).endswith(keys.NULL_IS_DEFAULT):
            return _DROP
        if isinstance(value, bool) and bool not in options and (int in options or float in options):
            return self._refuse(key, f"{dotted(key)}={show(value)} should be a number")
        return None if value in keys.MEANS_NULL.get(_pattern(key), ()) else value

    def _environments(self, node: dict[str, Any], annotation: Any) -> dict[str, Any]:
        """Validate `env`, skipping the environments that no dataset uses, which NeMo-RL's base recipes carry."""
        valid = {}
        self._gym_switches(node)
        for name, value in node.items():
            key = ("env", str(name))
            if dotted(key) in self._rules or not isinstance(value, dict | None):
                self._outside_schema(value, key)
            elif name in self._used_environments or any(lookup(value, own) for own in _OWN_CODE):
                valid[name] = self._value(value or {}, annotation, key)
                if name not in self._used_environments:
                    advice = f"set {'data' if self._evaluating else 'data.default'}.env_name={name} to use it"
                    logging.getLogger(__name__).warning("No dataset is scored by env.%s; %s", name, advice)
        return {name: value for name, value in valid.items() if value is not _DROP}

    def _gym_switches(self, node: dict[str, Any]) -> None:
        """Refuse NeMo-RL's switches for NeMo Gym where they ask for something other than what will happen."""
        used = any(lookup(node.get(name), "nemo_gym") for name in self._used_environments if isinstance(name, str))
        if (switch := node.get("should_use_nemo_gym")) is not None and (switch not in _OFF) != used:
            data = "data" if self._evaluating else "data.default"
            how = f"no dataset uses it; set env.nemo_gym.config_paths and {data}.env_name=nemo_gym"
            how = "a dataset's env_name uses it; override with env.should_use_nemo_gym=true" if used else how
            self._refuse(("env", "should_use_nemo_gym"), f"env.should_use_nemo_gym={show(switch)}, but {how}")
        if used and node.get(name := "should_mask_flagged_samples") is False:
            self._refuse(
                ("env", name), f"env.{name}=false asks for something that is not built; override with ~env.{name}"
            )

    def _validate(self, valid: dict[str, Any], section: type[BaseModel], key: Key) -> Any:
        """Record and remove the keys that pydantic refuses. Nested sections have already been validated."""
        try:
            section.model_validate(valid)
            return valid
        except UserError as error:
            return self._refuse(key, str(error))
        except ValidationError as error:
            details = error.errors()
        # Of a union's complaints, that of the member with the right shape says most.
        for detail in sorted(details, key=lambda detail: (-len(detail["loc"]), detail["type"].endswith("_type"))):
            where = (*key, *detail["loc"][:1])
            if detail["type"] != "missing":
                self._refuse(where, _message(where, valid.get(str(where[-1])) if detail["loc"] else _DROP, detail))
            elif not any(f"{other}.".startswith(f"{dotted(where)}.") for other in self.problems):
                self._refuse(where, f"{dotted(where)} is missing, and has no default")
        refused = {detail["loc"][0] if detail["loc"] else None for detail in details}
        if not refused <= valid.keys():
            return _DROP
        return self._validate({name: value for name, value in valid.items() if name not in refused}, section, key)

    # Keys that the schema lacks.

    def _outside_schema(self, value: Any, key: Key) -> None:
        """Apply the rule for one of NeMo-RL's keys that the schema lacks, or refuse the key as unknown."""
        pattern = _pattern(key)
        section, _, last = pattern.rpartition(".")
        wider = (f"{section}.{last.partition('_')[0]}_*", f"{section}.*")
        rule = next((self._rules[other] for other in (pattern, *wider) if other in self._rules), None)
        if rule:
            switched_off = key[-1] != "enabled" and lookup(self._values, dotted((*key[:-1], "enabled")), True) in _OFF
            if value not in (None, {}, []) and not switched_off:
                self._apply(rule, value, key)
        elif pattern in _UNREAD:
            fix = "name the model in generation.model_name" if pattern == "policy" else f"override with ~{pattern}"
            self._refuse(key, f"`{pattern}` is a section that this command does not read; {fix}")
        elif not any(other.startswith(f"{pattern}.") for other in self._rules):
            self._refuse(key, self._unknown(key))
        elif isinstance(value, dict):
            for name, child in value.items():
                self._outside_schema(child, (*key, str(name)))
        elif value is not None:
            self._refuse(key, f"{dotted(key)}={show(value)} should be a mapping of keys")

    def _apply(self, rule: keys.Rule, value: Any, key: Key) -> None:
        name = dotted(key)
        if isinstance(rule, keys.Same) and "ppo" in self._schema.model_fields:
            rule = keys.Same(rule.key.replace("grpo.async_grpo", "ppo.async_ppo"))
        match rule:
            case keys.Hint():
                self.hints.append(name)
            case keys.Only() if value not in rule.values:
                fix = f"{name}={show(rule.values[0])}" if rule.values else f"~{name}"
                self._refuse(key, f"{name}={show(value)} asks for something that is not built; override with {fix}")
            case keys.Same() if value != (other := lookup(self._values, rule.key)):
                self._refuse(key, f"{name}={show(value)} disagrees with {rule.key}={show(other)}; set both alike")
            case keys.Under() if self._is_on(rule):
                found = f"{rule.switch}={show(lookup(self._values, rule.switch))}"
                fix = f"{rule.switch}={show(rule.off)}"
                self._refuse((rule.switch,), f"{found} asks for something that is not built; override with {fix}")
            case keys.Under() if rule.switch == f"{name}.enabled" and isinstance(value, dict):
                # A section whose switch is misspelt only looks switched off.
                for near in difflib.get_close_matches("enabled", map(str, value.keys() - {"enabled"}), cutoff=0.75):
                    self._refuse((*key, near), f"{name}.{near} is not a known key; did you mean {rule.switch}?")
            case keys.Under() if rule.switch == f"{name}.enabled" and value is not False:
                self._refuse(key, f"{name}={show(value)} should be a mapping of keys, such as {rule.switch}")

    def _is_on(self, rule: keys.Under) -> bool:
        value = lookup(self._values, rule.switch)
        return value == rule.on if rule.on else value not in _OFF

    def _unknown(self, key: Key) -> str:
        """Return the message for an unknown key, which suggests the nearest known one."""
        pattern, name = _pattern(key), str(key[-1])
        if "." in name:
            return f"`{name}` is not a known key; in a file, nest each part of a dotted key under the one before"
        known = [other for other, _ in fields.walk(self._schema)]
        for ours in keys.TRL_NAMES.get(name, ()):
            ours = ours.format(algorithm=getattr(self._schema, "algorithm", ""))
            if ours.partition(".kwargs.")[0] in known:
                return f"{dotted(key)} is not a known key; did you mean {ours}?"
        known += ["policy.optimizer.kwargs.lr"] * (not self._evaluating) + list(self._rules)
        known += sorted({other.rpartition(".")[0] for other in self._rules})
        known = [other for other in dict.fromkeys(known) if other not in ("", pattern) and "*" not in other]
        section = pattern.rpartition(".")[0]

        def likeness(other: str) -> float:
            parent, _, last = other.rpartition(".")
            return _ratio(name.lower(), last.lower()) + 0.2 * (parent == section) + 0.1 * _ratio(section, parent)

        nearest = max(known, key=likeness)
        if key[0] == "env" and len(key) > 1:
            nearest = nearest.replace("<name>", str(key[1]))
        return f"{dotted(key)} is not a known key; did you mean {nearest}?"

    def _refuse(self, key: Key, message: str) -> Any:
        self.problems.setdefault(dotted(key), message)
        return _DROP


def _announce_unread_fp8(section: Any, key: Key, backend: Any) -> None:
    """Warn that another engine samples without the FP8 that `vllm_cfg` asks for."""
    for name in ("precision", "kv_cache_dtype"):
        if str(value := lookup(section, name)).startswith("fp8"):
            logging.getLogger(__name__).warning(
                "%s=%s has no effect with backend=%s; for FP8, set policy.generation.backend=vllm.",
                *(dotted((*key, name)), value, backend),
            )


def _environments_of(data: Any) -> list[Any]:
    """List the environments that `data` may use. A named dataset's own environment has the dataset's name."""
    names = ["code", "countdown", "reasoning_gym"]  # sets of many names default to these
    for entry in (lookup(data, "train") or {}, lookup(data, "validation") or []):
        for dataset in entry if isinstance(entry, list) else [entry]:
            dataset = merge(lookup(data, "default"), dataset)
            name = lookup(dataset, "env_name")
            names += [name] if name else ["math", str(lookup(dataset, "dataset_name")).lower()]
    return names


def _pattern(key: Key) -> str:
    """Spell a key as the tables in `keys` do: without list indices, and with `<name>` for an environment's name."""
    names = [name for name in key if isinstance(name, str)]
    if len(names) > 2 and names[0] == "env":
        names[1] = "<name>"
    if len(names) > 1 and names[0] in ("value", "teacher", "teachers"):  # they have the policy's keys
        names[0] = "policy"
    return ".".join(names)


def _message(key: Key, value: Any, detail: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a message that names the key and its value."""
    name = dotted(key)
    text = detail["msg"].removeprefix("Value error, ")
    if value is _DROP:  # a section's check of several keys together
        return text if name in text else f"{name}: {text}"
    if detail["type"] == "literal_error":
        choices = re.split(", | or ", detail.get("ctx", {})["expected"])
        choices = [choice.strip("'") if "'" in choice else choice.lower() for choice in choices]
        return f"{name}={show(value)} is not supported; override with {name}={' or '.join(choices)}"
    if detail["type"] in ("model_type", "dict_type"):
        text = "Input should be a mapping of keys"
    elif detail["type"] == "string_type" and isinstance(detail["input"], int | float):
        text = "Input should be text; put it in quotes"
    if not text.startswith("Input "):
        return text if name in text else f"{name}={show(value)}: {text}"
    item = "" if detail["input"] is value or detail["input"] == value else f": {show(detail['input'])}"
    return f"{name}={show(value)}{item} {text.removeprefix('Input ').split(', unable')[0]}"


def _as_number(text: str) -> str | float:
    if not _NUMBER.fullmatch(text):
        return text
    return int(text) if text.isdigit() and len(text) < 20 else float(text)


def _ratio(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first[:100], second).ratio()
