from dataclasses import replace

import pytest

from nemo_rl.generation.hosted import worker


def pytest_collection_modifyitems(items):
    """Runs the contract one back end and model at a time, so that each engine starts once."""
    places = [index for index, item in enumerate(items) if "case" in item.fixturenames and "contract" in item.nodeid]
    ordered = sorted((items[index] for index in places), key=lambda item: item.callspec.params["case"])
    for index, item in zip(places, ordered, strict=True):
        items[index] = item


@pytest.fixture(scope="module")
def reused_engines():
    """An engine takes half a minute to start, so generators that would launch the same process share the last two."""
    start, running = worker.start_engine, {}

    def shared(hosting, launch, variables):
        key = repr((hosting.plan.engine, replace(launch, rendezvous="")))
        process = running.pop(key, None)
        running[key] = process if process and process.close.alive else start(hosting, launch, variables)
        if len(running) > 2:
            running.pop(next(iter(running))).close()
        return running[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "start_engine", shared)
        yield
    for process in running.values():
        process.close()
