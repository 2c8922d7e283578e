"""What the kernels need of Inductor's private lowering interface, and the launcher that inlines them in its code."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import config as inductor_config
from torch._inductor import ir, select_algorithm
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code
from torch._inductor.kernel.mm import aten__fp8_mm as library_mm
from torch._inductor.lowering import lowerings, make_fallback
from torch._inductor.select_algorithm import autotune_select_algorithm, realize_inputs
from torch._inductor.virtualized import V

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import may_time
from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Layout
from fp8_inductor.kernels.launch import gluon
from fp8_inductor.kernels.matmul import probe, torch_mm
from fp8_inductor.kernels.triton_or_stub import HAS_TRITON, triton

__all__ = ["V", "ir", "library_mm", "lowerings", "realize_inputs"]

aten = torch.ops.aten

# On the CPU each op stays a call of its reference.
for _op in ops.REFERENCES:
    make_fallback(_op, warn=False)
make_fallback(torch_mm.library_bmm, warn=False)


def as_lowering(function: Callable[..., Any], example: Any) -> Callable[..., Any]:
    """Marks a graph node's target as one that Inductor calls with its own tensors, in place of looking it up."""
    function._inductor_lowering_function = True  # type: ignore[attr-defined]
    function._inductor_lowering_output_metadata_fn = lambda *_: example  # type: ignore[attr-defined]
    return function


def _scratch_for_the_grid(declare: Callable[..., Any], index: int, workspace: Any, **options: Any) -> Any:
    """Torch 2.11 allocates one program's scratch. Descriptors that are made there would overwrite other tensors."""
    lines, name = declare(index, workspace, **options)
    one, every = f"_size[] = {{{workspace.size}}}", f"_size[] = {{{workspace.size}LL * grid_0 * grid_1 * grid_2}}"
    return [line.replace(one, every) for line in lines], name


def _array_of_its_own(wrapper: Any, *args: Any, **options: Any) -> Any:
    """Torch 2.11 shares arrays by the address of a freed object, so now and then one is used above its declaration."""
    wrapper.codegen_int_array_var_cache.clear()
    return type(wrapper).codegen_int_array_var(wrapper, *args, **options)


def mend_cpp_wrapper() -> None:
    """If the graph being lowered has one."""
    graph: Any = V.graph
    if not graph.cpp_wrapper or "init_wrapper_code" in vars(graph):
        return

    def init_wrapper_code(*args: Any, **kwargs: Any) -> None:
        type(graph).init_wrapper_code(graph, *args, **kwargs)
        wrapper = graph.wrapper_code
        if shared := getattr(wrapper, "device_codegen", None):
            wrapper.device_codegen = own = copy.copy(shared)
            own.cpp_scratch = functools.partial(_scratch_for_the_grid, shared.cpp_scratch)
            wrapper.codegen_int_array_var = functools.partial(_array_of_its_own, wrapper)

    graph.init_wrapper_code = init_wrapper_code


class _TemplateKernel(select_algorithm.TritonTemplateKernel):
    def render(self, template: Any, kwargs: Any, *args: Any, **options: Any) -> Any:
        output = {"output": lambda: self.args.output(self.output_node.get_name())}
        return super().render(template, kwargs | output, *args, **options)


class Template(select_algorithm.TritonTemplate):
    """A template whose `source` calls `function`. That stores the result itself, at `{{output()}}`."""

    kernel_type = _TemplateKernel

    def __init__(self, name: str, grid: Callable[..., Any], source: str, function: Any) -> None:
        called = user_defined_triton_kernel_transitive_closure_source_code(function) if HAS_TRITON else ""
        super().__init__(name, select_algorithm.SymbolicGridFn(grid), f"{source}\n@triton.jit\n{called}")


def autotune(name: str, choices: list[Any], inputs: list[Any], layout: Any) -> Any:
    # Timed at once: left until scheduling, the choice would be made together with an epilogue that we forbid.
    chosen = autotune_select_algorithm(name, choices, inputs, layout, return_multi_template=False)
    return chosen[0] if isinstance(chosen, tuple) else chosen


def _boxed(tensor: Any) -> Any:
    return tensor if isinstance(tensor, ir.TensorBox) else ir.TensorBox(tensor)


def _simplified(extent: Extent) -> Extent:
    extent = V.graph.sizevars.simplify(sympy.sympify(extent))
    return int(extent) if extent.is_number else extent


def in_memory(tensor: Any) -> Any:
    """The tensor in a buffer whose strides are settled."""
    if not ir.is_storage_and_layout(tensor):
        tensor.realize()
    tensor = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(tensor, freeze=True)
    return _boxed(tensor)


def _is_aligned(tensor: Any) -> bool:
    start = tensor.get_layout().offset * tensor.get_dtype().itemsize
    known = V.graph.sizevars.statically_known_multiple_of(sympy.sympify(start), 16)
    return bool(known) and tensor.get_name() not in V.graph.unaligned_buffers


