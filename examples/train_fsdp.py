"""Train a transformers Llama in FP8 under FSDP2, on as many GPUs or CPU ranks as torchrun starts.

    torchrun --standalone --nproc-per-node gpu examples/train_fsdp.py
    torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py --device cpu

Each block is checkpointed, compiled and sharded on its own, and its weights are gathered in FP8. The model and the text
are those of train_llama.py, and every rank takes a batch of its own.
"""

import argparse
import os
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from train_llama import LLAMA_8B_WIDE, SMALL, UNTIMED_STEPS, Size, build_model, clock, load_batches, next_byte_loss

import fp8_inductor


def shard(model: nn.Module, mesh: DeviceMesh, fp8_all_gather: bool) -> None:
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    model.gradient_checkpointing_enable()
    if fp8_all_gather:
        fp8_inductor.enable_fp8_all_gather(model)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for block in model.model.layers:
        block.compile(backend="fp8")
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(model: nn.Module, size: Size, batches: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=size.learning_rate, betas=(0.9, 0.95))
    for step, batch in enumerate(batches, 1):
        loss = next_byte_loss(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == UNTIMED_STEPS:
            warm = clock(batches.device)
        if step in (1, size.steps) or step % 20 == 0:
            dist.all_reduce(total := loss.detach())
            say(f"step {step}: loss {total.item() / dist.get_world_size():.3f}")
    tokens = (size.steps - UNTIMED_STEPS) * size.batch * size.length * dist.get_world_size()
    say(f"{tokens / (clock(batches.device) - warm):,.0f} tokens per second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--fp8-all-gather", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    if args.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be over {UNTIMED_STEPS}, since that many are not timed")
    device = torch.device("cpu")
    if args.device == "cuda":
        if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
            parser.error(f"{ranks} ranks need as many GPUs, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))

    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    size = replace(LLAMA_8B_WIDE if args.device == "cuda" else SMALL, steps=args.steps)
    say(f"A {size.layers}-layer Llama of width {size.width}, {size.batch * size.length} tokens a rank, {ranks} ranks")
    batches, _ = load_batches(replace(size, steps=size.steps * ranks))
    model = build_model(size, device).float()
    shard(model, init_device_mesh(args.device, (ranks,)), args.fp8_all_gather)
    train(model, size, batches[rank::ranks].to(device))
    say(fp8_inductor.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
