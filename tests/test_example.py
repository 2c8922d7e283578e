"""The training example. The "eager" backend stands in where only the training loop is under test."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("tqdm")

from examples import train_llama

pytestmark = pytest.mark.slow


def test_no_held_out_passage_is_trained_on():
    size = replace(train_llama.LLAMA_8B_WIDE, steps=100)
    batches, held_out = train_llama.load_batches(size)
    assert batches.shape == (100, size.batch, size.length + 1)
    trained, held = ({bytes(passage) for passage in part.flatten(0, 1).tolist()} for part in (batches, held_out))
    assert trained.isdisjoint(held) and any(b"def " in passage for passage in held)


def test_two_runs_start_alike_see_the_same_text_and_learn(capsys):
    size = replace(train_llama.SMALL, steps=20)
    first, second = (train_llama.train("run", "eager", size, *train_llama.load_batches(size)) for _ in range(2))
    assert first.losses == second.losses and len(first.losses) == 20
    assert first.losses[0] == pytest.approx(math.log(256), rel=0.05) and 2 < first.held_out_loss < 4
    train_llama.print_comparison(first, replace(second, tokens_per_second=1.5 * first.tokens_per_second))
    assert "FP8 trains at 1.50x" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_loss_tracks_bf16s():
    run = subprocess.run([sys.executable, train_llama.__file__], capture_output=True, text=True, check=True)
    line = next(line for line in run.stdout.splitlines() if line.startswith("held-out loss"))
    bf16, fp8 = map(float, line.split()[-2:])
    assert fp8 == pytest.approx(bf16, rel=0.05) and fp8 < 3.5
