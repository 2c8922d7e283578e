"""Output heads with their losses, as people spell them, and the checks that all of them must pass."""

import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import nn
from triton.runtime.interpreter import InterpretedFunction

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.loss import chunked
from fp8_inductor.kernels.loss import ops as loss_ops
from tests.support import interpreter
from tests.support.cases import GRADIENT_LIMIT, matmuls, row_errors
from tests.support.yardstick import error

WIDTH, WORDS, IGNORED = 64, 1001, -100
ROW_LIMIT = 0.05  # for the median row of the weight gradient, among words that are no token's target


class Head(nn.Module):
    """`loss(logits, labels)` behind a linear whose logits are spread as a trained model's are."""

    def __init__(self, loss, words=WORDS, bias=False, linear=None, width=WIDTH):
        super().__init__()
        self.loss, self.linear, self.lm_head = loss, linear, nn.Linear(width, words, bias)
        nn.init.normal_(self.lm_head.weight, std=2 / width**0.5)

    def forward(self, x, labels):
        return self.loss(self.linear(self.lm_head, x) if self.linear else self.lm_head(x), labels)


def batch(shape=(4, 75), words=WORDS, dtype=torch.float32, width=WIDTH):
    """A tenth of the labels are ignored, and a few words come up again and again."""
    labels = (torch.rand(shape) ** 3 * words).long()
    return torch.randn(*shape, width).to(dtype).requires_grad_(), labels.masked_fill(torch.rand(shape) < 0.1, IGNORED)


def wide(logits):
    return logits if logits.dtype == torch.float64 else logits.float()


def plain(logits, labels, **settings):
    return F.cross_entropy(wide(logits).flatten(0, -2), labels.flatten(), **settings)


def padded_shift(logits, labels, **settings):
    return plain(logits, F.pad(labels, (0, 1), value=IGNORED)[..., 1:].contiguous(), **settings)


def sliced_shift(logits, labels, **settings):
    return plain(logits[:, :-1].contiguous(), labels[:, 1:], **settings)


def capped(logits, cap=5.0):
    return torch.tanh(logits / cap) * cap


def z_loss(logits):
    return 0.01 * wide(logits).logsumexp(-1).square().mean()


def picked(values, labels):
    return values.gather(-1, labels.clamp_min(0)[..., None])[..., 0]


def results(function, model, x, labels, scale=1.0):
    """The outputs, then the gradients. Each output counts, with weights of its own, and in half precision too."""
    outputs = function(x, labels)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    ends = [each for each in outputs if each.requires_grad]
    grads = [torch.rand(each.shape, generator=generator, device="cpu").mul(16).ceil() / 16 * scale for each in ends]
    grads = [(grad - 0.5 * scale) / 4096 if grad.dim() == 3 else grad for grad in grads]
    leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
    found = torch.autograd.grad(ends, leaves, [grad.to(end) for grad, end in zip(grads, ends, strict=True)])
    return [each.detach().clone() for each in outputs], list(found)


def truth(model, x, labels, scale=1.0):
    exact = copy.deepcopy(model).double()
    return results(exact, exact, x.detach().double().requires_grad_(x.requires_grad), labels, scale)


def absent_rows_error(got, want, labels):
    absent = torch.ones(len(want), dtype=torch.bool, device=want.device).index_fill(0, labels[labels >= 0], False)
    return float(row_errors(got, want)[absent].median())


def assert_right(function, model, x, labels, scale=1.0, output_limit=None):
    """Outputs as without FP8, and gradients as FP8 gives them: close, row by row too, and not exact."""
    (outputs, grads), (true_outputs, true_grads) = (
        results(function, model, x, labels, scale),
        truth(model, x, labels, scale),
    )
    limit = output_limit or max(1e-5, torch.finfo(x.dtype).eps)
    errors = [error(ours, true) for ours, true in zip(outputs, true_outputs, strict=True)]
    assert max(errors) <= limit, errors
    leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
    assert [grad.dtype for grad in grads] == [leaf.dtype for leaf in leaves]
    errors = [error(ours, true) for ours, true in zip(grads, true_grads, strict=True)]
    assert 1e-3 < max(errors) <= (output_limit or 0) * 3 + GRADIENT_LIMIT, errors
    for leaf, ours, true in zip(leaves, grads, true_grads, strict=True):
        if leaf is model.lm_head.weight and not output_limit:
            assert absent_rows_error(ours, true, labels) <= 1.3 * ROW_LIMIT  # a few hundred tokens average out less


def route():
    """How the report says that the head's gradient is made: "proven", "measured", or "" if it is not in e5m2."""
    rows = [row for row in matmuls() if row["role"] != "forward" and "lm_head" in row["module"]]
    sources = {
        row["operands"][0]["scale_source"] if row["fp8"] and row["operands"][0]["producer"] == "cross-entropy" else ""
        for row in rows
    }
    (source,) = sources
    return source


def in_chunks(graphs):
    return graphs.count(loss_ops.linear_softmax_rows) > 0 and graphs.count(loss_ops.softmax_rows) == 0


@contextlib.contextmanager
def kernels_in_interpreter():
    """`chunked` then runs on the CPU, with the reference in place of the library's FP8 matmul."""
    interpreter.InterpreterLauncher({}, [])  # which asks what cannot be asked once the interpreter has run

    def launch(kernel, grid, *args, num_warps, **constants):
        kernel.fn.__globals__["core"] = tl.core  # The interpreter patches the modules that it sees.
        with (
            interpreter._fast_interpreter(),
            interpreter._faithful_interpreter(),
            interpreter._stores_only_into(filter(torch.is_tensor, args)),
        ):
            InterpretedFunction(kernel.fn)[grid](*args, **constants)

    with (
        mock.patch.object(chunked, "launch", launch),
        mock.patch.object(chunked.torch_mm, "scaled_mm", reference.scaled_mm),
    ):
        yield
