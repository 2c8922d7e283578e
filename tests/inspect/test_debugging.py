"""The diff and the report from inside a real run."""

import json
import logging

import pytest
import torch
from torch import nn

import fp8_inductor
from tests.cli import models


def train(model, args, **options):
    torch.compile(model, backend="fp8", options={f"fp8.{key}": held for key, held in options.items()})(
        *args
    ).sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def test_a_folder_gets_the_same_diff_as_the_command_gives(graphs, cli, tmp_path):
    model, args = models.broken()
    watched = train(model, args, debug=tmp_path / "new" / "run")
    files = {path.name: path.read_text() for path in (tmp_path / "new" / "run").iterdir()}
    assert json.loads(files["report.json"]) == fp8_inductor.report().to_dict()
    assert files["report.txt"].strip() == str(fp8_inductor.report())
    assert "graph 1" in files["diff.txt"] and files["diff.txt"].strip() in cli("diff", ":broken", "--train").stdout
    assert "scaled_mm" in files["diff.html"]
    model.zero_grad()
    assert all(map(torch.equal, watched, train(model, args))) and graphs.fp8_matmuls == 12


@pytest.mark.parametrize(
    ("variable", "option", "printed"), [("1", {}, True), ("0", {}, False), ("1", {"debug": False}, False)]
)
def test_the_environment_variable(graphs, monkeypatch, capsys, variable, option, printed):
    monkeypatch.setenv("FP8_INDUCTOR_DEBUG", variable)
    train(*models.block(), **option)
    errors = capsys.readouterr().err
    assert ("@@ up, backward" in errors) == ("6 of 6 matmuls" in errors) == printed


def test_a_folder_that_cannot_be_written_stops_the_compile(graphs, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Exception, match=r"Cannot write to .*fp8\.debug"):
        train(*models.block(), debug=tmp_path / "file" / "run")
    assert not graphs.forward


@pytest.mark.slow
def test_logging_has_the_diff_though_the_graph_is_cached(monkeypatch):
    model, x, messages = nn.Sequential(nn.Linear(32, 32, bias=False)), torch.randn(16, 32), []
    logger, handler = logging.getLogger("fp8_inductor"), logging.Handler()
    handler.emit = lambda record: messages.append((record.name, record.levelname, record.getMessage()))
    monkeypatch.setattr(logger, "handlers", [handler])
    try:
        for level in ("INFO", "DEBUG"):
            torch.compiler.reset()
            logger.setLevel(level)
            with torch.no_grad():
                torch.compile(model, backend="fp8")(x)
    finally:
        logger.setLevel(logging.NOTSET)
    assert [message[:2] for message in messages] == [("fp8_inductor", "INFO")] * 2 + [("fp8_inductor.diff", "DEBUG")]
    assert "1 of 1 matmuls" in messages[1][2] and "= scaled_mm(" in messages[2][2]


@pytest.mark.internals
def test_the_report_says_when_the_recompile_limit_is_reached(graphs):
    compiled = torch.compile(models.Block(), backend="fp8", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        compiled(*models.tokens(count=16))
        assert "recompile limit" not in str(fp8_inductor.report())
        compiled(*models.tokens(count=32))
        assert graphs.fp8_matmuls == 2 and "recompile limit" in str(fp8_inductor.report())
        torch.compiler.reset()
        compiled(*models.tokens(count=32))
    assert "recompile limit" not in str(fp8_inductor.report())
