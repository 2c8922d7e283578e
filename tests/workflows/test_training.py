"""Fine-tuning with Trainer, accelerate and peft."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fp8_inductor
from fp8_inductor.kernels import ops
from tests.support.cases import fp8
from tests.support.programs import gelu_block
from tests.support.yardstick import Yardstick, error, step
from tests.workflows.common import (
    LLAMA_LINEARS,
    converted,
    counting,
    flat,
    language_model,
    left_alone,
    reasons,
    rows,
    run_recipe,
)

pytestmark = pytest.mark.slow

DATA = [{"input_ids": counting(9 + 7 * i % 23, i)} for i in range(48)]


def collate(examples):
    tokens = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


@pytest.fixture
def accelerate():
    """Its state is one per process, and remembers a precision."""
    accelerate = pytest.importorskip("accelerate")
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def trainer_arguments(folder):
    from transformers import TrainingArguments

    batches = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
    schedule = {"max_steps": 8, "save_steps": 4, "eval_steps": 4, "eval_strategy": "steps", "learning_rate": 1e-2}
    return TrainingArguments(
        folder, use_cpu=True, bf16=True, gradient_checkpointing=True, disable_tqdm=True, **batches, **schedule
    )


def evaluations(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False)  # put back after the recipe
def test_trainer_trains_evaluates_saves_and_resumes(graphs, accelerate, tmp_path):
    transformers = pytest.importorskip("transformers")

    def train(folder, checkpoint=None, seed=0):
        data = {"collator": collate, "train_data": DATA[8:], "eval_data": DATA[:8]}
        model, args = language_model(seed=seed), trainer_arguments(tmp_path / folder)
        return run_recipe("Trainer", model=model, args=args, checkpoint=checkpoint, **data)["trainer"]

    first = train("first")
    assert converted("forward") == converted("dgrad") == converted("wgrad") == LLAMA_LINEARS
    # 16 batches with the forward twice, as it is checkpointed, and 4 batches of evaluation.
    assert graphs.fp8_matmuls == (16 * 4 + 4) * len(LLAMA_LINEARS)
    assert not any("recompile limit" in note for note in fp8_inductor.report().to_dict()["notes"])

    model = language_model()
    plain = transformers.Trainer(model, trainer_arguments(tmp_path / "plain"), collate, DATA[8:], DATA[:8])
    plain.train()
    assert evaluations(first)[-1] < 0.8 * evaluations(first)[0]
    assert evaluations(first) == pytest.approx(evaluations(plain), rel=0.02, abs=0)

    resumed = train("resumed", str(tmp_path / "first" / "checkpoint-4"), seed=1)
    assert torch.equal(flat(resumed.model.parameters()), flat(first.model.parameters()))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first" / "checkpoint-8")
    assert torch.equal(flat(saved.parameters()), flat(first.model.parameters()))


def test_accelerate_refuses_the_name_as_the_docs_say(accelerate):
    with pytest.raises(ValueError, match="FP8"):
        accelerate.Accelerator(dynamo_backend="fp8")


def test_accelerate_trains(graphs, accelerate, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    model, plain, held_out = language_model(), language_model(), collate(DATA[:8])
    # Padded to one length. A graph for any length is slow to trace, and the Trainer's test has one.
    batches = torch.utils.data.DataLoader(torch.utils.data.StackDataset(**collate(DATA[8:] * 2)), batch_size=4)
    run_recipe("accelerate", model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-2), batches=batches)
    assert converted("forward") == converted("wgrad") == LLAMA_LINEARS
    assert graphs.fp8_matmuls == len(batches) * 3 * len(LLAMA_LINEARS)
    before = plain(**held_out).loss
    plain.load_state_dict(model.state_dict())
    assert plain(**held_out).loss < before / 2


def lora(recipe):
    pytest.importorskip("peft")
    return run_recipe(recipe, model=language_model(use_cache=False))["model"]


def eagerly(function):
    with torch.compiler.set_stance("force_eager"):
        return function()


def assert_close_to_eager(function):
    got, want = function(), eagerly(function)
    with Yardstick(left_alone):
        yardstick = eagerly(function)
    assert 0 < error(got, want) <= 1.15 * error(yardstick, want)
    return got


@pytest.mark.parametrize("recipe", ["LoRA", "LoRA on a stored base"])
def test_lora_learns_on_a_frozen_base(graphs, recipe):
    model, batch = lora(recipe), collate(DATA[:8])
    adapters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    ups = [parameter for name, parameter in adapters.items() if "lora_B" in name]
    assert len(adapters) == 2 * len(LLAMA_LINEARS) and not flat(ups).any()
    assert_close_to_eager(lambda: flat(torch.autograd.grad(model(**batch).loss, ups)))
    assert converted("forward") == LLAMA_LINEARS and {"o_proj", "up_proj", "down_proj"} <= converted("dgrad")
    assert all("lora_" in row["module"] and not row["fp8"] for row in rows(role="wgrad"))
    assert [why for name, why in reasons().items() if "lora_" in name] == ["low-rank adapter"] * len(adapters)
    weights = {row["operands"][1]["producer"] for row in rows(role="forward", fp8=True)}
    assert weights == {"stored" if "stored" in recipe else "parameter"}

    optimizer, losses = torch.optim.Adam(adapters.values(), 1e-2), []
    for _ in range(12):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("recipe", ["LoRA", "LoRA on a stored base"])
@torch.no_grad()
def test_adapters_swap_and_merge(graphs, recipe):
    model, tokens = lora(recipe), collate(DATA[:8])["input_ids"]
    from peft import LoraConfig

    model.add_adapter("other", LoraConfig(r=16, target_modules=["v_proj", "up_proj"], init_lora_weights=False))

    def logits():
        return model(tokens).logits

    base = assert_close_to_eager(logits)
    model.set_adapter("other")
    adapted = assert_close_to_eager(logits)
    assert error(adapted, base) > 0.3
    with model.disable_adapter():
        assert error(assert_close_to_eager(logits), base) < 0.1
    if "stored" in recipe:
        with pytest.raises(RuntimeError, match="Merge adapters"):
            model.merge_adapter()
        assert torch.equal(logits(), adapted)
    else:
        model.merge_adapter()
        assert error(assert_close_to_eager(logits), adapted) < 0.1


@pytest.mark.internals_sample
@pytest.mark.parametrize(
    ("setting", "again"),
    [
        ({"activation_memory_budget": 0.9}, 0),
        ({"aggressive_recomputation": True}, 0),
        ({"activation_memory_budget": 0.1}, 1),
    ],
    ids=str,
)
def test_the_partitioner_repeats_matmuls_only_where_it_would_without_fp8(graphs, setting, again):

    (model, inputs), matmuls = gelu_block(128), (ops.scaled_mm, torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    with torch._functorch.config.patch(setting):
        for options in ({"skip": "*"}, {}):
            step(fp8(model, **options), model, *inputs)
    plain, ours = (sum(node.target in matmuls for node in each.graph.nodes) - 8 for each in graphs.backward)
    assert graphs.fp8_matmuls == 12 + ours
    assert bool(ours) == bool(plain) == bool(again)
