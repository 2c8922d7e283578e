"""A stage that breaks what the next one counts on is caught, before a kernel can give a wrong number."""

from dataclasses import replace

import pytest
import torch

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import E4M3, Format
from fp8_inductor.passes.lower.regions import Region
from fp8_inductor.passes.rewrite.casts import Caster
from tests.support import cases
from tests.support.cases import TOKENS, fp8, matmuls
from tests.support.lockstep import through_kernels
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import error, step

LIES = {
    "where one for each tensor takes": lambda build, x: replace(x, format=Format(E4M3, "tensor")),
    "is torch.float32 under": lambda build, x: replace(x, data=x.data.args[0]),
    "does not lie row by row": lambda build, x: replace(x, data=build(torch.ops.aten.permute.default, x.data, [1, 0])),
}


@pytest.mark.parametrize("message", LIES)
def test_an_operand_that_is_not_as_declared_rolls_the_conversion_back(graphs, monkeypatch, message):
    def quantize(self, build, *args, honest=Caster.quantize):
        return LIES[message](build, honest(self, build, *args))

    monkeypatch.setattr(Caster, "quantize", quantize)
    model, x = cases.one_linear(64, 64), tokens(64, 64)
    with pytest.warns(UserWarning, match=message), torch.no_grad():
        assert error(fp8(model, strict=False)(x), model(x)) < 1e-6
    assert not graphs.fp8_matmuls and message in matmuls()[0]["reason"]


def test_scales_for_blocks_do_not_pass_for_scales_for_rows():
    a, (b, b_scale) = torch.ones(256, 256).to(E4M3), reference.quantize_rows(torch.randn(32, 256))
    with pytest.raises(ValueError, match="not one for each row"):
        reference.scaled_mm(a, torch.ones(2, 2), b, b_scale, None, torch.float32, True)


def test_a_kernel_that_would_use_a_column_sum_early_is_refused(monkeypatch):
    monkeypatch.setattr(Region, "is_sound", lambda region: region.kind != "matmul")
    parts = {name: torch.nn.Linear(64, 64) for name in "ab"}
    model = Lambda(lambda m, x: m.a(x) + m.b(x - x.sum(0, keepdim=True) / TOKENS), **parts)
    with through_kernels(), pytest.raises(Exception, match="before it has computed it"):
        step(fp8(model), model, tokens(TOKENS, 64))
