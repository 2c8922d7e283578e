import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.workflows import ranks
from tests.workflows.common import forced

pytestmark = pytest.mark.slow


def run_two_ranks(folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    commands = ([sys.executable, "-m", ranks.__name__, str(rank), str(folder)] for rank in range(2))
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) for command in commands]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.internals
def test_two_gloo_ranks_are_close_to_one_process(tmp_path):
    outcomes = run_two_ranks(tmp_path)
    assert [list(rank) for rank in outcomes] == [[check.__name__ for check in ranks.CHECKS]] * 2
    failures = [failure for rank in outcomes for failure in rank.values() if failure]
    assert not failures, "\n".join(failures)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [ranks.fsdp2, *ranks.ON_STORED_WEIGHTS], ids=lambda check: check.__name__)
def test_under_nccl_on_one_card(tmp_path, monkeypatch, check):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        mesh = init_device_mesh("cuda", (1,))
        with forced():
            check(mesh)
    finally:
        dist.destroy_process_group()
