"""What a region needs to know of a cast's scale: whether it waits for the values, and whether it can wait until later.

    measured    cast(x, scale_for(amax(abs(x))))
    guarded     cast(x, guard(proven, scale_for(amax(abs(x)))))

A matmul's tile holds no whole row. Under a guard it casts with the proven scale, and the measurement is finished later.
"""

from collections.abc import Collection

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.nodes import argument, aten, first_input


def measures(cast: fx.Node) -> bool:
    """Whether a cast's scale waits for a maximum of the values themselves."""
    node = cast.all_input_nodes[-1]
    if node.target is ops.guard:
        return True
    peak = first_input(node) if node.target is ops.scale_for else node
    return peak.target is aten.amax.default and first_input(peak).target is aten.abs.default


def is_deferred_measurement(node: fx.Node) -> bool:
    """A guard, or one of the two steps of a measurement that only a guard asks for."""
    if node.target is ops.guard or len(node.users) != 1:
        return node.target is ops.guard
    (user,) = node.users
    if node.target is ops.scale_for:
        return user.target is ops.guard and user.args[1] is node
    return node.target is aten.amax.default and user.target is ops.scale_for and is_deferred_measurement(user)


def epilogue_can_scale(members: Collection[fx.Node]) -> bool:
    """Each guard's measurement must be in the region, and nothing there may be computed from a guarded cast."""
    guards = [node for node in members if node.target is ops.guard]
    measured = [argument(guard, 1) for guard in guards]
    casts = [node for node in members if node.target is ops.cast and node.args[1] in guards]
    is_whole = all(scale in members and first_input(scale) in members for scale in measured)
    return is_whole and not any(user in members for cast in casts for user in cast.users)
