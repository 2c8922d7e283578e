"""Protects `x == x.amax()`, which is how the gradient of a maximum finds its place.

Our kernels' last bits are not Inductor's. If each computed `x` for one side, nothing would be equal, and the gradient
would be 0 / 0. So Inductor computes both sides, from one `x`, which backward keeps.
"""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.passes.graph.nodes import aten, first_input, is_backward, is_view, origin

LEFT_TO_INDUCTOR = "fp8_left_to_inductor"
_EXTREMES = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.median.default)


def protect_matched_extremes(graph: fx.Graph) -> None:
    for test in graph.nodes:
        sides = test.all_input_nodes if test.target in (aten.eq.Tensor, aten.ne.Tensor) else []
        for extreme, x in zip(map(origin, sides), reversed(sides), strict=True):
            if extreme.target not in _EXTREMES:
                continue
            test.meta[LEFT_TO_INDUCTOR] = extreme.meta[LEFT_TO_INDUCTOR] = True
            while is_backward(x) and len(x.all_input_nodes) == 1:
                x = x.all_input_nodes[0]  # the gradient of a norm takes its own abs(x)
            while is_backward(test) and x.op == "call_function" and not is_backward(x):
                x.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
                if not (is_view(x) or x.target is aten.clone.default):
                    break
                x = first_input(x)  # Inductor drops a needless view, and its tag with it
