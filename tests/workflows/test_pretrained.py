"""Pretrained language models under the default options, against fp32 and the yardstick. See docs/accuracy.md."""

import pytest

from bench import accuracy, log_ratios
from tests.workflows.common import rows

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("name", accuracy.MODELS)
def test_every_block_is_converted_and_as_accurate_as_the_yardstick(name):
    subject = accuracy.Subject(name, windows=1)
    yardstick, ours = subject.yardstick(), subject.measure("default", budgets=())
    assert ours["converted"] == ours["linears"] >= 48
    assert 0.5 * yardstick["kl"] < ours["kl"] <= 1.15 * yardstick["kl"]

    # One figure for a whole model can hide a layer that has lost half its precision.
    operands = ours["operands"]
    assert any(each["scale"] == "proven" for each in operands) == ("gpt2" in name)  # SmolLM2's MLPs are gated
    assert sum(each["operand"] == "grad_output" for each in operands) == ours["linears"]
    assert not [each for each in operands if not each["db"] >= each["row_db"] - 0.5]
    assert len(ours["wgrads"]) == ours["linears"]
    assert not [
        each for each in ours["wgrads"] if not each["error"] <= max(1.15 * each["yardstick"], each["worst_draw"])
    ]
    assert sum(each["error"] for each in ours["wgrads"]) <= sum(each["yardstick"] for each in ours["wgrads"])


def test_a_policy_and_its_frozen_copy_have_log_ratios_of_exactly_0():
    *on_the_backend, plain = log_ratios.log_ratios(accuracy.MODELS[1], sequences=1).values()
    assert len(rows(role="forward", fp8=True)) == 3 * 7
    assert not any(ratios.any() for ratios in on_the_backend) and 0.05 < plain.square().mean().sqrt() < 0.5
