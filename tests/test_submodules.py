import pytest

from nemo_rl.cluster.venvs.catalogue import SUBMODULES
from tools import pins
from tools.check_submodules import faults, git


def repository(folder):
    folder.mkdir()
    git(folder, "init", "--quiet")
    return folder


def commit(folder, message):
    git(folder, "-c", "user.name=t", "-c", "user.email=t@example.invalid", "commit", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


@pytest.mark.parametrize(
    ("new", "expected"),
    [("second", None), ("third", None), ("first", "is behind"), ("fork", "not descended"), ("lost", "on no branch")],
)
def test_a_pin_may_stay_or_move_forward_and_nothing_else(tmp_path, new, expected):
    library, project = repository(tmp_path / "library"), repository(tmp_path / "project")
    commits = {name: commit(library, name) for name in ("first", "second", "third")} | {"lost": "1" * 40}
    git(library, "checkout", "-b", "side", commits["first"])
    commits["fork"] = commit(library, "fork")
    (project / ".gitmodules").write_text(f'[submodule "lib"]\npath = 3rdparty/a lib\nurl = {library}\n')
    git(project, "add", ".gitmodules")
    for name in ("second", new):
        git(project, "update-index", "--add", "--cacheinfo", f"160000,{commits[name]},3rdparty/a lib")
        commit(project, name)
    found = list(faults(project, "HEAD~", "HEAD"))
    assert [expected in fault for fault in found] == [True] * bool(expected)


def test_each_back_end_with_a_source_checkout_is_a_submodule():
    declared = git(pins.ROOT, "config", "--file", ".gitmodules", "--get-regexp", r"\.path$").split()[1::2]
    assert declared == [f"3rdparty/{folder}" for folder, _ in SUBMODULES.values()]
