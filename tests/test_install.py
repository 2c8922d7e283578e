"""Installed into an empty environment outside the checkout, the backend is found by name and runs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys, torch
from torch._inductor import config
# Probing the processor and precompiling headers would take most of the time.
config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = False, False
model, x = torch.nn.Linear(256, 256), torch.randn(32, 256)
assert "fp8_inductor" not in sys.modules
with torch.no_grad():
    got, want = torch.compile(model, backend="fp8", options={"fp8.strict": True})(x), model(x)
assert 0.02 < (got - want).norm() / want.norm() < 0.05
import fp8_inductor
from fp8_inductor.kernels.cards.tuning import HOPPER_TABLE, read_table
assert fp8_inductor.__file__.startswith(sys.prefix) and read_table(HOPPER_TABLE)
print(fp8_inductor.report())
"""


def run(*command, cwd):
    environment = {name: held for name, held in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def installed(folder):
    """The package's files and its entry points, each with its bytes."""
    paths = [*(folder / "fp8_inductor").rglob("*"), *folder.glob("fp8_inductor-*/entry_points.txt")]
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file()}


def test_a_wheel_and_git_install_the_same_backend_and_it_runs(tmp_path):
    source, home = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "fp8_inductor", source / "fp8_inductor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *arguments, cwd=source)
    venv.create(home, with_pip=True)
    python = home / "bin" / "python"
    packages = home / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    install = (python, "-m", "pip", "install", "--no-deps", "--no-compile")
    run(*install, "--target", tmp_path / "from_git", f"git+{source.as_uri()}", cwd=tmp_path)
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    run(*install, *tmp_path.glob("*.whl"), cwd=tmp_path)
    shutil.rmtree(source)
    assert installed(tmp_path / "from_git") == installed(packages)
    # torch's gigabytes are borrowed from this environment, behind the new one's own packages.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert "1 of 1 matmuls run in FP8" in run(python, "-c", PROGRAM, cwd=tmp_path)
    assert "explain" in run(home / "bin" / "fp8-inductor", "--help", cwd=tmp_path)
