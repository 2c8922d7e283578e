import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.gloo import assert_checks_pass, run_python
from tests.workflows import gathered_ranks as gathered
from tests.workflows import ranks
from tests.workflows import sequence_ranks as sequence
from tests.workflows.common import forced

pytestmark = pytest.mark.slow


@pytest.mark.internals
def test_two_gloo_ranks_are_close_to_one_process(tmp_path):
    assert_checks_pass({2: ranks.CHECKS}, tmp_path)


@pytest.mark.longest
def test_fp8_all_gathers_on_two_ranks_on_three_with_uneven_shards_and_on_four(tmp_path):
    """One test, since the runs on three and four ranks resume what two ranks saved."""
    three = [gathered.trains_and_resumes, gathered.stacked_experts]
    two = [*three, gathered.weights_that_are_gathered_as_before, sequence.tokens_and_gradients_are_gathered_in_fp8]
    two += [sequence.ranks_that_convert_differently_gather_as_before, sequence.a_gather_written_by_hand]
    two += [sequence.a_bias_keeps_its_gradient_in_bf16_under_a_checkpoint]
    four = [gathered.trains_and_resumes, gathered.with_tensor_parallelism, gathered.other_ways_to_shard]
    assert_checks_pass({2: two, 3: three, 4: four}, tmp_path)


def test_the_example_trains_under_torchrun():
    pytest.importorskip("transformers")
    launch = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launch += ["--local-addr", "127.0.0.1", "-m", "tests.workflows.example_rank"]
    printed = run_python("-m", "torch.distributed.run", *launch, "--device", "cpu", "--steps", 12)
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.7 * first and "21 of 21 matmuls run in FP8" in printed


@pytest.mark.gpu
@pytest.mark.parametrize("check", [ranks.fsdp2, *ranks.ON_STORED_WEIGHTS, gathered.matches_plain_fsdp2])
def test_under_nccl_on_one_card(check, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        mesh = init_device_mesh("cuda", (1,))
        with forced():
            check(mesh, tmp_path)
    finally:
        dist.destroy_process_group()
