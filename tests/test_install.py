"""Installed into an empty environment outside the checkout, the backend is found by name and runs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys, torch
model, x = torch.nn.Linear(256, 256), torch.randn(32, 256)
assert "fp8_inductor" not in sys.modules
with torch.no_grad():
    got, want = torch.compile(model, backend="fp8", options={"fp8.strict": True})(x), model(x)
assert 0.02 < (got - want).norm() / want.norm() < 0.05
import fp8_inductor
from fp8_inductor.kernels.tuning import HOPPER_TABLE, read_table
assert fp8_inductor.__file__.startswith(sys.prefix) and read_table(HOPPER_TABLE)
print(fp8_inductor.report())
"""


def run(*command, cwd):
    environment = {name: held for name, held in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_backend_runs(route, tmp_path):
    source, home = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "fp8_inductor", source / "fp8_inductor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(home, with_pip=True)
    python = home / "bin" / "python"
    if route == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (what,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *arguments, cwd=source)
        what = f"git+{source.as_uri()}"
    run(python, "-m", "pip", "install", "--no-deps", what, cwd=tmp_path)
    shutil.rmtree(source)
    # torch's gigabytes are borrowed from this environment, behind the new one's own packages.
    packages = home / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert "1 of 1 matmuls run in FP8" in run(python, "-c", PROGRAM, cwd=tmp_path)
    assert "explain" in run(home / "bin" / "fp8-inductor", "--help", cwd=tmp_path)
