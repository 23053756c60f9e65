"""The environments of a run, by name."""

import contextlib
import difflib
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.arithmetic import ArithmeticScorer
from nemo_rl.environments.interface import Episode, Scorer
from nemo_rl.environments.maths import MathScorer
from nemo_rl.environments.user import UserScorer
from nemo_rl.errors import UserError

BUILT_IN: dict[str, Callable[[str, EnvConfig], Scorer]] = {
    "math": MathScorer,
    "arithmetic": lambda key, config: ArithmeticScorer(),
}


class Environments:
    """Starts the environments in `names`, and ends their processes when the `with` block does.

    Several threads may score at once, and share the processes. Closing raises RunError in those that are waiting.
    """

    def __init__(self, configs: dict[str, EnvConfig], names: set[str]) -> None:
        if found := problems(configs, names):
            raise UserError("\n".join(found))
        self._scorers: dict[str, Scorer] = {}
        with contextlib.ExitStack() as stack:
            for name in sorted(names):
                config = configs.get(name, EnvConfig())
                self._scorers[name] = (UserScorer if _is_users(config) else BUILT_IN[name])(f"env.{name}", config)
                stack.callback(self._scorers[name].close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def score(self, episodes: list[Episode]) -> list[float | None]:
        """Each episode's reward from its own environment. None is a failure, for the caller to count."""
        rewards: dict[int, float | None] = {}
        for name in dict.fromkeys(episode.env_name for episode in episodes):
            indices = [index for index, episode in enumerate(episodes) if episode.env_name == name]
            rewards.update(zip(indices, self._scorers[name].score([episodes[i] for i in indices]), strict=True))
        return [rewards[index] for index in range(len(episodes))]


def own_rewards(configs: dict[str, EnvConfig]) -> set[str]:
    """The environments that run a user's code. The others need each row's answer."""
    return {name for name, config in configs.items() if _is_users(config)}


def problems(
    configs: dict[str, EnvConfig], names: set[str], unanswered: Sequence[tuple[str, str, str]] = ()
) -> list[str]:
    """What is wrong with the environments in `names`, as far as that shows without running anyone's code.

    `unanswered` is `Splits.unanswered`.
    """
    known = sorted(BUILT_IN.keys() | own_rewards(configs))
    found = [
        f"{place}: the row has no answer, and the `{name}` environment needs one; set {key}.output_key to the column "
        f"that holds it, or {key}.env_name to a reward of your own"
        for key, name, place in unanswered
        if name in BUILT_IN.keys() - own_rewards(configs)
    ]
    for name in sorted(names):
        key, config = f"env.{name}", configs.get(name, EnvConfig())
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {nearest[0]}? Otherwise" if nearest else f"use one of {', '.join(known)}, or"
            found.append(f"env_name={name} is not an environment; {advice} set {key}.reward_function or .class_path")
            continue
        if config.reward_function and config.class_path:
            found.append(f"{key} has both reward_function and class_path; keep one")
        if config.cfg and not config.class_path:
            found.append(f"{key}.cfg is for the constructor of a class_path, and there is none; remove it")
        if config.reward_input != "messages" and not config.reward_function:
            found.append(f"{key}.reward_input is for a reward_function, and there is none; remove it")
        for field, target in (("reward_function", config.reward_function), ("class_path", config.class_path)):
            if target and (problem := _cannot_load(target)):
                found.append(f"{key}.{field}={target}: {problem}")
    return found


def _is_users(config: EnvConfig) -> bool:
    return bool(config.reward_function or config.class_path)


def _cannot_load(target: str) -> str | None:
    source, _, attribute = target.rpartition(":" if ":" in target else ".")
    if not source or (source.startswith(".") and not source.endswith(".py")) or attribute in ("", "py"):
        return "it names no object; write `file.py:name` or `package.module.name`"
    if not source.endswith(".py"):
        package = source.partition(".")[0]
        return (
            None
            if importlib.util.find_spec(package)
            else f"there is no module {package}; for a file, write `file.py:name`"
        )
    try:
        code = Path(source).read_bytes()
        compile(code, source, "exec")
    except OSError as error:
        return f"cannot read {Path(source).absolute()}: {error.strerror}"
    except SyntaxError as error:
        return f"{source}:{error.lineno} is not valid Python: {error.msg}"
    if attribute.encode() not in code and b"import *" not in code:
        return f"{source} defines no `{attribute}`"
    return None
