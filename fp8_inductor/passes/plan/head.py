"""Decides whether an output head's loss runs in our kernel, and which of its backward matmuls in FP8.

Its forward matmul is planned afterwards, as any linear's is. Whether the loss is taken follows from the forward graph
alone, so that it has the same bits with gradients and without.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.formats import ALIGNMENT, E4M3, E5M2, Format
from fp8_inductor.kernels.loss import probe
from fp8_inductor.kernels.reference import padded
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import depends_on_data, extent, hint, is_checkpointed, same, value
from fp8_inductor.passes.match.cross_entropy import CrossEntropy, match_cross_entropy
from fp8_inductor.passes.match.linears import Linear
from fp8_inductor.passes.match.loss_gradient import LossGradient, match_loss_gradient
from fp8_inductor.passes.plan import cost
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.describe import describe
from fp8_inductor.passes.plan.devices import device_obstacle, target_for
from fp8_inductor.passes.plan.exclusions import HEAD, Exclusions, obstacle
from fp8_inductor.passes.plan.scales import Scale
from fp8_inductor.reporting.records import MatmulRecord, OperandRecord

SMALLEST_VOCABULARY = 128  # below which lie classifiers, whose head is no part of a step's time
_LONG = 16384  # tokens, at which a graph with dynamic sizes is judged
_LAUNCHES = 45  # of a trained head with its loss, forward and backward
_LATER = "it is planned as a linear's"
_SLOWER = "FP8 would make its backward slower on {tokens} tokens, or no faster: an estimated {gain:.2f}x"
_HOST_BOUND = "on {tokens} tokens its backward's extra launches would outlast its work without CUDA graphs"


@dataclass
class HeadDecision(Decision):
    loss: CrossEntropy | None = None  # None if the head is left to the linears' plan
    why_not: str = ""  # in that case
    gradient: LossGradient | None = None  # None where the graph works it out, and a kernel then measures and casts it
    measured: bool = False  # the loss's kernel measures its powers


def _is_named(patterns: Sequence[str], linear: Linear) -> bool:
    return any(matches(pattern, name) for pattern in patterns for name in linear.names)


def _could_be_head(linear: Linear) -> bool:
    is_plain = not (obstacle(linear) or linear.is_batched or linear.matmuls[0].swapped)
    return is_plain and int(linear.sizes[1]) >= SMALLEST_VOCABULARY


def _work(linear: Linear, tokens: int) -> cost.Work:
    _, outputs, inputs = map(hint, linear.sizes)
    trainable = linear.parameter is None or linear.parameter.trainable
    return cost.Work(1, tokens, outputs, inputs, value(linear.node).dtype.itemsize, False, trainable, True, 1)


def _why_slower(decision: HeadDecision, target: Target, forced: bool) -> str:
    tokens = decision.linear.sizes[0]
    work = _work(decision.linear, hint(tokens) if isinstance(extent(tokens), int) else max(hint(tokens), _LONG))

    def seconds(fp8: bool) -> float:
        return sum(cost.role_cost(work, target, role, fp8)[0] for role in ("dgrad", "wgrad")[: 1 + work.trainable])

    # The weight is read once more than a linear's is, for the scales of its columns.
    in_fp8 = seconds(True) + work.outputs * work.inputs * work.itemsize / target.bandwidth
    decision.gain = seconds(False) / in_fp8
    if not forced and decision.gain < cost.WORTHWHILE:
        return _SLOWER.format(tokens=work.tokens, gain=decision.gain)
    plain = cost.role_cost(work, target, "forward", False)[0] + seconds(False)
    waits = plain < cost.host_seconds(_LAUNCHES) and not inductor_config.triton.cudagraphs
    return _HOST_BOUND.format(tokens=work.tokens) if waits and not forced else ""


def _refusal(decision: HeadDecision, options: Options, exclusions: Exclusions) -> str:
    linear = decision.linear
    included = _is_named(options.include, linear)
    if options.kernels != "auto":
        return "its loss needs our own kernels"
    if _is_named([pattern for pattern, *_ in options.bounds], linear):
        return "its loss's kernel takes no bound from fp8.bounds"
    if exclusions.is_kept_wide(linear) and not included:
        return "it is in fp32 inside a half-precision model"
    if depends_on_data(linear.sizes[0]):
        return "its number of tokens depends on data, and may be zero"
    if int(linear.sizes[2]) % ALIGNMENT:
        return f"its input width {linear.sizes[2]} is not a multiple of {ALIGNMENT}"
    if len({matmul.grad.identity for matmul in linear.matmuls if matmul.grad}) > 1:
        return "its two backward matmuls take different gradients"
    if decision.target and (slower := _why_slower(decision, decision.target, options.force or included)):
        return slower
    return "" if probe.works(value(linear.node).device) else "the kernels for its loss failed their trial on this GPU"


def _decide(linear: Linear, loss: CrossEntropy, options: Options, exclusions: Exclusions) -> HeadDecision:
    decision = HeadDecision(linear, target_for(value(linear.node).device, options))
    decision.reasons = {matmul.role: _LATER for matmul in linear.matmuls}
    decision.why_not = _refusal(decision, options, exclusions)
    if decision.why_not:
        return decision
    decision.loss, decision.work = loss, _work(linear, hint(linear.sizes[0]))
    decision.measured = options.scaling in ("rowwise", "tensorwise")
    for matmul in linear.matmuls[1:]:
        is_expanded = matmul.role == "wgrad" and not same(linear.batch, 1)  # each batch entry has a gradient of its own
        if matmul.role in options.roles and not is_expanded:
            decision.reasons[matmul.role], decision.fast[matmul.role] = "", options.fast_accum is True
    if decision.converted and (grad := decision.converted[0].grad):
        decision.gradient = match_loss_gradient(loss, grad)
    by_column = Scale(Format(E4M3, "row"), options.pow2_scales is True)
    decision.scales = {"input": by_column, "weight": by_column, "grad_output": Scale(Format(E5M2, "row"), False)}
    return decision


def plan_heads(
    graph: fx.Graph, linears: Sequence[Linear], weights: dict[fx.Node, Input], options: Options
) -> list[HeadDecision]:
    """`linears` are all of the graph's."""
    has_gpu = any(value(linear.node).is_cuda for linear in linears)
    found = [(each, match_cross_entropy(each)) for each in linears if _could_be_head(each)]
    if not {"dgrad", "wgrad"} & set(options.roles) or not any(loss for _, loss in found):
        return []
    exclusions, decisions = Exclusions(graph, linears, weights), []
    for linear, loss in found:
        device = value(linear.node).device
        is_out = _is_named(options.skip, linear) or device_obstacle(device, target_for(device, options), has_gpu)
        if loss and not is_out and exclusions.reason(linear) == HEAD:
            decisions.append(_decide(linear, loss, options, exclusions))
    return decisions


