"""An independent FP8 linear to measure against: every matmul rounds both operands afresh, along its inner axis."""

import copy
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def rounded(x, dim):
    peak = x.double().abs().amax(dim, keepdim=True).clamp_min(1e-300)
    scale = torch.exp2(torch.ceil(torch.log2(peak / 448)))
    return ((x.double() / scale).float().to(torch.float8_e4m3fn).double() * scale).to(x.dtype)


class Yardstick(TorchDispatchMode):
    """`leave(a, b)` says which matmuls keep their precision."""

    def __init__(self, leave=lambda a, b: False):
        super().__init__()
        self.leave = leave

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _MATMULS:
            *bias, a, b = args
            if a.numel() and b.numel() and not self.leave(a, b):
                args = (*bias, self.rounded(a, -1), self.rounded(b, -2))
        return func(*args, **(kwargs or {}))

    def rounded(self, x, dim):
        return rounded(x, dim)


class Dithered(Yardstick):
    """Its scales are off by a random factor, so that each seed rounds differently, and about as well."""

    def __init__(self, seed, per_row=True, e5m2_gradients=False):
        super().__init__()
        self.random, self.per_row, self.e5m2_gradients = random.Random(seed).random, per_row, e5m2_gradients
        self.forward_operands = {}

    def rounded(self, x, dim):
        if torch._C._current_graph_task_id() < 0:
            self.forward_operands[x.untyped_storage().data_ptr()] = x
        is_gradient = x.untyped_storage().data_ptr() not in self.forward_operands
        dtype = torch.float8_e5m2 if is_gradient and self.e5m2_gradients else torch.float8_e4m3fn
        peak = x.float().abs().amax(dim if self.per_row else (-2, -1), keepdim=True).clamp_min(1e-30)
        scale = peak * (2 ** self.random() / torch.finfo(dtype).max)
        return ((x / scale).to(dtype).float() * scale).to(x.dtype)


def error(got, want):
    """Relative, in the L2 norm."""
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double()
    return float((got - want).norm() / want.norm())


def step(function, model, *inputs, grad=None):
    """The output, then the gradients of the inputs and parameters that take one."""
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    output = function(*inputs)
    if not (leaves and output.requires_grad):
        return [output]
    if grad is None:
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(output)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def assert_close(got, model, *inputs, grad=None, leave=lambda a, b: False):
    """Eager's dtypes, and at most 1.15 times the yardstick's error, in each result that FP8 touches."""
    want = step(model, model, *inputs, grad=grad)
    with Yardstick(leave):
        yardstick = step(model, model, *inputs, grad=grad)
    exact = copy.deepcopy(model).double()
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    if grad is None and want[0].is_floating_point():
        grad = torch.randn(want[0].shape, generator=torch.Generator().manual_seed(1), device="cpu").to(want[0])
    truth = step(exact, exact, *wide, grad=grad.double())
    for position, (ours, eager, theirs, true) in enumerate(zip(got, want, yardstick, truth, strict=True)):
        assert ours.dtype == eager.dtype
        # A result that no matmul feeds, like the last bias's gradient, has only its dtype's rounding.
        limit = max(1.15 * error(theirs, true), 4 * torch.finfo(eager.dtype).eps)
        assert error(ours, true) <= limit, f"result {position}: {error(ours, true):.4f} against {limit:.4f}"
