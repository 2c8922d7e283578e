"""Runs checks on gloo ranks over loopback: `python -m tests.support.gloo FOLDER RANKS:MODULE:FUNCTION ...`.

Each check takes the mesh and a folder that all share. The ranks are forked, so that torch is imported once.
"""

import collections
import datetime
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.running import through_reference
from tests.workflows.common import forced

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_PATIENCE = datetime.timedelta(minutes=3)  # after which a rank that waits in a collective raises


def run_python(*arguments, timeout=900):
    """Returns what it printed. Any ranks that it starts end with it."""
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | ENVIRONMENT, "start_new_session": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **settings) as job:
        try:
            printed, _ = job.communicate(timeout=timeout)
        except BaseException:
            os.killpg(job.pid, signal.SIGTERM)
            raise
    assert job.returncode == 0, printed
    return printed


def assert_checks_pass(checks, folder):
    """`checks` lists the functions for each number of ranks."""
    names = (f"{ranks}:{each.__module__}:{each.__name__}" for ranks, listed in checks.items() for each in listed)
    print(run_python("-m", __name__, folder, *names))
    for ranks, listed in checks.items():
        for rank in range(ranks):
            outcomes = json.loads((folder / f"{rank}_of_{ranks}.json").read_text())
            assert list(outcomes) == [check.__name__ for check in listed]
            assert not any(outcomes.values()), f"rank {rank} of {ranks}:\n" + "\n".join(outcomes.values())


def _run_rank(rank, ranks, checks, folder):
    dist.init_process_group("gloo", f"file://{folder / f'store_{ranks}'}", _PATIENCE, world_size=ranks, rank=rank)
    mesh, outcomes = init_device_mesh("cpu", (ranks,)), {}
    for check in checks:
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            with through_reference() as graphs, forced():
                check(mesh, folder)
            assert graphs.fp8_matmuls, "nothing ran in FP8"
            outcomes[check.__name__] = ""
        except Exception:
            outcomes[check.__name__] = traceback.format_exc(-4)
            print(f"rank {rank} of {ranks}: {outcomes[check.__name__]}", file=sys.stderr)
    (folder / f"{rank}_of_{ranks}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


def main(folder, *names):
    checks = collections.defaultdict(list)
    for ranks, module, function in (name.split(":") for name in names):
        checks[int(ranks)].append(getattr(importlib.import_module(module), function))
    # The first compile loads the compiler, once for all ranks. Autograd's threads would not survive the fork.
    with through_reference(), forced(), torch.no_grad():
        torch.compile(torch.nn.Linear(16, 16), backend="fp8")(torch.ones(16, 16))
    for ranks, listed in checks.items():
        torch.multiprocessing.start_processes(_run_rank, (ranks, listed, Path(folder)), ranks, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
