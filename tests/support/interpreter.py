"""Runs the generated kernels in Triton's interpreter, which checks their indexing and arithmetic without a GPU."""

import contextlib
import dataclasses
import functools
import re
import types
from unittest import mock

import numpy as np
import sympy
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.program import Layout
from fp8_inductor.kernels.formats import E4M3, E5M2
from fp8_inductor.kernels.matmul import probe

_FLOATS = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
_FLOATS |= {tl.float8e4nv: E4M3, tl.float8e5: E5M2}
_BITS = {4: torch.int32, 2: torch.int16, 1: torch.uint8}


def _to_torch(handle):
    if handle.dtype.scalar == tl.float64:
        return torch.from_numpy(np.array(handle.data)).float()
    dtype = _FLOATS[handle.dtype.scalar]
    data = np.ascontiguousarray(handle.data).view({4: np.int32, 2: np.int16, 1: np.uint8}[dtype.itemsize])
    return torch.from_numpy(data.copy()).view(dtype).float()


def _convert(self, source, to, *_):
    """The interpreter rounds floats wrongly. This rounds as the GPU does: to nearest, saturating for FP8."""
    dtype, wide = _FLOATS[to.scalar], _to_torch(source)
    if dtype.itemsize == 1:
        wide = wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    bits = wide.to(dtype).view(_BITS[dtype.itemsize]).numpy()
    return interpreter.TensorHandle(bits.view(interpreter._get_np_dtype(to.scalar)), to.scalar)


def _dot(self, a, b, total, *_):
    return interpreter.TensorHandle((_to_torch(a) @ _to_torch(b)).numpy() + total.data, total.dtype.scalar)


def _tanh(x):
    return tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), tl.float32), x.type)


def _index(self):
    return int(self.handle.data.reshape(-1)[0])


def _range(*bounds, **_):
    """The compiler's loop variable is a tensor."""
    return map(interpreter.interpreter_semantic.to_tensor, range(*bounds))


@functools.cache
def _rewritten(function):
    rewritten = interpreter.InterpretedFunction(function).rewrite()
    scope = rewritten.__globals__ | {"range": _range}
    return types.FunctionType(rewritten.__code__, scope, None, function.__defaults__)


def _call_interpreted(self, *args, **kwargs):
    return _rewritten(self.fn)(*args, **kwargs)


def _remembering(initialize, key):
    """An `__init__` that works each distinct object out once."""
    known = {}

    def remembered(self, *args):
        if (name := key(*args)) not in known:
            initialize(self, *args)
            known[name] = dict(vars(self))
        vars(self).update(known[name])

    return remembered


_new_block_type = _remembering(tl.block_type.__init__, lambda element, shape: (element.name, *map(int, shape)))
_new_tensor = _remembering(tl.tensor.__init__, lambda handle, kind: kind.name)


def _numpy_dtype(kind, own=interpreter._get_np_dtype, known={}):  # noqa: B006
    if kind.name not in known:
        known[kind.name] = own(kind)
    return known[kind.name]


def _tensor(self, handle, type):
    _new_tensor(self, None, type)
    self.handle, self.type, self.dtype = handle, type, type.scalar


@contextlib.contextmanager
def _fast_interpreter():
    """Most of its time goes on the types of values, and on checks for overflow whose results it throws away."""
    builder, semantic = interpreter.interpreter_builder, type(interpreter.interpreter_semantic)
    own_broadcast = semantic.broadcast_impl_value

    def broadcast(self, a, b):
        alike = a.type.is_block() and b.type.is_block() and a.type.shape.values == b.type.shape.values
        return (a, b) if alike else own_broadcast(self, a, b)

    with (
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(tl.block_type, "__init__", _new_block_type),
        mock.patch.object(tl.tensor, "__init__", _tensor),
        mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
        mock.patch.object(semantic, "broadcast_impl_value", broadcast),
    ):
        yield


_type_checked = set()


