"""Captures joint graphs as the backend sees them, runs them, and compares their values with their bounds."""

import contextlib
import copy

import torch
from torch import fx, nn
from torch._functorch.aot_autograd import aot_function
from torch._inductor.decomposition import select_decomp_table

from fp8_inductor.passes.bound.ranges import Ranges
from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import value

aten = torch.ops.aten
MATMULS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1}


class _Captured(Exception):
    pass


class Traced:
    """The graph of `function(*inputs, *parameters.values())`: the joint one if anything requires a gradient."""

    def __init__(self, function, inputs, parameters=None, *, dynamic=False):
        parameters = parameters or {}
        self.args = [*inputs, *parameters.values()]

        def capture(module, *_, **__):
            self.module = module
            raise _Captured

        with contextlib.suppress(_Captured):
            table = select_decomp_table()
            aot_function(function, capture, partition_fn=capture, decompositions=table, dynamic=dynamic)(*self.args)
        self.graph = self.module.graph
        self.graph.set_codegen(fx.graph.CodeGen())
        placeholders = self.graph.find_nodes(op="placeholder")
        self.tangents = placeholders[len(self.args) :]
        self.names = dict(zip(placeholders[len(inputs) :], parameters, strict=False))
        self.ranges = Ranges(self.graph, self.names)
        self.nodes = [node for node in self.graph.nodes if isinstance(value(node), torch.Tensor)]
        (self.end,) = self.graph.find_nodes(op="output")
        results = self.end.all_input_nodes
        self.output = results[0]
        # The gradient of the first input that requires one.
        self.grad = results[len(self.tangents)] if self.tangents else None
        self._emitted = {}

    @classmethod
    def of_module(cls, module, *inputs, pick=lambda result: result, **options):
        parameters = dict(module.named_parameters()) | dict(module.named_buffers())
        module = copy.deepcopy(module)

        def function(*args):
            state = dict(zip(parameters, args[len(inputs) :], strict=True))
            return pick(torch.func.functional_call(module, state, args[: len(inputs)]))

        return cls(function, inputs, parameters, **options)

    def operand(self, weight, role):
        """A linear's input ("forward") or output gradient ("dgrad"), by the name of its weight."""
        found = []
        for node in self.nodes:
            if node.target in MATMULS:
                left, right = node.args[MATMULS[node.target] :]
                while right.op != "placeholder" and len(right.all_input_nodes) == 1:
                    right = right.all_input_nodes[0]
                if self.names.get(right) == weight:
                    found.append(left)
        return found[("forward", "dgrad").index(role)]

    def emit(self, node):
        if node not in self._emitted:
            bound = self.ranges.bound(node)
            self._emitted[node] = bound and bound.emit(self.builder(), self._measure)
        return self._emitted[node]

    def builder(self):
        # The output node has no fake value, from which a builder takes its mode.
        self.end.meta["val"] = value(self.output)
        return Builder(self.end, "bound")

    def _measure(self, leaf):
        if leaf not in self._emitted:
            self._emitted[leaf] = leaf.emit(self.builder())
        return self._emitted[leaf]

    def run(self, args=None, tangents=None, *, fp8=None):
        """Every node's value. With `fp8`, matmuls round their left operand to that dtype and their right to e4m3."""
        if tangents is None:
            tangents = [torch.randn(value(node).shape).to(value(node).dtype) for node in self.tangents]
        interpreter = _Interpreter(self.module, fp8)
        with torch.no_grad():
            interpreter.run(*(args or self.args), *tangents)
        return interpreter.env

    def usage(self, nodes=None, args=None, tangents=None, *, fp8=None):
        """For each bounded node, the largest ratio of a finite value to its bound. Above 1, the bound is wrong."""
        limits = {node: limit for node in nodes or self.nodes if (limit := self.emit(node))}
        values = self.run(args, tangents, fp8=fp8)
        ratios = {}
        for node, limit in limits.items():
            actual, allowed = values[node].double().abs(), values[limit]
            assert allowed.dtype == torch.float32
            assert allowed.shape == ((*actual.shape[:-1], 1) if self.ranges.bound(node).per_row else ())
            # A bound is NaN only if it overflowed, or if something that it measured was not finite.
            if all((values[leaf.node].float().abs() < 1e9).all() for leaf in self.ranges.bound(node).leaves):
                assert not allowed.isnan().any()
            counted = actual.isfinite() & (actual > 1e-36) & ~allowed.isnan()
            ratios[node] = torch.where(counted, actual / allowed, 0).max().item() if actual.numel() else 0.0
        return ratios


def round_to_fp8(tensor, dtype, dim):
    largest = tensor.float().abs().amax(dim, keepdim=True).clamp_min(1e-30)
    scale = torch.exp2(torch.ceil(torch.log2(largest / torch.finfo(dtype).max)))
    return (tensor.float() / scale).to(dtype).float() * scale


class _Interpreter(fx.Interpreter):
    def __init__(self, module, fp8):
        super().__init__(module, garbage_collect_values=False)
        self.fp8 = fp8

    def call_function(self, target, args, kwargs):
        if self.fp8 is None or target not in MATMULS:
            return target(*args, **kwargs)
        *bias, left, right = args
        rounded = round_to_fp8(left, self.fp8, -1), round_to_fp8(right, torch.float8_e4m3fn, -2)
        return target(*(part.float() for part in bias), *rounded, **kwargs).to(left.dtype)


def tiny_model(family, *, layers=2, attention="sdpa", dtype=torch.float32, **options):
    """The joint graph of a Hugging Face model, 32 wide."""
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": 64, "attn_implementation": attention, "use_cache": False, **options}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=layers, bos_token_id=0, eos_token_id=0, **shared)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **shared)
    model = transformers.AutoModel.from_config(config).to(dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return Traced.of_module(_WithMask(model), torch.randint(64, (2, 8)))


class _WithMask(nn.Module):
    """Passes a ready-made mask, so that the model does not look at values to make one."""

    def __init__(self, model):
        super().__init__()
        self.m = model

    def forward(self, tokens):
        mask = torch.full((2, 1, 8, 8), torch.finfo(self.m.dtype).min, dtype=self.m.dtype).triu(1)
        return self.m(tokens, attention_mask=mask).last_hidden_state