def _gradient_record(decision: HeadDecision, plain: OperandRecord) -> OperandRecord:
    loss, gradient, record = decision.loss, decision.gradient, replace(plain, producer="cross-entropy")
    if loss is None or gradient is None or decision.measured:
        return record
    steps = ["softmax: exp(z - max z) <= 1"]
    steps += ["soft cap: its slope 1 - tanh^2 <= 1"] if loss.transform.inner else []
    steps += ["cross-entropy: each entry is that times g, the token's incoming gradient over its softmax's sum"]
    steps += ["the target's entry is kept apart, and added exactly"]
    steps += ["label smoothing: the same for every word, and added exactly"] if gradient.even is not None else []
    steps += ["returned logits: their own gradient t is measured, and added"] if gradient.own else []
    return replace(record, scale_source="proven", bound="|g|" + " + max|t|" * bool(gradient.own), derivation=steps)


def describe_head(decision: HeadDecision) -> list[MatmulRecord]:
    """The rows of its converted backward matmuls."""
    rows = [row for row in describe([decision]) if row.fp8]
    tokens, words, inputs = map(hint, decision.linear.sizes)
    for row in rows:
        grad, other = row.operands
        row.operands = [_gradient_record(decision, grad), replace(other, granularity="row")]
        row.kernel = "library" if decision.target else row.kernel
        is_wgrad = row.role == "wgrad"
        row.kernel_shape = [padded(words), inputs, padded(tokens)] if is_wgrad else [tokens, inputs, padded(words)]
        if is_wgrad and not is_checkpointed(decision.linear.node):
            row.kept_bytes = tokens * inputs * value(decision.linear.node).dtype.itemsize
    return rows
