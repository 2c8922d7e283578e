"""The private torch names that the backend and the passes use. Those for lowering are in `kernels.inductor`."""

from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import register_backend
from torch._dynamo.eval_frame import cached_backends
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv

__all__ = [
    "CustomGraphPass",
    "FloorDiv",
    "RestartAnalysis",
    "SkipFrame",
    "cache_dir",
    "cached_backends",
    "compile_fx",
    "counters",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "functorch_config",
    "inductor_config",
    "list_mode_options",
    "register_backend",
    "reset_cudagraph_trees",
    "select_decomp_table",
    "stable_topological_sort",
    "statically_known_true",
]
