"""Finds out whether a user's object can be loaded, without running their code."""

import importlib.util
from pathlib import Path


def cannot_load(target: str) -> str | None:
    """Why not, or None."""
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
