"""The released interface may grow and never shrink, and files that the release wrote still load."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import fp8_inductor
from fp8_inductor.passes.plan import planner
from tests.released import write
from tests.released.write import HERE


def load(name):
    return torch.load(HERE / f"{name}.pt", weights_only="pickled" not in name)


def test_no_function_argument_attribute_key_or_flag_is_gone(graphs):
    torch.compile(write.linears(), backend="fp8")(torch.randn(24, 32))
    released, now = json.loads((HERE / "interface.json").read_text()), write.interface()
    assert not [(subject, line) for subject, lines in released.items() for line in lines if line not in now[subject]]


@pytest.mark.parametrize("key", write.OPTIONS)
def test_each_option_takes_its_values(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(write.accepts({key: value}) for value in write.OPTIONS[key])
    with pytest.raises(ValueError, match=key):
        write.accepts({key: 0.5})


@pytest.mark.parametrize("name", ["linears", "conv1d"])
def test_stored_weights_and_pickled_layers_give_their_outputs(name):
    if name == "conv1d":
        pytest.importorskip("transformers")
    restored, outputs = fp8_inductor.quantize_weights(getattr(write, name)()), load("outputs")
    restored.load_state_dict(load(f"{name}_weights"))
    for model in (restored, load(f"{name}_pickled")):
        torch.testing.assert_close(model(outputs["input"]), outputs[name])


@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="the file holds objects of that torch's Dynamo")
def test_a_pickled_compiled_model_keeps_its_options_and_output(graphs, monkeypatch):
    def as_released(linear, operand, *args, choose=planner.choose_scale):
        """The release rounded a trainable linear's input under powers of 2."""
        scale = choose(linear, operand, *args)
        return replace(scale, pow2=True) if operand == "input" else scale

    monkeypatch.setattr(planner, "choose_scale", as_released)
    outputs = load("outputs")
    torch.testing.assert_close(load("compiled_pickled")(outputs["input"]), outputs["compiled"], rtol=0, atol=1e-4)
    assert graphs.fp8_matmuls == 1


def test_a_tuning_table_still_picks_its_tile():
    with torch.device("meta"):
        model, x = nn.Linear(8192, 2048, dtype=torch.bfloat16), torch.empty(4096, 8192, dtype=torch.bfloat16)
    options = {"fp8.target": "h100", "fp8.force": True, "fp8.tuning_table": str(HERE / "tuning.json")}
    (row,) = fp8_inductor.explain(model, (x,), options=options).to_dict()["matmuls"]
    assert "64x128x128" in row["kernel"] and row["swizzle"] == 2
