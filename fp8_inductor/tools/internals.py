"""The private torch names that only the tools use. They stand apart so that the backend does not depend on them."""

from torch._dynamo import config as dynamo_config
from torch._dynamo import pgo
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.eval_frame import OptimizedModule, reset_code
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._pytree import tree_leaves

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "OptimizedModule",
    "UnsupportedOperatorException",
    "cache_entries",
    "dynamo_config",
    "input_codes",
    "pgo",
    "reset_code",
    "tree_leaves",
]
