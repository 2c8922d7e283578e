"""What the FP8 all-gather costs a Llama 3 8B block stack, as one NCCL rank: `python -m bench.all_gather`.

Each contender has a process of its own. They compile side by side, and then take turns on the card.
"""

import os
import statistics
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import ProfilerActivity, profile

import fp8_inductor
from bench.card import Card
from bench.models import LlamaBlock

BLOCKS, SHAPE = 4, (2, 4096, 4096)
POLICY = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def build(gathered: bool) -> nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.Sequential(*(LlamaBlock(SHAPE[-1]) for _ in range(BLOCKS)))
    for block in fp8_inductor.enable_fp8_all_gather(model) if gathered else model:
        block.cos, block.sin = block.cos.bfloat16(), block.sin.bfloat16()
        block.compile(backend="fp8", options={"fp8.strict": True})
        fully_shard(block, mp_policy=POLICY)
    return fully_shard(model, mp_policy=POLICY)


def contend(gathered: int, folder: Path, barrier: Barrier) -> None:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), world_size=1, rank=0)
    card, model = Card("cuda", folder / "card.lock"), build(bool(gathered))
    x = torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def step() -> None:
        model.zero_grad()
        x.grad = None
        model(x).backward(x.detach())

    step()
    barrier.wait(600)
    with card.alone():
        torch.cuda.reset_peak_memory_stats()
        ms = statistics.median(card.elapsed_ms(lambda: [step() for _ in range(3)]) / 3 for _ in range(5))
        peak = torch.cuda.max_memory_allocated() / 2**20
        began = time.perf_counter()
        step()
        host_ms = (time.perf_counter() - began) * 1e3
        card.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            step()
            card.synchronize()
    barrier.wait(600)  # What follows uses the card too.
    kernel_ms = sum(event.device_time_total for event in trace.key_averages()) / 1e3
    rows = [row for row in fp8_inductor.report().to_dict()["matmuls"] if row["fp8"]]
    cast = sum(row["operands"][1]["producer"] != "gathered" for row in rows if row["role"] == "forward")
    digest = int(model(x).detach().view(torch.int16).sum())
    print(
        f"{card.name()}, {'with' if gathered else 'without'} the FP8 gather: {ms:.1f} ms, "
        f"kernels {kernel_ms:.1f} ms, host {host_ms:.1f} ms, peak {peak:.0f} MiB, "
        f"{len(rows)} matmuls in FP8, {cast} weights cast in forward, sum of the output's bits {digest}",
        flush=True,
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        both = torch.multiprocessing.get_context("spawn").Barrier(2)
        torch.multiprocessing.spawn(contend, (Path(scratch), both), nprocs=2)
