"""Launches the matmul's template in each form that Inductor gives it. `template.run` has only the one that is tuned."""

import math

import jinja2

from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Choice, ceil_div
from fp8_inductor.kernels.matmul import template


def run_template(mm, tile, host):
    """`reference.scaled_mm`, with the flags that `matmul.lower` would choose."""
    a, a_scale, b, b_scale, bias, dtype, fast, a_block, b_block = mm
    (*batch, m, _), n = a.shape, b.size(-2)
    # Clones are aligned.
    a, a_scale, b, b_scale = (each.contiguous().clone() for each in (a, a_scale, b, b_scale))
    flags = {"FAST": fast, "BATCHED": bool(batch), "HAS_BIAS": bias is not None, "TMA_STORE": not batch and n % 8 == 0}
    flags |= {"A_ROWWISE": a_block == "row", "B_ROWWISE": b_block == "row"}
    if flags == {name: name not in ("BATCHED", "HAS_BIAS") for name in flags}:
        return template.run([a, a_scale, b, b_scale], host, tile, dtype)
    tensors = {"A": a, "B": b.mT, "A_SCALE": a_scale, "B_SCALE": b_scale.mT, "OUT": host.empty((*batch, m, n), dtype)}
    tensors |= {} if bias is None else {"BIAS": bias.contiguous()}
    constants = template.constants(tile, host.multiprocessors, dtype)
    types = {"A_TYPE": TRITON_TYPES[a.dtype], "B_TYPE": TRITON_TYPES[b.dtype], "INDEX_DTYPE": "tl.int32"}
    head = [f"def fp8_template({', '.join([*tensors, *(f'{name}: tl.constexpr' for name in constants)])}):"]
    head += [f"{name}: tl.constexpr = {held}" for name, held in types.items()]
    if flags["TMA_STORE"]:
        head.append(f"out_tiles = tl.make_tensor_descriptor(OUT, [{m}, {n}], [{n}, 1], [BLOCK_M, PART_N])")
        store = f"out_tiles.store([top, left], result.to({TRITON_TYPES[dtype]}))"
    else:
        store = f"tl.store(OUT + (idx_b * M + idx_m) * N + idx_n, result.to({TRITON_TYPES[dtype]}), inside)"
    source = jinja2.Template(template.SOURCE).render(
        def_kernel=lambda *_: "\n    ".join(head),
        size=lambda name, dim: tensors[name].size(dim),
        stride=lambda name, dim: tensors[name].stride(dim),
        store_output=lambda *_, **__: store,
        **flags,
    )
    programs = min(constants["PROGRAMS"], math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n))
    host.launch(source.lstrip(), tensors, [Choice(constants, tile.warps, tile.stages, (programs,))])
    return tensors["OUT"]
