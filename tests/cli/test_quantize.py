"""The `quantize` command, and `explain` and `audit` on checkpoints in FP8."""

import json
from unittest import mock

import pytest
import torch

import fp8_inductor
from fp8_inductor.weights.hub import files
from fp8_inductor.weights.hub.converting import Converter
from tests.support.blocks import store_in_blocks
from tests.weights import checkpoints
from tests.weights.checkpoints import assert_same_state, config_of, rewritten, small, stored, tensors, transformers


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    small().save_pretrained(folder, max_shard_size="1MB")
    for name in ("tokenizer.json", "additional_chat_templates/tools.jinja", "checkpoint-1/config.json", "optimizer.pt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", checkpoints.MODELS)
def test_it_writes_what_save_pretrained_does(cli, tmp_path, kind):
    small(kind).save_pretrained("plain")
    model = fp8_inductor.quantize_weights(small(kind), skip=["o_proj"])
    model.save_pretrained("saved")
    assert "Wrote fp8" in cli("quantize", "plain", "fp8", "--skip", "o_proj", "--shard-size", 0.0003).stdout
    got, want = tensors(tmp_path / "fp8"), tensors(tmp_path / "saved")
    assert got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)
    assert config_of(tmp_path / "fp8") == config_of(tmp_path / "saved")
    index = json.loads((tmp_path / "fp8" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(held.nbytes for held in got.values())
    assert len(set(index["weight_map"].values())) > 1
    assert_same_state(fp8_inductor.from_pretrained("fp8"), model)


def test_the_tokenizers_files_come_along_and_no_others(cli, source, tmp_path):
    cli("quantize", source, ".")
    others = {"tokenizer.json", "generation_config.json", "additional_chat_templates/tools.jinja"}
    assert contents(tmp_path).keys() == {"config.json", "model.safetensors", *others}


def test_the_other_files_need_not_lie_beside_the_weights(cli, source, tmp_path):
    """As in the Hub's cache, where each commit has a folder."""
    small().save_pretrained("apart")
    (tmp_path / "apart" / "config.json").unlink()
    with mock.patch.object(files, "_find", return_value=([tmp_path / "apart" / "model.safetensors"], {})):
        cli("quantize", source, "fp8")
    assert {"config.json", "tokenizer.json"} <= contents(tmp_path / "fp8").keys()


@pytest.mark.pretrained
def test_it_takes_a_name_on_the_hub(cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "210 of 272 tensors in FP8" in cli("quantize", name, "fp8").stdout
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(each) for each in ("fp8", name))
    assert fp8_inductor.from_pretrained("fp8").model.layers[29].mlp.up_proj.weight.any()
    chat = [{"role": "user", "content": "Hello"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


@pytest.mark.pretrained
def test_a_hub_that_cannot_list_the_files_leaves_no_model_without_its_tokenizer(cli, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with mock.patch("huggingface_hub.HfApi.list_repo_tree", side_effect=ConnectionError("the Hub is down")):
        assert "the Hub is down" in cli("quantize", name, "fp8", status=2).output
    assert not (tmp_path / "fp8").exists()


def test_it_overwrites_nothing(cli, source, tmp_path):
    before = contents(source)
    (tmp_path / "link").symlink_to(source)
    for folder in (source, "link", source.parent):
        assert "already holds" in cli("quantize", source, folder, status=2).stderr
    assert "is a file" in cli("quantize", source, source / "config.json", status=2).stderr
    assert contents(source) == before


def test_the_folder_is_no_model_until_the_end_and_an_interrupted_run_removes_it(source, tmp_path):
    folder, seen = tmp_path / "fp8", []

    def advance():
        seen.append({file.name for file in folder.iterdir()})
        assert not [*folder.rglob("config.json")]
        if len([*folder.rglob("*.safetensors")]) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Converter(str(source)).write(folder, 300_000, advance)
    assert set.union(*seen) == {"unfinished"} and not folder.exists()


def test_bad_input_is_one_line_and_leaves_nothing(cli, source, tmp_path):
    def failure(model):
        message = cli("quantize", model, "fp8", status=2).stderr
        assert not (tmp_path / "fp8").exists() and message.count("\n") == 1
        return message

    key = "model.layers.1.mlp.up_proj.weight"
    spoilt = rewritten(source, tmp_path / "nan", lambda state, _: state[key][3, 4].fill_(torch.inf))
    assert f"model.safetensors: {key} holds NaN or infinity" in failure(spoilt)
    (spoilt / "model.safetensors").write_bytes(b"half a download")
    assert "model.safetensors cannot be read" in failure(spoilt)
    assert "There is no folder ./absent" in failure("./absent")
    with mock.patch("safetensors.torch.save_file", side_effect=OSError(28, "No space left on device")):
        assert "No space left" in failure(source)
    cli("quantize", source, "once")
    assert "in FP8 already" in failure("once")
    small("gpt2").save_pretrained("gpt2")
    assert "no form for Conv1D" in failure("gpt2")


@pytest.mark.slow
def test_explain_and_audit_take_a_checkpoint_in_blocks(cli, tmp_path):
    model = store_in_blocks(small(num_hidden_layers=1))
    model.save_pretrained("fp8")
    report = json.loads(cli("audit", "fp8", "--seq", 32, "--json").stdout)
    assert "up_proj" in json.dumps(report), report
    (tmp_path / "fp8" / "model.safetensors").unlink()  # explain needs only the config
    flags = ("--target", "h100", "--set", "fp8.force=true", "--json")
    rows = [row for row in json.loads(cli("explain", "fp8", *flags).stdout)["matmuls"] if row["fp8"]]
    assert {row["module"] + ".weight" for row in rows} == stored(model).keys()
    assert {(row["operands"][1]["producer"], row["operands"][1]["granularity"]) for row in rows} == {
        ("stored", "block")
    }
