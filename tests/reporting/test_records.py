"""Records as the compile cache keeps them."""

import json
from dataclasses import asdict

import pytest

from fp8_inductor import cache
from fp8_inductor.reporting.records import Estimate, GraphRecord, MatmulRecord, OperandRecord

OPERAND = OperandRecord("input", "measured", "e4m3", "row", True, "other")
RECORD = GraphRecord([MatmulRecord("fc", "forward", [8, 16, 16], True, "", [OPERAND], estimate=Estimate(2, 1))])


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def test_a_record_comes_back_whole():
    cache.save("key", RECORD)
    assert cache.load("key") == RECORD


@pytest.mark.parametrize("name", ["matmuls", "other", "patterns", "notices", "faults", "operands", "shape"])
def test_a_null_list_is_a_miss(tmp_path, name):
    data = asdict(RECORD)
    (data if name in data else data["matmuls"][0])[name] = None
    cache.save("key", RECORD)
    (tmp_path / "fp8_inductor" / "key.json").write_text(json.dumps(data))
    assert cache.load("key") is None
