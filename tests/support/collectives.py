"""Counts what is sent to all-gathers, where the process group is called."""

import contextlib
from unittest import mock

import torch.distributed as dist

from tests.support.running import Run


@contextlib.contextmanager
def fsdp_traffic():
    """Yields a list of the bytes that each of FSDP2's all-gathers returns. An all-reduce meanwhile is an error."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    sizes, gather = [], getattr(dist, name)

    def counted(output, *args, **kwargs):
        sizes.append(output.nbytes)
        return gather(output, *args, **kwargs)

    with mock.patch.object(dist, name, counted), mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        yield sizes


@contextlib.contextmanager
def graph_traffic():
    """Yields a list of the bytes that each all-gather inside a graph returns, as the graph runs."""
    sizes, call = [], Run.call_function

    def counted(self, target, args, kwargs):
        result = call(self, target, args, kwargs)
        if "all_gather_into_tensor" in str(target):
            sizes.append(result.nbytes)
        return result

    with mock.patch.object(Run, "call_function", counted):
        yield sizes
