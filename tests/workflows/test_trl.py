"""TRL's trainers."""

import math

import pytest
import torch

import fp8_inductor
from tests.workflows.common import LLAMA_LINEARS, VOCABULARY, converted, counting, language_model, run_recipe
from tests.workflows.test_training import accelerate  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("accelerate")]

IN_A_STEP = 4 * len(LLAMA_LINEARS) - 1  # of one block: its checkpoint runs all forward matmuls again but the last


@pytest.fixture
def dataset(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    pytest.importorskip("trl")
    defaults = {"recompile_limit": 8, "skip_fwd_side_effects_in_bwd_under_checkpoint": False}
    with torch._dynamo.config.patch(defaults):  # put back after the recipe
        yield pytest.importorskip("datasets").Dataset.from_list


def words(tokens):
    return "".join(f" {token}" for token in tokens.tolist())


def train(recipe, folder, model, names, **settings):
    """The trainer's log of each step. A token is its own number, and the last one ends a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=numbers, pad_token="0", eos_token=str(VOCABULARY - 1))
    quiet = {"output_dir": folder, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    settings |= quiet | {"use_cpu": True, "bf16": True, "gradient_checkpointing": True}
    trainer = run_recipe(recipe, model=model, tokenizer=tokenizer, settings=settings, **names)["trainer"]
    assert converted("forward") == converted("dgrad") == converted("wgrad") == LLAMA_LINEARS
    assert not any("recompile limit" in note for note in fp8_inductor.report().to_dict()["notes"])
    return trainer.state.log_history[:-1]


def test_sft_with_packing_learns(graphs, dataset, tmp_path):
    data = dataset([{"text": words(counting(5 + 7 * i % 23, i))} for i in range(96)])
    settings = {"max_length": 48, "max_steps": 10, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    log = train("SFTTrainer", tmp_path, language_model(num_hidden_layers=2), {"data": data}, **settings)
    assert log[0]["num_tokens"] > 2 * 40  # No text has more than 28.
    assert log[-1]["loss"] < 0.6 * log[0]["loss"]
    assert graphs.fp8_matmuls == 10 * 2 * IN_A_STEP


def test_dpo_starts_at_ln_2_and_learns(graphs, dataset, tmp_path):
    texts = [counting(12 + i % 5, i) for i in range(24)]
    data = dataset([{"prompt": words(t[:4]), "chosen": words(t[4:]), "rejected": words(t[5:].flip(0))} for t in texts])
    settings = {"max_steps": 6, "per_device_train_batch_size": 3, "learning_rate": 3e-3}
    settings["pad_to_multiple_of"] = 20  # Graphs for any length are slow to trace, and GRPO's test has them.
    log = train("DPOTrainer", tmp_path, language_model(num_hidden_layers=2), {"data": data}, **settings)
    assert log[0]["rewards/chosen"] == log[0]["rewards/rejected"] == 0
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and log[-1]["loss"] < 0.6
    assert graphs.fp8_matmuls == 6 * 2 * (IN_A_STEP + len(LLAMA_LINEARS))  # with the reference's


def test_grpo_trains_eight_layers_in_fp8_from_a_kl_of_0(graphs, dataset, tmp_path):
    from transformers import AutoModelForCausalLM

    def reward(completion_ids, **_):
        return [sum(token < VOCABULARY // 2 for token in ids) / len(ids) for ids in completion_ids]

    language_model(num_hidden_layers=8).save_pretrained(tmp_path / "model")  # where TRL finds its reference
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    names = {"reward": reward, "prompts": dataset([{"prompt": words(counting(3 + i % 4, i))} for i in range(16)])}
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    log = train("GRPOTrainer", tmp_path, model, names, max_steps=3, beta=0.04, learning_rate=1e-3, **sizes)
    assert log[0]["kl"] == 0 < log[-1]["kl"] and all(entry["grad_norm"] > 0 for entry in log)
    assert graphs.fp8_matmuls == 3 * 8 * (IN_A_STEP + len(LLAMA_LINEARS))
