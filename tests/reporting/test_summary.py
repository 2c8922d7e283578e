"""The lines under the table: FP8's share of the arithmetic, the estimated gain, and what would raise it."""

import pytest
import torch
from torch import nn

import fp8_inductor
from fp8_inductor.reporting.summary import CUDA_GRAPHS
from tests.real_size.runs import build
from tests.support import cases
from tests.support.programs import Lambda, tokens


def explain(build, *shape, train=False, **options):
    with torch.device("meta"):
        model, x = build().bfloat16(), torch.empty(shape, dtype=torch.bfloat16, requires_grad=train)
    return fp8_inductor.explain(model, (x,), options={"fp8.target": "h100", **options}, train=train)


def with_head():
    parts = {"mlp": cases.mlp(width=2560, hidden=10240), "head": nn.Linear(2560, 262144, bias=False)}
    return Lambda(lambda m, x: m.head(m.mlp(x)), **parts)


def test_a_head_that_dwarfs_the_other_linears_does_not_stop_them():
    data = explain(with_head, 32768, 2560, train=True).to_dict()
    assert {row["module"]: row["fp8"] for row in data["linears"]} == {"mlp.up": True, "mlp.down": True, "head": False}
    assert data["summary"]["share"] == round(2 * 10240 / (2 * 10240 + 262144), 3)
    assert 1 < data["summary"]["estimated_gain"] < 1.05


@pytest.mark.parametrize(
    ("build", "shape", "options", "change", "changed"),
    [
        (with_head, (32768, 2560), {}, "fp8.include=['head']", {"fp8.include": ["head"]}),
        (with_head, (32768, 2560), {"fp8.skip": "up", "fp8.include": "head"}, None, {}),
        (lambda: cases.mlp(width=4096, hidden=16384), (8192, 4096), {"fp8.skip": "up"}, "an empty fp8.skip", {}),
        (lambda: cases.mlp(width=1024, hidden=4096), (8192, 1024), {}, CUDA_GRAPHS, {"mode": "reduce-overhead"}),
    ],
)
def test_a_suggested_change_gives_the_gain_that_was_promised(build, shape, options, change, changed):
    report = explain(build, *shape, **options)
    gains = report.to_dict()["summary"]["gain_with"]
    if change is None:
        assert not gains  # too small to mention
        return
    assert f"{gains[change]:.2f}x with {change}" in " ".join(str(report).split())
    assert explain(build, *shape, **changed).to_dict()["summary"]["estimated_gain"] == gains[change]


def test_stored_weights_are_suggested_for_few_tokens_and_never_for_training():
    def wide():
        return cases.mlp(width=4096, hidden=16384)

    def stored():
        return fp8_inductor.quantize_weights(wide().bfloat16())

    report = explain(wide, 16, 4096, mode="reduce-overhead")
    promised = report.to_dict()["summary"]["gain_with"]["quantize_weights(model)"]
    assert "slower on 16 tokens" in str(report) and promised > 1.5
    assert explain(stored, 16, 4096, mode="reduce-overhead").to_dict()["summary"]["estimated_gain"] == promised
    assert "quantize_weights" not in str(explain(wide, 16, 4096, train=True))


@pytest.mark.slow
def test_attention_counts_in_a_real_layers_share():
    layer, kwargs = build("wan_14b", "infer_16384")
    summary = fp8_inductor.explain(layer, kwargs=kwargs, options={"fp8.target": "h200"}).to_dict()["summary"]
    linears = 2 * 5120 * (16384 * (6 * 5120 + 2 * 13824) + 512 * 2 * 5120)
    attention = 4 * 16384 * (16384 + 512) * 5120
    assert summary["share"] == pytest.approx(linears / (linears + attention), abs=0.005)


def test_a_graph_counts_as_often_as_it_runs(graphs):
    block, tail = cases.fp8(nn.Linear(64, 64)), cases.fp8(Lambda(lambda m, x: m.fc(x), fc=nn.Linear(64, 64)), skip="*")
    tail(block(block(block(tokens(8, 64)))))
    assert fp8_inductor.report().to_dict()["summary"]["share"] == 0.75


@pytest.mark.internals_sample
@pytest.mark.parametrize("remedy", [None, "no cache", "a higher limit"])
def test_blocks_with_a_cache_reach_the_recompile_limit_and_each_remedy_works(graphs, remedy):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=3, **sizes))
    for layer in model.layers:
        layer.compile(backend="fp8", options={"fp8.gemm_backend": "library", "fp8.kernels": "inductor"})
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=3 if remedy == "a higher limit" else 2):
        model(torch.zeros(1, 8, dtype=torch.long), use_cache=remedy != "no cache")
    summary = next(line for line in str(fp8_inductor.report()).splitlines() if "matmuls run in FP8" in line)
    assert graphs.fp8_matmuls == 7 * (3 if remedy else 2)
    assert ("ran uncompiled" in summary) == ("use_cache=False" in str(fp8_inductor.report())) == (not remedy)


@pytest.mark.slow
def test_layers_fold_within_120_columns_and_the_data_keeps_everything(graphs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, use_cache=False, **sizes))
    ids, options = torch.zeros(1, 8, dtype=torch.long), {"fp8.scaling": "proven"}
    with torch.no_grad():
        torch.compile(model, backend="fp8", options=options)(ids)
    for report in (fp8_inductor.report(), fp8_inductor.explain(model, (ids,), options=options)):
        text, modules = str(report), [row["module"] for row in report.to_dict()["matmuls"]]
        assert max(map(len, text.splitlines())) <= 120
        assert text.count("model.layers.{0..2}.mlp.down_proj") == 1 and "model.layers.2.mlp.down_proj" in modules


def test_an_outer_product_is_in_the_data_alone():
    def build():
        return Lambda(lambda m, x: m.fc(x[:, :1] @ x[:1]), fc=nn.Linear(4096, 4096))

    report = explain(build, 8192, 4096, mode="reduce-overhead")
    assert len(report.to_dict()["matmuls"]) == 2 and "1 of 1 matmuls" in str(report) and " x 1 " not in str(report)
