"""Loads a user's class or function that a recipe names by dotted path or as `file.py:name`, or holds as an object."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from nemo_rl.errors import UserError

OBJECT_PREFIX = "<object>:"
_PASS_AGAIN = "it was an object in the program that started the run; pass it again, or write `file.py:name`"


class ObjectName(str):
    """The name that stands in a recipe for an object that the user passed, such as `<object>:shorter`.

    As text it is only that name, which is all that gets stored. Pickled, it takes a copy of the object as it then is,
    so `load` works in every process that is sent the name, or a section of the recipe that holds it.
    """

    _fetch: Any
    _arrived_as: bytes | str | None = None

    @classmethod
    def of(cls, target: Any, name: str) -> Self:
        self = cls(name)
        self._fetch = lambda: target
        return self

    def _pickled(self) -> bytes | str:
        """The object's pickle, or why it has none. That is an error only for a process that loads the object."""
        import cloudpickle

        try:
            return self._arrived_as or cloudpickle.dumps(self._fetch())
        except Exception as error:  # an object's own `__reduce__` may raise anything
            return (
                f"it has to be copied to other processes, and cannot be pickled ({describe(error)}); "
                "make locks, connections and the like inside it, or move it to a file and write `file.py:name`"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (str(self), self._pickled())

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _received(text: str, pickled: bytes | str) -> ObjectName:
    """Rebuild an `ObjectName` in another process. The object is unpickled only if that process loads it."""

    def fetch() -> Any:
        if isinstance(pickled, str):
            raise UserError(pickled)
        try:
            return pickle.loads(pickled)
        except Exception as error:
            fix = "what it imports must be importable there too"
            raise UserError(f"unpickling it in another process raised {describe(error)}; {fix}") from error

    name = ObjectName(text)
    name._fetch, name._arrived_as = functools.cache(fetch), pickled
    return name


def name_of(target: Any) -> str:
    """Return the name of a function or class, of what a partial wraps, or else of an object's class."""
    if isinstance(target, functools.partial) and not hasattr(target, "__name__"):
        return name_of(target.func)
    name = getattr(target, "__name__", None)
    return name if isinstance(name, str) else type(target).__name__


def load(name: str, key: str) -> Any:
    """Import and return the object that `name` points to. `key` is the recipe key that holds `name`, for messages."""
    if isinstance(name, ObjectName):
        try:
            return name._fetch()
        except UserError as error:
            raise UserError(f"{key}={name}: {error}") from error
    if name.startswith(OBJECT_PREFIX):
        raise UserError(f"{key}={name}: {_PASS_AGAIN}")
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source or attribute == "py":
        raise UserError(f"{key}={name} does not name an object; write `file.py:name` or `package.module.name`")
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"{key}={name}: there is no file {Path(source).absolute()}")
    try:
        module = _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise UserError(f"{key}={name}: importing {source} raised {describe(error)}") from error
    if not hasattr(module, attribute):
        raise UserError(f"{key}={name}: {source} defines no `{attribute}`")
    return getattr(module, attribute)


def cannot_load(target: str) -> str | None:
    """Return why `load` would fail in another process, as far as that shows without running the user's code."""
    if isinstance(target, ObjectName):
        return pickled if isinstance(pickled := target._pickled(), str) else None
    if target.startswith(OBJECT_PREFIX):
        return _PASS_AGAIN
    source, _, attribute = target.rpartition(":" if ":" in target else ".")
    if not source or (source.startswith(".") and not source.endswith(".py")) or attribute in ("", "py"):
        return "it names no object; write `file.py:name` or `package.module.name`"
    if not source.endswith(".py"):
        package = source.partition(".")[0]
        if package == "__main__" or (package in sys.modules and sys.modules[package].__spec__ is None):
            return (
                f"it runs in a process of its own, which cannot import this one's `{package}`; "
                f"move `{attribute}` to a file, and write `file.py:{attribute}`"
            )
        found = importlib.util.find_spec(package)
        return None if found else f"there is no module {package}; for a file, write `file.py:name`"
    try:
        code = Path(source).read_bytes()
        compile(code, source, "exec")
    except OSError as error:
        return f"cannot read {Path(source).absolute()}: {error.strerror}"
    except SyntaxError as error:
        return f"{source}:{error.lineno} is not valid Python: {error.msg}"
    script = getattr(sys.modules["__main__"], "__file__", "")
    if Path(source).resolve() == Path(script).resolve() and b"__main__" not in code:
        return (
            f"importing {source} would run the whole script again; "
            f'move `{attribute}` to another file, or the script\'s work under `if __name__ == "__main__":`'
        )
    if attribute.encode() not in code and b"import *" not in code:
        return f"{source} defines no `{attribute}`"
    return None


def parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Return a callable's parameters by name, with `*args` under `*` and `**kwargs` under `**`."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    try:
        signature = inspect.signature(getattr(function, "forward", function))  # a torch module's own takes anything
    except (TypeError, ValueError):
        return {}
    return {stars.get(own.kind, name): own for name, own in signature.parameters.items()}  # pyright: ignore[reportCallIssue, reportArgumentType]


def asked_for(name: str | None) -> set[str]:
    """Return the names of a function's `parameters`. There are none if it cannot be loaded, which `load` reports."""
    if not name or (not isinstance(name, ObjectName) and cannot_load(name)):
        return set()
    try:
        return set(parameters(load(name, "")))
    except UserError:
        return set()


def describe(error: BaseException) -> str:
    """Summarise an exception from a user's code in one line: its type, its text, and their last line that ran."""
    not_theirs = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(not_theirs)]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def _import_file(path: Path) -> ModuleType:
    """Import a file once. Its module's name includes a hash of its path, so that equal file names do not clash."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that the file can import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
