"""Runs the generated kernels in Triton's interpreter, which checks their indexing and arithmetic without a GPU."""

import contextlib
import types
from unittest import mock

import numpy as np
import sympy
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from fp8_inductor.kernels import device, probe, twins
from fp8_inductor.kernels.program import Layout

_FLOATS = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
_FLOATS |= {tl.float8e4nv: twins.E4M3, tl.float8e5: twins.E5M2}
_BITS = {4: torch.int32, 2: torch.int16, 1: torch.uint8}


def _to_torch(handle):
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


def _call_interpreted(self, *args, **kwargs):
    return interpreter.InterpretedFunction(self.fn).rewrite()(*args, **kwargs)


@contextlib.contextmanager
def _faithful_interpreter():
    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor
    own_splat, own_reduce = builder.create_splat, interpreter.ReduceOps.generic_reduce

    def reduce(self, operands):
        # Its own calls the combining function once for each element, which took most of these tests' time.
        is_maximum = self.combine_fn is device.larger
        return self.min_max(operands[0], np.max) if is_maximum else own_reduce(self, operands)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", _index)  # its own fails on numpy 2.4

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
        stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call_interpreted))
        stack.enter_context(np.errstate(all="ignore"))
        yield


class InterpreterHost:
    multiprocessors = 2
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

    def launch(self, source, arguments, choices):
        self.sources.append(source)
        namespace = {**device.NAMESPACE, "approximate_tanh": _tanh, "libdevice": types.SimpleNamespace(tanh=_tanh)}
        namespace["to_bfloat16"] = lambda x: x.to(tl.bfloat16)
        namespace["sigmoid"] = lambda x: 1.0 / (1.0 + tl.exp(x * -1.0))
        namespace["core"] = tl.core  # the interpreter patches the modules that it sees, and tl.sum calls into this one
        kernel = interpreter.InterpretedFunction(device.define(source, namespace))
        held = {name: each if torch.is_tensor(each) else self.number(each) for name, each in arguments.items()}
        with _faithful_interpreter():
            kernel[tuple(map(self.number, choices[0].grid))](**held, **choices[0].constants)
