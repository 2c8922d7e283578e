"""DDP starts by broadcasting every parameter, and gloo has no float8. So stored bytes are sent as integers."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8_inductor.kernels.formats import E4M3


@cache
def let_ddp_send_float8() -> None:
    """DDP has no hook between taking a model and sending it, so this wraps the function that sends."""
    if not dist.is_available():
        return
    send = dist._broadcast_coalesced

    def send_float8_as_bytes(process_group: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        send(
            process_group, [each.view(torch.uint8) if each.dtype == E4M3 else each for each in tensors], *args, **kwargs
        )

    vars(dist)["_broadcast_coalesced"] = send_float8_as_bytes