def dense(tensor: Any) -> Any:
    """The tensor contiguous and aligned, copied only if it is not."""
    tensor = in_memory(tensor)
    strides = ir.FlexibleLayout.contiguous_strides(tensor.get_size())
    if tensor.get_layout().is_contiguous() and _is_aligned(tensor):
        return tensor
    copied = ir.ExternKernel.copy_input(tensor)
    ir.as_storage_and_layout(copied, freeze=True, exact_strides=strides)
    return _boxed(copied)


@functools.cache
def _tuned(source: str, configs: tuple[tuple[tuple[tuple[str, int], ...], int, int], ...]) -> Any:
    choices = [triton.Config(dict(held), num_warps=warps, num_stages=stages) for held, warps, stages in configs]
    # A function of its own: Inductor takes two launches of one function for the same kernel, whatever their configs.
    return triton.autotune(choices, key=[])(triton.jit(functions.define(source, functions.NAMESPACE)))


class _Launch(ir.UserDefinedTritonKernel):
    """A kernel that writes the arguments named `out...` and no others.

    Inductor would find that out by compiling each launch, and where it cannot it takes every argument for written.
    """

    def __init__(self, kernel: Any, grid: list[list[Extent]], arguments: dict[str, Any]) -> None:
        tensors = {
            name: self.unwrap_storage_for_input(self.realize_input(held))
            for name, held in arguments.items()
            if isinstance(held, ir.TensorBox)
        }
        sizes = tuple(held for name, held in arguments.items() if name not in tensors)
        self.device = next(iter(tensors.values())).get_device()
        nothing = functools.partial(ir.NoneLayout, device=self.device)
        ir.ExternKernel.__init__(self, None, nothing(), list(tensors.values()), sizes, arguments | tensors)
        self.kernel_idx, self.grid, self.launch_kwargs = kernel_side_table.add_kernel(kernel), grid, ()
        self.ordered_kwargs_for_cpp_kernel = list(arguments)
        self.mutable_args = [held for name, held in arguments.items() if name.startswith("out")]
        self.mutation_outputs = [ir.MutationOutput(nothing(), held, self) for held in self.mutable_args]
        V.graph.register_operation(self)

    def can_fuse_epilogue(self) -> bool:
        return False


class _SpecializedLaunch(_Launch):
    def __init__(self, source: str, arguments: dict[str, Any]) -> None:
        super().__init__(None, [], arguments)
        self.source = source

    def codegen(self, wrapper: Any) -> None:
        held = [self.get_kwargs_value(name) for name in self.ordered_kwargs_for_cpp_kernel]
        tensors = ", ".join(each.codegen_reference() for each in held if isinstance(each, ir.IRNode))
        sizes = ", ".join(wrapper.codegen_sizevar(each) for each in held if not isinstance(each, ir.IRNode))
        name = f"fp8_mm_{hashlib.sha256(self.source.encode()).hexdigest()[:12]}"
        wrapper.add_import_once(f"import {gluon.__name__}")
        if name not in wrapper.header.getvalue():
            wrapper.header.writeline(f"{name} = {gluon.__name__}.Kernel({self.source!r})")
        wrapper.writeline(f"{name}([{tensors}], [{sizes}])")


def tunes_casts() -> bool:
    return bool(inductor_config.max_autotune or inductor_config.max_autotune_pointwise) and may_time()


class InductorLauncher:
    """Adds buffers and launches to the graph that Inductor is lowering."""

    def __init__(self, where: torch.device, target: Target) -> None:
        self.where = where
        self.multiprocessors, self.shared_memory = target.multiprocessors, target.shared_memory
        self.tune = tunes_casts()

    @property
    def specializes(self) -> bool:
        return not V.graph.cpp_wrapper and probe.specializes(self.where)

    def layout(self, tensor: Any) -> Layout:
        sizes, strides = (tuple(map(_simplified, extents)) for extents in (tensor.get_size(), tensor.get_stride()))
        return Layout(sizes, strides, _is_aligned(tensor))

    def empty(self, shape: Sequence[Extent], dtype: torch.dtype) -> Any:
        sizes = [sympy.sympify(size) for size in shape]
        strides = ir.FlexibleLayout.contiguous_strides(sizes)
        return lowerings[aten.empty_strided](sizes, strides, dtype=dtype, device=self.where)

    def launch(self, source: str, arguments: dict[str, Any], configs: Sequence[LaunchConfig]) -> None:
        mend_cpp_wrapper()
        kernel = _tuned(source, tuple((tuple(c.constants.items()), c.warps, c.stages) for c in configs))
        _Launch(kernel, [[*config.grid, 1, 1][:3] for config in configs], arguments)

    def launch_specialized(self, source: str, arguments: dict[str, Any]) -> None:
        # Built now, where a failure still has a way out. At run time it comes from Triton's cache.
        tensors = [held for held in arguments.values() if isinstance(held, ir.TensorBox)]
        gluon.build(source, tuple((tensor.get_dtype(), _is_aligned(tensor)) for tensor in tensors))
        _SpecializedLaunch(source, arguments)
