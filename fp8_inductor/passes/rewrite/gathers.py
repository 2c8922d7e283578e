"""Casts tokens before their all-gather. A row's scale depends on that row alone, so the bytes are the same.

before                                  after
x = arrange(all_gather(local))          s = scale_for(amax(abs(local)))
y = mm(x, w.T)                          xq, sx = arrange(all_gather(cast(local, s))), arrange(all_gather(s))
                                        y = scaled_mm(xq, sx, wq, sw)
"""

from collections.abc import Hashable

import torch
from torch import fx

from fp8_inductor.passes.graph.builder import Builder, sizes_of
from fp8_inductor.passes.graph.nodes import RESHAPES, aten, first_input, is_rounding, shape, value
from fp8_inductor.passes.graph.transaction import REPLACED
from fp8_inductor.passes.match.gathers import Gather, moved_from
from fp8_inductor.passes.match.linears import Matrix
from fp8_inductor.passes.plan.scales import Scale
from fp8_inductor.passes.rewrite.casts import Caster, Operand


def _dense(build: Builder, node: fx.Node) -> fx.Node:
    is_dense = value(node).is_contiguous()
    return node if is_dense else build(aten.clone.default, node, memory_format=torch.contiguous_format)


class _Replay:
    """Sends other rows the way that the gathered ones went: their bytes, or their scales."""

    def __init__(self, gather: Gather, rows: fx.Node) -> None:
        build, old = Builder(gather.collective, "gather in FP8"), gather.collective
        self.width = int(shape(rows)[-1])
        sent = build(aten.view.default, _dense(build, rows), [*sizes_of(build, gather.local)[:-1], self.width])
        started = build(old.target, sent, *old.args[1:], **old.kwargs)  # type: ignore[arg-type]
        self.nodes = {gather.wait: Builder(gather.wait, build.rule)(gather.wait.target, started)}  # type: ignore[arg-type]

    def of(self, old: fx.Node) -> fx.Node:
        if old not in self.nodes:
            self.nodes[old] = self._step(old, {source: self.of(source) for source in moved_from(old)})
        return self.nodes[old]

    def _step(self, old: fx.Node, sources: dict[fx.Node, fx.Node]) -> fx.Node:
        build = Builder(old, "gather in FP8")
        if is_rounding(old):
            return sources[first_input(old)]
        if old.target in RESHAPES:
            sizes = [*old.args[1][:-1], self.width]  # type: ignore[index,misc]
            return build(aten.view.default, _dense(build, sources[first_input(old)]), sizes)
        args, kwargs = fx.map_arg((old.args, old.kwargs), lambda node: sources.get(node, node))
        return build(old.target, *args, **kwargs)  # type: ignore[arg-type]


class Gatherer:
    def __init__(self, caster: Caster) -> None:
        self._caster = caster
        self._gathers: dict[Gather, tuple[_Replay, _Replay | fx.Node]] = {}
        self._operands: dict[Hashable, Operand] = {}

    def _gather(self, gather: Gather, scale: Scale) -> tuple[_Replay, _Replay | fx.Node]:
        """A given scale is the same on every rank, and is not sent."""
        build = Builder(gather.collective, "cast before gather")
        rows = build(aten.view.default, _dense(build, gather.local), [-1, int(shape(gather.local)[-1])])
        local = self._caster.quantize(build, Matrix(rows), scale, Matrix(rows).identity)
        data = _Replay(gather, build(aten.view.dtype, local.data, torch.uint8))  # which every backend takes
        gather.wait.meta[REPLACED] = gather.collective.meta[REPLACED] = True
        return data, local.scale if scale.given else _Replay(gather, local.scale)

    def quantize(self, matrix: Matrix, scale: Scale) -> Operand:
        """As `Caster.quantize`, for a scale that has a gather. Matrices that are the same view share their bytes."""
        assert scale.gather is not None
        if scale.gather not in self._gathers:
            self._gathers[scale.gather] = self._gather(scale.gather, scale)
        if matrix.identity not in self._operands:
            (data, factor), node = self._gathers[scale.gather], matrix.node
            build = Builder(node, "gather in FP8")
            q = build(aten.view.dtype, _dense(build, data.of(node)), scale.format.dtype)
            factor = factor if isinstance(factor, fx.Node) else _dense(build, factor.of(node))
            self._operands[matrix.identity] = Operand(q, factor, scale.format)
            if not scale.given:
                self._caster.proofs.note_cast(node, q, factor)
        return self._operands[matrix.identity]

    def finish(self) -> None:
        """What asks a gathered tensor only for its size asks the bytes, so that the old gather can go."""
        for data, _ in self._gathers.values():
            for old, new in data.nodes.items():
                for user in [user for user in old.users if user.target is aten.sym_size.int]:
                    user.replace_input_with(old, new)
