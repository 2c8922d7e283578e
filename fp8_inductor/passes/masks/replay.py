"""Finds the formula of each attention's mask, by running the part of Dynamo's graph that needs no input.

It runs on fake tensors, so that every spelling of an op arrives as ATen's. That graph still writes in place, so a
formula is forgotten whenever something may have written to its tensor's storage.
"""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_inductor.internals import FakeTensor, TorchDispatchMode, enable_python_dispatcher, tree_leaves, tree_map_only
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import argument, size_expr
from fp8_inductor.passes.masks.arithmetic import name_of
from fp8_inductor.passes.masks.elements import IGNORE_THEIR_INPUT, RULES, Formula, Result

# Higher-order ops that call their graph once, and the place of the first argument that they hand it.
_CALL_THEIR_GRAPH = {"tag_activation_checkpoint": 1, "wrap": 1, "invoke_subgraph": 2}
_ATTENTION = (
    F.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_CHANGED = "it may be changed in place"


@dataclass(frozen=True)
class Unknown:
    """Stands for a tensor that has no formula."""

    reason: str
    is_input: bool = False


def _described(given: Input) -> Unknown:
    if given.static:
        return Unknown(f"it depends on the {'buffer' if given.buffer else 'parameter'} {given.name}, which may change")
    return Unknown(f"it depends on the input {given.name.removeprefix('kwargs.')}", is_input=True)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def mask_of(node: fx.Node) -> Any:
    return argument(node, 3, "attn_mask") if node.target in _ATTENTION else None


def _tensors(held: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor)]


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, *map(size_expr, tensor.shape)


def is_plain(tensor: Any) -> bool:
    """No subclass, nothing sparse or nested, and not under `vmap`."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


class _Formulas(TorchDispatchMode):  # type: ignore[misc]
    """Gives the result of each ATen op its formula."""

    def __init__(self) -> None:
        super().__init__()
        # By storage, and then by tensor. Holding the tensor keeps its id its own.
        self._held: dict[Any, dict[int, tuple[Tensor, Formula]]] = {}
        self.missing = ""  # the last op that had no rule

    def of(self, tensor: Tensor) -> Formula | None:
        return self._held.get(tensor.untyped_storage(), {}).get(id(tensor), (None, None))[1]

    def shares_storage(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._held

    def forget(self, tensors: Any) -> None:
        for tensor in _tensors(tensors):
            self._held.get(tensor.untyped_storage(), {}).clear()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not _tensors(result) and not op._schema.is_mutable:
            return result
        formula = self._formula(op, args, kwargs, result) if is_plain(result) else None
        for i, parameter in enumerate(op._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                self.forget(args[i] if i < len(args) else kwargs.get(parameter.name))
        if formula:
            self._held.setdefault(result.untyped_storage(), {})[id(result)] = result, formula
        return result

    def _formula(self, op: Any, args: Any, kwargs: Any, result: Any) -> Formula | None:
        name, out = name_of(op), Result(op, tuple(map(size_expr, result.shape)), result.dtype)
        if name == "lift_fresh" and result.constant is not None and result.constant.numel() == 1:
            name, args = "full", (result.item(),)  # a literal, as in torch.tensor(0.0)
        is_other = op is torch.ops.aten.view.dtype or any(each.is_out for each in op._schema.arguments)
        if op.namespace != "aten" or name not in RULES or is_other or result.is_complex():
            self.missing = name
            return None
        if op._schema.is_mutable and not self.of(args[0]):  # Its storage may have views that are not followed.
            return None
        args = args[1:] if name in IGNORE_THEIR_INPUT else args
        if not all(is_plain(each) and self.of(each) for each in _tensors((args, kwargs))):
            return None
        args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs))
        return Formula(out.shape, out.dtype, lambda path, index: RULES[name](out, path, index, *args, **kwargs))


def _is_torchs_own(node: fx.Node) -> bool:
    """Whether to run it. A higher-order op, or a function of the user's, might do anything."""
    if node.op == "call_method" or isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return True
    module = getattr(node.target, "__module__", None)
    return node.target is getattr or module in (
        "torch",
        "torch.functional",
        "torch.nn.functional",
        "torch._C._nn",
        "_operator",
    )


