"""The package's imports run one way. The order is in pyproject.toml, under `tool.importlinter`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def lint(folder):
    """In a process of its own, since the linter reconfigures logging. It reads the source and imports none of it."""
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", program, "--no-cache", "--config", ROOT / "pyproject.toml"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_imports_run_one_way():
    done = lint(ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("module", "imported"),
    [
        ("kernels/stray", "fp8_inductor.passes.pipeline"),
        ("passes/match/stray", "fp8_inductor.passes.bound"),
        ("reporting/stray", "torch.fx"),
        ("stray", "json"),  # a new module must be given its place
    ],
)
def test_an_import_that_runs_the_wrong_way_is_named(tmp_path, module, imported):
    package = tmp_path / "fp8_inductor"
    shutil.copytree(ROOT / package.name, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / f"{module}.py").write_text(f"def late():\n    import {imported}\n")
    done = lint(tmp_path)
    assert done.returncode == 1 and f"fp8_inductor.{module.replace('/', '.')}" in done.stdout, done.stdout + done.stderr