def _type_check(source, arguments, constants):
    """Runs the compiler's front end, which refuses much that the interpreter lets through."""
    signature = {name: mangle_type(each) for name, each in arguments.items()}
    if (key := (re.sub(r"\b\d+\b", "", source), *signature.values())) in _type_checked:
        return  # it differs from an earlier kernel only in its sizes
    target = GPUTarget("cuda", 90, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({"sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    program = ASTSource(functions.jit(source), signature | dict.fromkeys(constants, "constexpr"), constants)
    program.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
    _type_checked.add(key)


@contextlib.contextmanager
def _faithful_interpreter():
    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor
    patch_core = interpreter._patch_lang_core
    own_splat, own_reduce = builder.create_splat, interpreter.ReduceOps.generic_reduce

    def reduce(self, operands):
        # Its own calls the combining function once for each element, which took most of these tests' time.
        is_maximum = self.combine_fn is functions.larger
        return self.min_max(operands[0], np.max) if is_maximum else own_reduce(self, operands)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", _index)  # its own fails on numpy 2.4

    def patch_with_range(language, scope):
        patch_core(language, scope)
        scope.set_attr(language, "range", _range)

    def splat(self, kind, scalar):
        # A comparison of scalars keeps its operands' type there, which Triton 3.9 then refuses as a mask.
        is_flag = scalar.data.dtype == np.bool_
        return own_splat(self, kind, interpreter.TensorHandle(scalar.data, tl.int1) if is_flag else scalar)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(builder, "create_splat", splat))
        for name in ("create_fp_to_fp", "create_fp_ext", "create_fp_trunc"):
            stack.enter_context(mock.patch.object(builder, name, _convert))
        stack.enter_context(mock.patch.object(interpreter.ReduceOps, "generic_reduce", reduce))
        stack.enter_context(mock.patch.object(builder, "create_dot", _dot))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_with_index))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_core", patch_with_range))
        stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call_interpreted))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _stores_only_into(tensors):
    """A stray store would spoil this process's heap, and show much later."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
    own = interpreter.InterpreterBuilder.create_masked_store

    def store(self, pointers, values, mask, *rest):
        if (written := np.asarray(pointers.data)[np.asarray(mask.data, bool)]).size:
            first, last = int(written.min()), int(written.max())
            assert any(first in span and last in span for span in spans), "a store lies outside the kernel's results"
        return own(self, pointers, values, mask, *rest)

    return mock.patch.object(interpreter.InterpreterBuilder, "create_masked_store", store)


@functools.cache
def _interpreted(source):
    namespace = {**functions.NAMESPACE, "approximate_tanh": _tanh, "libdevice": types.SimpleNamespace(tanh=_tanh)}
    namespace["to_bfloat16"] = lambda x: x.to(tl.bfloat16)
    namespace["sigmoid"] = lambda x: 1.0 / (1.0 + tl.exp(x * -1.0))
    namespace["range"] = _range
    namespace["core"] = tl.core  # the interpreter patches the modules that it sees, and tl.sum calls into this one
    return interpreter.InterpretedFunction(functions.define(source, namespace))


class InterpreterLauncher:
    multiprocessors = 2
    shared_memory = 227 << 10
    tune = specializes = False

    def __init__(self, symbols, sources):
        self.symbols, self.sources = symbols, sources
        # Asked now, and remembered: once the interpreter has run, this process can no longer compile the probe.
        probe.specializes(torch.device("cpu"))

    def number(self, extent):
        return int(sympy.sympify(extent).subs(self.symbols))

    def layout(self, tensor):
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)

    def empty(self, shape, dtype):
        # Poisoned, so that an element that no kernel writes shows.
        sizes = [self.number(size) for size in shape]
        return torch.full([*sizes, dtype.itemsize], 0x7F, dtype=torch.uint8).view(dtype).view(sizes)

    def launch(self, source, arguments, configs):
        self.sources.append(source)
        held = {name: each if torch.is_tensor(each) else self.number(each) for name, each in arguments.items()}
        _type_check(source, held, configs[0].constants)
        results = [each for name, each in held.items() if name.startswith("out")]
        with _fast_interpreter(), _faithful_interpreter(), _stores_only_into(results):
            _interpreted(source)[tuple(map(self.number, configs[0].grid))](**held, **configs[0].constants)
