"""The example notebook, in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.library.runs import EXAMPLES


def accuracies(parameters=None):
    """Run the notebook, with other values in its cell of parameters, and return the two accuracies that it prints."""
    notebook = nbformat.read(EXAMPLES / "train_in_a_notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source = parameters or cell.source
    NotebookClient(notebook, timeout=900).execute()
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert "What is" in printed and Path("logs/exp_001/model/config.json").is_file()
    return map(float, re.findall(r"went from (\S+) to (\S+)", printed)[0])


def test_it_runs_with_a_tiny_model(tiny_model):
    assert all(0 <= accuracy <= 1 for accuracy in accuracies(f"MODEL, STEPS = {tiny_model()!r}, 2"))


@pytest.mark.nightly
@pytest.mark.timeout(1800)
def test_it_learns_as_it_is():
    before, after = accuracies()
    print(f"Held-out accuracy went from {before} to {after}")
    assert after > before + 0.15
