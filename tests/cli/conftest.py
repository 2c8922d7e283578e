import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from fp8_inductor.cli.commands import main

MODELS = str(Path(__file__).with_name("models.py"))


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder. `:name` stands for that factory of models.py."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        words = [f"tests.cli.models{word}" if word.startswith(":") else word for word in map(str, words)]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
