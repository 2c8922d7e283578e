"""How the forward kernel shares its work out. The cost rule reads this too, so it needs no Triton."""

from fp8_inductor.kernels.attention.casts import Sizes

GROUPS, ROWS = 3, 64  # a tile's groups of warps, and the queries that each takes
_CACHED_BYTES = 32 << 20  # of keys and values, that L2 keeps for the tiles in flight


def band(sizes: Sizes, causal: bool) -> int:
    """How many heads' tiles are dealt out together, longest first. `sizes` are an example's."""
    if not causal:
        return 1
    fitting = max(1, _CACHED_BYTES // (2 * sizes.keys * sizes.width))
    return int(min(fitting, 1024) * sizes.heads // sizes.key_heads)
