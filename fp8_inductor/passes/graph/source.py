"""Where in the user's model a node comes from."""

import os
import re
from pathlib import Path

import torch
from torch import fx

from fp8_inductor.names import dotted

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_NOT_THE_USERS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    *(f"{Path(__file__).parents[2] / part}{os.sep}" for part in ("weights", "kernels", "inspect")),
    "<eval_with_key",
    "<frozen",
)


def module_name(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return dotted(next(reversed(stack.values()))[0]) if stack else ""


def is_users(filename: str) -> bool:
    """Whether a frame's file is outside torch, generated code and what this package puts into a model."""
    return not filename.startswith(_NOT_THE_USERS)


def source_line(node: fx.Node) -> str:
    """The innermost frame of the user's."""
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if is_users(frame[0])]
    return ":".join(frames[-1]) if frames else ""
