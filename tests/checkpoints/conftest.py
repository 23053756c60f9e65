import pytest

from tests.checkpoints.runs import TinyRun


@pytest.fixture
def new_run(tmp_path, tiny_model):
    def make(algorithm="sft", name="run", family="qwen3", **options):
        return TinyRun(tmp_path / name, algorithm, tiny_model(family), **options)

    return make


@pytest.fixture
def run(new_run):
    """Six steps of SFT, which save at every second and keep two checkpoints."""
    return new_run()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny_model):
    """What `run` leaves when nothing disturbs it."""
    run = TinyRun(tmp_path_factory.mktemp("unbroken"), "sft", tiny_model("qwen3"))
    assert run() == 0
    return run.outcome()
