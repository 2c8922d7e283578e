"""Lightning, sentence-transformers, and launchers that name no backend."""

import pytest
import torch
import torch.nn.functional as F

from tests.workflows.common import LLAMA_LINEARS, Block, converted, counting, language_model, rows, run_recipe

pytestmark = pytest.mark.slow


def test_lightning_trains(graphs, tmp_path):
    lightning, losses = pytest.importorskip("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model(use_cache=False)

        def training_step(self, tokens):
            losses.append(self.model(tokens, labels=tokens).loss)
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    batches = torch.utils.data.DataLoader([counting(20, start) for start in range(48)], batch_size=4)
    settings = {"accelerator": "cpu", "max_epochs": 1, "default_root_dir": tmp_path, "barebones": True}
    run_recipe("Lightning", module=Module(), batches=batches, settings=settings)
    assert converted("forward") == converted("dgrad") == converted("wgrad") == LLAMA_LINEARS
    assert graphs.fp8_matmuls == len(batches) * 3 * len(LLAMA_LINEARS) and losses[-1] < losses[0] / 2


@pytest.mark.pretrained
def test_sentence_transformers_encodes_and_trains(graphs):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    del model[0].auto_model.encoder.layer[1:]  # Each layer takes seconds to trace.
    questions = ["Where does the cat sleep?", "When does the last train leave?", "How is bread made?"]
    answers = ["It naps on the sofa.", "The final departure is at midnight.", "Bake a dough of flour and yeast."]
    want = model.encode(questions + answers, convert_to_tensor=True)
    got = torch.tensor(run_recipe("sentence-transformers", model=model, sentences=questions + answers)["embeddings"])
    assert graphs.fp8_matmuls == 6 and F.cosine_similarity(got, want).min() > 0.99 and not torch.equal(got, want)

    features = [model.preprocess(texts) for texts in (questions, answers)]
    MultipleNegativesRankingLoss(model.train())(features, None).backward()
    assert converted("dgrad") == converted("wgrad") == {"query", "key", "value", "dense"}
    assert graphs.fp8_matmuls == 6 * (1 + 2 * 3)
    assert all(each.grad.isfinite().all() for each in model[0].auto_model.encoder.parameters())


@pytest.mark.internals
@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="needs torch 2.13")
def test_the_default_backend_serves_a_compile_that_names_none(graphs):
    before, x = torch.compiler.get_default_backend(), torch.randn(32, 64, requires_grad=True)
    try:
        run_recipe("Launchers that refuse the name")
        torch.compile(Block())(x).sum().backward()
    finally:
        torch.compiler.set_default_backend(before)
    assert graphs.fp8_matmuls == len(rows(fp8=True)) == 6
