"""The rewrites of gathers and scatters are exact, so they are held to fp32's rounding, with no FP8 in the way."""

import collections
import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_inductor.passes.graph.nodes import op, shape
from fp8_inductor.passes.graph.transaction import transaction
from fp8_inductor.passes.rewrite.scatters import Scatters
from tests.fuzz import experts
from tests.fuzz.case import load
from tests.support.mixtures import COMBINES, DISPATCHES
from tests.support.running import Run

TOKENS, CHOICES, WIDTH = 6, 3, 8


def rewritten(function, *inputs):
    """Checks forward and backward against the graph as it was, NaN for NaN, and counts the ops on wide tensors."""

    def both(*inputs):
        output = function(*inputs)
        leaves = [each for each in inputs if each.requires_grad]
        grad = torch.arange(output.numel()).cos().view_as(output)
        grads = torch.autograd.grad(output, leaves, grad, allow_unused=True)
        return [output, *(each for each in grads if each is not None)]

    module = make_fx(both, select_decomp_table(), tracing_mode="fake")(*inputs)
    with torch.no_grad():
        want = Run(module, []).run(*copy.deepcopy(inputs))
        with transaction(module.graph):
            Scatters(module.graph).run()
        torch.testing.assert_close(
            Run(module, []).run(*copy.deepcopy(inputs)), want, rtol=1e-4, atol=1e-4, equal_nan=True
        )
    tensors = [node for node in module.graph.nodes if node.op == "call_function" and torch.is_tensor(node.meta["val"])]
    wide = [node for node in tensors if len(shape(node)) > 1 and shape(node)[-1] == WIDTH]
    return collections.Counter(op(node) or node.target.overloadpacket.__name__ for node in wide)


def inputs():
    floats = torch.randn(TOKENS, WIDTH), torch.rand(TOKENS, CHOICES), torch.randn(TOKENS * CHOICES, WIDTH)
    return *(each.requires_grad_() for each in floats), torch.randint(5, (TOKENS * CHOICES,))


@pytest.mark.parametrize(
    ("dispatch", "combine"), list(zip(DISPATCHES, [each for each in COMBINES if each != "einsum"], strict=True))
)
def test_every_spelling_becomes_two_gathers_and_two_sums(dispatch, combine):
    def block(x, w, experts, ids):
        order = ids.argsort()
        return COMBINES[combine]((DISPATCHES[dispatch](x, order, CHOICES) * experts).tanh(), order, w, x)

    found = rewritten(block, *inputs())
    assert (found["take_rows"], found["sum_rows"]) == (2, 2)
    assert not found.keys() & {"index", "gather", "index_put", "index_add", "scatter_add"}


@pytest.mark.parametrize("masked_first", [True, False])
def test_a_mask_hides_nan_in_the_weights_only_where_it_did(masked_first):
    def combine(_, w, y, ids):
        ids, order = ids.sort()
        hidden = (ids >= 3)[:, None]
        y, w = y + torch.where(hidden, torch.nan, 0), w.flatten()[order, None] + torch.where(hidden, torch.nan, 0)
        y = y.masked_fill(hidden, 0) * w if masked_first else (y * w).masked_fill(hidden, 0)
        return y[order.argsort()].view(TOKENS, CHOICES, WIDTH).sum(1)

    assert rewritten(combine, *inputs())["sum_rows"] == 1


@pytest.mark.parametrize(("experts", "masks"), [(5, 0), (4, 2)])
def test_a_mask_goes_only_if_no_choice_reaches_it(experts, masks):
    def masked(x, _, y, __):
        ids = x[:, :5].topk(CHOICES).indices.flatten().sort().values
        return y.sin().masked_fill((ids >= experts)[:, None], 0).sin()

    assert rewritten(masked, *inputs())["where"] == masks


@pytest.mark.parametrize(
    ("numbered", "runs"),
    [
        (lambda ids: ids.sort().values, 1),
        (lambda ids: (ids - 2).sort().values.clamp(max=1), 1),
        (lambda ids: ids[ids.argsort()], 1),
        (lambda ids: ids.sort(descending=True).values, 0),
        (lambda ids: ids[ids.flip(0).argsort()], 0),
        (lambda ids: ids, 0),
    ],
)
def test_a_bias_gradient_is_a_sum_of_runs_only_for_sorted_ids(numbered, runs):
    found = rewritten(lambda bias, _, y, ids: (y + bias[numbered(ids)]).sin(), *inputs())
    assert (found["sum_runs"], found["index_put"]) == (runs, 1 - runs)


@pytest.mark.parametrize(
    "index",
    [
        lambda order: order.clamp(min=CHOICES) // CHOICES,
        lambda order: order % TOKENS,
        lambda order: order // (CHOICES + 1),
        lambda order: order.view(TOKENS, CHOICES).argsort().flatten(),
        lambda order: torch.zeros_like(order).index_put((order // 2,), torch.arange(len(order)) // 8, True),
    ],
)
def test_an_index_that_is_not_proven_keeps_its_scatter(index):
    found = rewritten(lambda x, _, y, ids: x.index_add(0, index(ids.argsort()), y).sin(), *inputs())
    assert (found["index_put"], found["sum_rows"]) == (1, 0)


def _traceable_grouped_mm(x, w, offs):
    expert = (torch.arange(len(x))[:, None] >= offs).sum(1)
    return (x[:, None] @ w[expert.clamp(max=len(w) - 1)])[:, 0]


def check_drawn_block(seed):
    case = experts.draw(seed)
    scope = load(replace(case, updates={}).source.replace(".bfloat16()", ""))
    model, given = scope["Model"](), scope["inputs"](case.sizes[0])
    state = dict(model.state_dict(keep_vars=True))

    def block(*tensors):
        return torch.func.functional_call(model, dict(zip(state, tensors, strict=False)), tensors[len(state) :])[0]

    with mock.patch.object(F, "grouped_mm", _traceable_grouped_mm):
        rewritten(block, *state.values(), *given)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 112))
def test_drawn_blocks_keep_their_values(seed):
    check_drawn_block(seed)
