"""A rank of examples/train_fsdp.py, whose graphs run through the references: Inductor's C++ would take minutes."""

import runpy
import sys
from pathlib import Path

from tests.support.running import through_reference
from tests.workflows.common import rows

if __name__ == "__main__":
    sys.path.insert(0, str(examples := Path(__file__).parents[2] / "examples"))
    with through_reference() as graphs:
        runpy.run_path(str(examples / "train_fsdp.py"), run_name="__main__")
    assert {row["operands"][1]["producer"] for row in rows(role="forward", fp8=True)} == {"gathered"}
    assert graphs.fp8_matmuls == int(sys.argv[-1]) * (4 * 7 - 1)  # A checkpoint repeats all but the last forward.
