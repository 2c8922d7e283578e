"""Drops the masks that are proven causal or all true, in Dynamo's graph, before torch picks attention's kernel.

before                                            after
m = arange(n)[:, None] >= arange(n)
y = attention(q, repeat(k), repeat(v), m)         y = attention(q, k, v, is_causal=True, enable_gqa=True)
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fp8_inductor.options import Options
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import hint, same
from fp8_inductor.passes.graph.source import module_name
from fp8_inductor.passes.masks import cost
from fp8_inductor.passes.masks.elements import Formula
from fp8_inductor.passes.masks.groups import before_repeat, called, has_grouped_kernel
from fp8_inductor.passes.masks.paths import Unproven
from fp8_inductor.passes.masks.proof import CAUSAL, Proof, Prover
from fp8_inductor.passes.masks.replay import Replay, Unknown, example, is_plain, mask_of
from fp8_inductor.passes.plan.devices import target_for
from fp8_inductor.passes.plan.lengths import has_promised_range
from fp8_inductor.reporting.records import GraphRecord, MaskRecord, cause_of

log = logging.getLogger("fp8_inductor")
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_UNSEEN = Unknown("it is inside a higher-order op, such as cond")


@dataclass
class _Plan:
    node: fx.Node
    record: MaskRecord
    proof: Proof | None = None
    sources: Sequence[fx.Node] = ()  # of the keys and the values, before they were repeated


def _arguments(node: fx.Node) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)


def _operands(node: fx.Node) -> list[Any]:
    return [example(_arguments(node)[name]) for name in _PARAMETERS[:4]]


class _Planner:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Input], mode: Any, may_group: bool) -> None:
        self._seen, self._may_group = Replay(module, inputs, mode).masks, may_group
        self._prover = Prover(mode.shape_env, not has_promised_range(mode.shape_env))
        self._proofs: dict[int, Proof | Unproven] = {}  # Layers share their mask.

    def _prove(self, mask: Formula) -> Proof:
        if id(mask) not in self._proofs:
            try:
                self._proofs[id(mask)] = self._prover.prove(mask)
            except Unproven as error:
                self._proofs[id(mask)] = error
        if isinstance(proof := self._proofs[id(mask)], Unproven):
            raise proof
        return proof

    def _proof(self, node: fx.Node, record: MaskRecord) -> Proof:
        query, *_, mask = operands = _operands(node)
        proofs = []
        for each in self._seen.get(node, [_UNSEEN]):
            if isinstance(each, Unknown):
                record.from_input = each.is_input
                raise Unproven(each.reason)
            proofs.append(self._prove(each))
        if len({proof.form for proof in proofs}) > 1:
            raise Unproven("it differs between the calls of a shared region")
        if not all(map(is_plain, operands)) or mask.requires_grad or _arguments(node).get("is_causal"):
            raise Unproven("it is learnt, or comes with is_causal or a tensor subclass")
        pairs = zip(reversed(mask.shape[:-2]), reversed(query.shape[:-2]), strict=False)
        if mask.dim() > query.dim() or not all(same(own, 1) or same(own, size) for own, size in pairs):
            raise Unproven("it has more batches or heads than the queries")
        return Proof(proofs[0].form, tuple(dict.fromkeys(guard for proof in proofs for guard in proof.guards)))

    def plan(self, node: fx.Node) -> _Plan:
        plan = _Plan(node, MaskRecord(module_name(node)))
        try:
            plan.proof = self._proof(node, plan.record)
        except Unproven as error:
            plan.record.reason = str(error)
            return plan
        found = [before_repeat(node, _arguments(node)[name]) for name in ("key", "value")]
        sources = [each for each in found if each]
        if self._may_group and len(sources) == 2 and same(*(example(each).size(1) for each in sources)):
            plan.sources = sources if has_grouped_kernel(node, *_operands(node)[:3]) else ()
        plan.record.form, plan.record.grouped = plan.proof.form, bool(plan.sources)
        plan.record.guard = " and ".join(map(str, plan.proof.guards))
        return plan


def _minds_strides(node: fx.Node) -> bool:
    """Whether something that follows may need the strides that it was traced with, as `view` does."""
    rearranges = ("transpose", "permute", "reshape", "flatten")
    users = [user for user in node.users if called(user) not in ("contiguous", "size")]
    readers = [user for user in users if user.target not in (torch.nn.functional.linear, torch.matmul)]
    return any(called(user) not in rearranges or _minds_strides(user) for user in readers)


def _rewrite(plan: _Plan) -> None:
    node, given = plan.node, _arguments(plan.node)

    def method(name: str, *args: Any) -> fx.Node:
        made = node.graph.call_method(name, args)
        made.meta = {key: held for key, held in node.meta.items() if key != "example_value"}
        return made

    given |= {"attn_mask": None, "is_causal": plan.record.form == CAUSAL}
    with node.graph.inserting_before(node):
        for name, source in zip(("key", "value"), plan.sources, strict=False):
            given |= {name: source, "enable_gqa": True}
            if example(source).dim() == 5:
                given[name] = method("squeeze", source, 2)
                with example(source).fake_mode:
                    given[name].meta["example_value"] = example(source).squeeze(2)
    node.args, node.kwargs = tuple(given.pop(name) for name in _PARAMETERS[:3]), given
    if _minds_strides(node):  # Another kernel may lay its result out otherwise.
        order = sorted(range(example(node).dim()), key=lambda dim: -hint(example(node).stride(dim)))
        users = list(node.users)
        with node.graph.inserting_before(node.next):
            as_before = method("contiguous", method("permute", node, order))
            restored = method("permute", as_before, [order.index(dim) for dim in range(len(order))])
        restored.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, restored)


def _estimate(plan: _Plan, options: Options) -> None:
    if all(map(is_plain, operands := _operands(plan.node))):
        query, key, values = ([hint(size) for size in each.shape] for each in operands[:3])
        plan.record.queries = query[-2]
        if target := target_for(operands[0].device, options):
            flops = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + values[-1])
            plan.record.seconds = cost.seconds(flops, example(plan.node).requires_grad, target)


def drop_masks(module: fx.GraphModule, inputs: Sequence[Input], options: Options, record: GraphRecord) -> None:
    """Nothing changes until every mask has been judged, so a failure leaves the graph as it was."""
    parts = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    masked = [node for node in nodes if isinstance(mask_of(node), fx.Node)]
    mode = next((example(node).fake_mode for node in nodes if is_plain(example(node))), None)
    if not masked or mode is None:
        return
    try:
        # Inside `sdpa_kernel`, the kernels that take grouped queries may be switched off.
        planner = _Planner(module, inputs, mode, not any("sdp" in node.name for node in nodes))
        plans = [planner.plan(node) for node in masked]
        for plan in plans:
            _estimate(plan, options)
    except Exception as error:
        if options.strict:
            raise
        log.debug("Judging the masks failed", exc_info=True)
        record.faults.append(f"A graph's attention keeps its masks, because the passes failed: {cause_of(error)}")
        return
    for plan in plans:
        if plan.proof and all(map(mode.shape_env.evaluate_expr, plan.proof.guards)):
            _rewrite(plan)
    for part in parts:
        part.recompile()
    record.masks += [plan.record for plan in plans]
