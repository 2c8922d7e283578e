import re
from pathlib import Path

import pytest

from bench import architectures
from tests.support.running import planned_matmuls
from tests.support.tiers import sampled

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
ON_PURPOSE = ("fused attention", "convolution", "output head", "neither operand", "width 1 is", "width 10 is")


@pytest.mark.parametrize("name", sampled(architectures.ARCHITECTURES, quick=["GPT-2"]))
def test_forward_and_backward_are_close(graphs, name):
    pytest.importorskip(architectures.ARCHITECTURES[name].library)
    outcome = architectures.measure(name)
    planned = planned_matmuls(outcome.report["matmuls"])
    # DiT embeds its timestep twice, and the partitioner merges those two pairs of matmuls.
    assert graphs.fp8_matmuls == planned - 2 * (name == "DiT") > 0
    for ours, yardstick in zip(outcome.errors, outcome.yardstick, strict=True):
        assert 0 < ours <= 1.15 * yardstick
    assert all(any(words in reason for words in ON_PURPOSE) for reason in outcome.left_alone), outcome.left_alone
    # Other versions of torch and of the libraries move the share by a point.
    documented = re.search(rf"^\| {re.escape(name)} \| \w+ \| (\d+)%", PAGE.read_text(), re.MULTILINE)
    assert abs(100 * outcome.share - int(documented[1])) <= 2


def test_the_command_rewrites_only_its_table(tmp_path):
    pytest.importorskip("transformers")
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- architectures -->\nstale\n<!-- /architectures -->\nAfter\n")
    architectures.main([str(page), "--only", "GPT-2"])
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("Before", "After", 7)
    assert lines[4].startswith("| GPT-2 | transformers |")
