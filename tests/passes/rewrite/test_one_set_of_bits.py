"""A forward's bits depend on neither `requires_grad` nor grad mode, and the weight gradient pays nothing for that."""

import collections
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.formats import E4M3, E5M2
from tests.real_size import planning, runs
from tests.support import cases, programs
from tests.support.cases import assert_all_fp8, fp8, in_fp64
from tests.support.forwards import formulas, in_each_mode
from tests.support.lockstep import through_kernels
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import error, step
from tests.workflows.common import OPTIONS


def assert_one_set_of_bits(model, x, **options):
    outputs = in_each_mode(model, lambda module: fp8(module, **options), x)
    assert all(row["fp8"] for row in cases.matmuls(role="forward"))
    assert [name for name, output in outputs.items() if not torch.equal(output, outputs["training"])] == []
    assert error(outputs["training"], model(x)) > 0.003


@pytest.mark.parametrize(
    "options",
    [{}, {"scaling": "proven"}, {"scaling": "tensorwise"}, {"bounds": {"up": {"grad_output": 9.0}}}],
    ids=["default", "proven", "tensorwise", "gradient_bound"],
)
def test_every_way_to_find_a_scale_gives_one_set_of_bits(device, options):
    assert_one_set_of_bits(cases.mlp(hidden=256), torch.randn(cases.TOKENS, 128), **options)


@pytest.mark.slow
@pytest.mark.parametrize("build", [programs.gelu_block, programs.swiglu_block])
def test_the_kernels_give_one_set_of_bits_in_bfloat16(build):
    model, (x,) = programs.in_bfloat16(build)
    with through_kernels(in_step=False) as graphs:
        assert_one_set_of_bits(model, x)
    assert any("fp8_rows" in source for source in graphs.sources)


def test_a_bounds_last_bit_changes_no_byte(graphs):
    """Its sums run in another order where a kernel has another tile."""
    model, x = cases.mlp(hidden=256), torch.randn(cases.TOKENS, 128)
    with torch.no_grad():
        function = fp8(model)
        want = function(x)
        for node in graphs.forward[0].graph.find_nodes(op="call_function", target=ops.guard):
            scale = node.args[0]
            with scale.graph.inserting_before(scale):
                scale.update_arg(0, scale.graph.call_function(torch.ops.aten.mul.Tensor, (scale.args[0], 1 + 2**-22)))
        assert graphs.count(ops.guard) == 1 and torch.equal(function(x), want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt2", {"n_embd": 1024, "n_head": 16}),
        (
            "llama",
            {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
        ),
    ],
)
def test_blocks_of_real_width_give_one_set_of_bits_on_a_gpu(kind, sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, vocab_size=256, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        x = 0.05 * torch.randn(4, 1024, config.hidden_size, dtype=torch.bfloat16)
    for vector in (each for each in model.parameters() if each.dim() == 1):
        vector.data += 0.1 * torch.randn_like(vector)

    def by_block(model):
        for block in model.h if kind == "gpt2" else model.layers:
            block.compile(backend="fp8", options=OPTIONS)
        return lambda x: model(inputs_embeds=x).last_hidden_state

    plain = model(inputs_embeds=x).last_hidden_state
    outputs = in_each_mode(model, by_block, x)
    assert cases.matmuls() and all(row["fp8"] for row in cases.matmuls())
    assert [name for name, output in outputs.items() if not torch.equal(output, outputs["training"])] == []
    assert error(outputs["training"], plain) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["llama3_8b", "vit_large"])
def test_real_layers_compute_and_round_alike_with_and_without_gradients(layer, monkeypatch):
    monkeypatch.setattr(planning, "_launches", lambda graph: [(each, None) for each in formulas(graph)])
    written = []
    for run, train in (("train_16384", True), ("infer_16384", False)):
        module, kwargs = runs.build(layer, run)
        (plan,) = planning.plans(module.requires_grad_(train), kwargs, train, [runs.SETTINGS["forced"]])
        written.append(collections.Counter(plan["kernels"]["forward"]))
    trained, frozen = written
    assert not frozen - trained and sum(dtype == str(E4M3) for _, dtype, _ in frozen.elements()) >= 8


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_paired_scale_fits_its_values_and_makes_a_power_of_2_with_its_partner(dtype):
    bound, partner = torch.exp2(torch.empty(2, 4096, 1).uniform_(-100, 127.99))
    scale = reference.scale_for(bound, dtype, True, partner).double()
    used = bound / scale / torch.finfo(dtype).max
    assert used.min() > 0.5 - 1e-6 and used.max() < 1 + 1e-6
    exponent = (scale * partner).log2()
    assert (exponent - exponent.round()).abs().max() < 1e-6


def test_a_partner_that_is_not_finite_spoils_no_scale_but_a_bound_does():
    odd = torch.tensor([math.nan, math.inf])
    assert reference.scale_for(torch.ones(2), E4M3, True, odd).isfinite().all()
    assert reference.scale_for(odd, E4M3, True, torch.ones(2)).isnan().all()


WEIGHT_GRADIENTS = {
    "one_linear": (lambda m, x, y: m.a(x) + y, {}),
    "one_gradient_for_two_inputs": (lambda m, x, y: m.a(x) + m.b(y), {}),
    "transposed": (lambda m, x, y: F.linear(x.T.contiguous().T, m.a.weight).T.contiguous().T + y, {}),
    "forward_left_alone": (lambda m, x, y: m.a(x) + y, {"roles": ["dgrad", "wgrad"]}),
    "gradient_bound": (lambda m, x, y: m.a(x) + y, {"bounds": {"a": {"grad_output": 6.0}}}),
}


@pytest.mark.parametrize("name", WEIGHT_GRADIENTS)
def test_a_weight_gradients_operands_are_rounded_once(graphs, name):
    """Two roundings of either operand would make the error 4.5%."""
    function, options = WEIGHT_GRADIENTS[name]
    linears = {key: nn.Linear(256, 256, False) for key in ("ab" if "two" in name else "a")}
    model, inputs = Lambda(function, **linears), [tokens(400, 256), tokens(400, 256)]
    got, want = step(fp8(model, **options), model, *inputs), in_fp64(model, *inputs)
    assert graphs.count(ops.rescale) == 2 * len(linears)
    assert all(0.035 < error(ours, true) < 0.039 for ours, true in zip(got[3:], want[3:], strict=True))


def test_siblings_share_one_cast_of_their_input_though_one_is_frozen(graphs):
    model = cases.swiglu()
    model.gate.requires_grad_(False)
    step(fp8(model), model, tokens(cases.TOKENS, 128))
    assert_all_fp8(8)
    assert len(graphs.forward[0].graph.find_nodes(op="call_function", target=ops.cast)) == 4
