"""The private torch names that the graph passes use. Those for Inductor's lowering are in `kernels.inductor`."""

from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode

__all__ = ["detect_fake_mode", "enable_python_dispatcher"]
