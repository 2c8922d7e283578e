"""Which masks are proven. Whatever the verdict, attention must give what it gives in eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.masks import Dropping, operands, with_dynamic_length

pytestmark = pytest.mark.internals
INF, LEAST = float("inf"), torch.finfo(torch.float32).min


def rows(n, **kwargs):
    return torch.arange(n, **kwargs)[:, None]


def causal(n):
    return rows(n) >= torch.arange(n)


def packed(positions):
    """As transformers tells the sequences in one row apart."""
    positions = positions[None].expand(2, -1)
    ids = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    batch, places = torch.arange(2)[:, None, None, None], torch.arange(positions.size(1))
    return causal(positions.size(1)) & (ids[batch, places[:, None]] == ids[batch, places])


def after(mask, change):
    change(mask)
    return mask


def copy_then_change(n):
    mask = causal(n)
    kept = mask.clone()
    mask.fill_(True)
    return kept


def view_then_change(n):
    mask = causal(n)
    view = mask[None]
    mask.logical_not_()
    return view


def refill_then_change(n):
    mask = causal(n)
    view = mask.as_strided((n,), (1,))
    mask.fill_(True)
    view[1:].zero_()
    return mask


@torch.library.custom_op("test_masks::hide", mutates_args=["mask"])
def hide(mask: torch.Tensor) -> None:
    mask[3:, 1] = False


@torch.compiler.allow_in_graph
def hide_unseen(mask):
    mask[3:, 1] = False
    return mask.sum()


CAUSAL = {
    "aranges": lambda n, q: causal(n),
    "strict": lambda n, q: torch.arange(n) < (torch.arange(n) + 1).view(n, 1),
    "both offset": lambda n, q: torch.arange(5, n + 5) <= rows(n) + 5,
    "tril": lambda n, q: torch.ones(n, n, dtype=torch.bool).tril(),
    "not triu": lambda n, q: ~torch.triu(q.new_ones(n, n), diagonal=1).bool(),
    "transposed": lambda n, q: (torch.ones(n, n).triu() == 1).T,
    "flipped": lambda n, q: torch.ones(n, n).triu().flip(0, 1) > 0,
    "sliced": lambda n, q: torch.ones(n + 9, n + 9).tril().bool()[None, None, -n:, 9:],
    "repeated": lambda n, q: causal(n).repeat(8, 1, 1).view(2, 4, n, n),
    "packed": lambda n, q: packed(torch.arange(n) + 7),
    "additive": lambda n, q: torch.full((n, n), -INF).triu(1).type_as(q),
    "where": lambda n, q: torch.where(causal(n), torch.tensor(0.0), LEAST),
    "inverted": lambda n, q: (1.0 - causal(n).float()) * LEAST,
    "in place": lambda n, q: after(torch.zeros(n, n), lambda m: m.masked_fill_(~causal(n), -INF)),
    "copy": lambda n, q: copy_then_change(n),
    "window": lambda n, q: causal(n) & (torch.arange(n) > rows(n) - 40),
    "window of the length": lambda n, q: causal(n) & (rows(n) - torch.arange(n) < n),
    "one chunk": lambda n, q: causal(n) & (rows(n) // 64 == torch.arange(n) // 64),
}
ALL_TRUE = {
    "ones": lambda n, q: torch.ones_like(q[:, :1, None, :, 0], dtype=torch.bool),
    "zeros": lambda n, q: q.new_zeros(n, n),
    "bidirectional": lambda n, q: (rows(n) >= 0).expand(2, 1, n, n),
    "window": lambda n, q: (rows(n) - torch.arange(n)).abs() <= 50,
}
NEITHER, CHANGED = "neither causal nor", "changed in place"
KEPT = {
    "offset by a cache": (lambda n, q: rows(n) + 1 >= torch.arange(n), NEITHER),
    "no diagonal": (lambda n, q: (rows(n) > torch.arange(n)) | (torch.arange(n) == 0), NEITHER),
    "upper": (lambda n, q: causal(n).T, NEITHER),
    "window one short": (lambda n, q: causal(n) & (rows(n) - torch.arange(n) < n - 1), NEITHER),
    "window": (lambda n, q: causal(n) & (rows(n) - torch.arange(n) < 23), NEITHER),
    "prefix": (lambda n, q: causal(n) | (torch.arange(n) < 2), NEITHER),
    "last key": (lambda n, q: torch.arange(n)[None] < n - 1, NEITHER),
    "one batch entry": (lambda n, q: causal(n) | (torch.arange(2) == 1).view(2, 1, 1, 1), NEITHER),
    "one head": (lambda n, q: torch.cat([causal(n).expand(3, n, n), causal(n).T[None]]), NEITHER),
    "slice off the diagonal": (lambda n, q: causal(n + 1)[1:, :-1], NEITHER),
    "scrambled": (lambda n, q: causal(2 * n)[:, :n].reshape(n, 2 * n)[:, n:], NEITHER),
    "two sequences": (lambda n, q: packed(torch.cat([torch.arange(9), torch.arange(n - 9)])), "running sum"),
    "positions in twos": (lambda n, q: packed(torch.arange(n) * 2), "running sum"),
    "chunks": (lambda n, q: causal(n) & (rows(n) // 8 == torch.arange(n) // 8), "chunks"),
    "floats of 0 and 1": (lambda n, q: causal(n).float(), "it adds 1"),
    "mild": (lambda n, q: (~causal(n)) * -1e4, "it adds -10000"),
    "alibi": (lambda n, q: (torch.arange(n) - rows(n)).float().masked_fill(~causal(n), -INF), "bias"),
    "0 times infinity": (lambda n, q: (1.0 - causal(n).float()) * -INF, "it adds nan"),
    "wraps": (lambda n, q: (rows(n) + 120).to(torch.int8) >= (torch.arange(n) + 120).to(torch.int8), "do not fit"),
    "rounds": (lambda n, q: (rows(n) + 250).bfloat16() >= (torch.arange(n) + 250).bfloat16(), "do not fit"),
    "promotes": (lambda n, q: rows(n) + 2**24 >= torch.arange(n).float() + 2**24, "do not fit"),
    "input": (lambda n, q: causal(n) & (q[0, 0, :, 0] < 99), "depends on the input q"),
    "no rule": (lambda n, q: causal(n).roll(1, 0), "no rule for roll"),
    "set": (lambda n, q: after(causal(n), lambda m: m.__setitem__((5, 1), False)), CHANGED),
    "through a view": (lambda n, q: after(causal(n), lambda m: m.diagonal(-2).zero_()), CHANGED),
    "through data": (lambda n, q: after(causal(n), lambda m: m.data[0].fill_(True)), CHANGED),
    "under its view": (lambda n, q: view_then_change(n) | (rows(n) == n - 1), CHANGED),
    "after a refill": (lambda n, q: refill_then_change(n), CHANGED),
    "by an input": (lambda n, q: after(causal(n), lambda m: m.logical_or_(q[0, 0, :, 0] > 0)), CHANGED),
    "as out": (lambda n, q: after(causal(n), lambda m: torch.ge(rows(n) + 2, torch.arange(n), out=m)), CHANGED),
    "by a custom op": (lambda n, q: after(causal(n), hide), CHANGED),
    "by an untraced function": (lambda n, q: after(causal(n), hide_unseen), CHANGED),
}


def attend_with(makers):
    return lambda q, k, v: [F.scaled_dot_product_attention(q, k, v, make(q.size(2), q)) for make in makers]


def compiled(function, **settings):
    """Each call is compared with eager mode."""
    backend = Dropping()
    fast = torch.compile(function, backend=backend, fullgraph=True, **settings)

    def check(*args):
        torch.testing.assert_close(fast(*args), function(*args), equal_nan=True)
        return backend

    return check


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("cases", "form"), [(CAUSAL, "causal"), (ALL_TRUE, "all true")], ids=["causal", "all true"])
def test_every_spelling_is_dropped(cases, form, dynamic):
    check = compiled(attend_with(list(cases.values())))
    backend = check(*(with_dynamic_length(operands()) if dynamic else operands()))
    assert dict(zip(cases, backend.outcomes, strict=True)) == dict.fromkeys(cases, form)
    assert all(call["attn_mask"] is None and call["is_causal"] == (form == "causal") for call in backend.calls)
    if dynamic:
        assert len(check(*operands(37)).graphs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_near_misses_stay_and_say_why(dynamic):
    check = compiled(attend_with([make for make, _ in KEPT.values()]))
    backend = check(*(with_dynamic_length(operands()) if dynamic else operands()))
    assert not {name: row for name, row in zip(KEPT, backend.masks, strict=True) if KEPT[name][1] not in row.reason}


def test_a_window_is_guarded_so_that_a_longer_batch_keeps_its_mask():
    check = compiled(attend_with([CAUSAL["window"]]))
    assert check(*with_dynamic_length(operands(24))).masks[0].guard.endswith("<= 40")
    assert len(check(*operands(40)).graphs) == 1
    assert NEITHER in check(*with_dynamic_length(operands(41))).outcomes[0]
    assert len(check(*operands(90)).graphs) == 2


@pytest.mark.parametrize(("longest", "outcome"), [(40, "causal"), (41, NEITHER)])
def test_a_promised_range_gets_no_guard(longest, outcome):
    check = compiled(attend_with([CAUSAL["window"]]))
    assert outcome in check(*with_dynamic_length(operands(), min=2, max=longest)).outcomes[0]
    assert len(check(*operands(longest)).graphs) == 1


@pytest.mark.parametrize(("queries", "outcome"), [(1, "all true"), (5, "not as many")])
def test_new_tokens_behind_a_cache(queries, outcome):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, rows(q.size(2)) + k.size(2) - q.size(2) >= torch.arange(k.size(2))
        )

    q, *cache = operands(queries, 24)
    assert outcome in compiled(attend)(q, *with_dynamic_length(cache)).outcomes[0]


def test_an_offset_that_changes_between_calls_is_not_taken_for_its_example():
    def attend(q, k, v, offset):
        return F.scaled_dot_product_attention(q, k, v, rows(24) + offset >= torch.arange(24))

    check = compiled(attend)
    assert [check(*operands(), offset).outcomes[0] == "causal" for offset in (0, 3, 30)] == [True, False, False]
    assert "input offset" in check(*operands(), torch.tensor(0)).outcomes[0]
    check(*operands(), torch.tensor(2))


def test_a_causal_mask_in_a_buffer_stays_since_it_may_change():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", causal(32))

        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, self.seen[:24, :24])

    model = Attention()
    check = compiled(model)
    assert check(*operands()).outcomes == ["it depends on the buffer seen, which may change"]
    model.seen[:, :4] = True
    assert len(check(*operands()).graphs) == 1


def test_each_use_of_a_mask_is_judged_as_the_mask_is_then():
    def attend(q, k, v):
        mask, results = causal(24), []
        for change in (lambda: mask.fill_(True), lambda: mask.triu_(), lambda: None):
            results.append(F.scaled_dot_product_attention(q, k, v, mask))
            change()
        return results

    assert compiled(attend)(*operands()).outcomes == ["causal", "all true", "it is neither causal nor all true"]


def test_masks_are_followed_into_checkpoints_but_not_into_branches():
    def attend(q, k, v):
        mask = causal(24)
        first = checkpoint(F.scaled_dot_product_attention, q, k, v, mask, use_reentrant=False)
        branches = lambda: F.scaled_dot_product_attention(q, k, v, mask).contiguous(), lambda: q * 2
        return first, torch.cond(q.sum() < 1e9, *branches)

    backend = compiled(attend)(*(each.clone() for each in operands()))
    assert sorted(backend.outcomes) == ["causal", "it is inside a higher-order op, such as cond"]


def test_a_shared_region_keeps_a_mask_that_differs_between_its_calls():
    @torch.compiler.nested_compile_region
    def region(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask) * 2

    def attend(q, k, v):
        return region(q, k, v, causal(24)), region(q, k, v, causal(24) | True)

    assert "differs between the calls" in compiled(attend)(*(each.clone() for each in operands())).outcomes[0]
