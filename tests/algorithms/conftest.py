import json
from types import SimpleNamespace

import pytest
import yaml

from nemo_rl.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`command("grpo", recipe, *overrides)` runs in a scratch folder, and gives what it printed and left."""
    monkeypatch.chdir(tmp_path)

    def run(name, recipe, *overrides):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        capsys.readouterr()
        status = main([name, "--config", "recipe.yaml", *overrides])
        out, err = capsys.readouterr()
        folder = max(tmp_path.glob("logs/exp_*"), default=None)

        def lines(name):
            return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]

        return SimpleNamespace(status=status, out=out, err=err, folder=folder, lines=lines)

    return run