class Replay:
    """`masks` has what each attention's mask is in each call of its graph."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Input], mode: Any) -> None:
        self.masks: dict[fx.Node, list[Formula | Unknown]] = defaultdict(list)
        self._formulas, self._mode = _Formulas(), mode
        self._walk(module, list(map(_described, inputs)))

    def _walk(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            first = _CALL_THEIR_GRAPH.get(getattr(node.target, "__name__", ""))
            if node.op == "output":
                return fx.node.map_arg(node.args[0], values.get)
            if node.op == "get_attr":
                values[node] = Unknown("it depends on a tensor that is held outside the graph")
            elif first and isinstance(node.target, torch._ops.HigherOrderOperator):
                inner = operator.attrgetter(node.args[0].target)(module)
                values[node] = self._walk(inner, fx.node.map_arg(node.args[first:], values.get))
            elif node.target is operator.getitem and isinstance(values[node.args[0]], tuple | list):
                values[node] = values[node.args[0]][node.args[1]]
            elif node.op != "placeholder":
                values[node] = self._step(node, values)

    def _known(self, held: Any) -> Formula | Unknown:
        return held if isinstance(held, Unknown) else self._formulas.of(held) or Unknown(_CHANGED)

    def _step(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        sources = [source for source in node.all_input_nodes if _tensors(example(source)) or _tensors(values[source])]
        held = [
            leaf for source in sources for leaf in tree_leaves(values[source]) if isinstance(leaf, Tensor | Unknown)
        ]
        unknowns = [each for each in map(self._known, held) if isinstance(each, Unknown)]
        name = str(getattr(node.target, "__name__", node.target))
        unknown = max(unknowns, key=lambda each: each.is_input, default=None)
        if isinstance(mask := mask_of(node), fx.Node):
            self.masks[node].append(self._known(values[mask]))
        elif _tensors(held) or (_tensors(example(node)) and (not sources or name in IGNORE_THEIR_INPUT)):
            self._formulas.missing = ""
            with contextlib.suppress(Exception):  # It ran for Dynamo, in a context that is lacking here.
                result = self._run(node, values)
                lacking = unknown or Unknown(f"the proof has no rule for {self._formulas.missing or name}")
                return fx.node.map_aggregate(result, functools.partial(self._followed, lacking))
            self._formulas.forget(held)
        return unknown or Unknown(f"the proof has no rule for {name}")

    def _followed(self, unknown: Unknown, result: Any) -> Any:
        """A view with no formula is followed too, since something may write through it."""
        return result if isinstance(result, Tensor) and self._formulas.shares_storage(result) else unknown

    def _run(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        def stand_in(source: fx.Node) -> Any:
            if isinstance(values[source], Tensor):
                return values[source]
            if not is_plain(like := example(source)):
                if like is None or _tensors(like):
                    raise NotImplementedError(source)
                return like
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

        expected = _tensors(example(node))
        if not _is_torchs_own(node) or not all(map(is_plain, expected)):
            raise NotImplementedError(node)
        with self._faking():
            args: Any = fx.node.map_arg(node.args, stand_in)
            kwargs: Any = fx.node.map_arg(node.kwargs, stand_in)
            target: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
            with self._formulas:
                result = target(*args, **kwargs)
        if node.users and list(map(_kind, _tensors(result))) != list(map(_kind, expected)):
            self._formulas.forget(result)  # as under autocast
        return result

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        sizes = self._mode.shape_env.ignore_fresh_unbacked_symbols()
        with torch.inference_mode(False), torch.no_grad(), self._mode, enable_python_dispatcher(), sizes:
            yield
