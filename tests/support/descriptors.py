"""Reads a kernel's machine code for a fault of the ptxas of CUDA 12.8, which Triton 3.6 ships.

Where two loops share a tensor core operand's descriptor, it may work that out in front of the first loop alone, and so
not at all if that loop is skipped. The upper word of a descriptor always comes from a constant, which makes it easy to
follow. `python -m tests.support.descriptors` builds attention's kernels, and checks them.
"""

import itertools
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton

from fp8_inductor.kernels.attention import probe
from fp8_inductor.kernels.launch import gluon
from fp8_inductor.kernels.launch.eager import EagerLauncher
from tests.support import attention

_LINE = re.compile(r"^(\.L_x_\d+):|/\*[0-9a-f]+\*/\s+(@\S+ )?(\S+) ?(.*?) ?;", re.MULTILINE)
_UPPER_WORD = re.compile(r"0x400000[04]0|0x80000020|0x7fffff[de]")  # by swizzle; the last is the second, subtracted
_PLACE = re.compile(r"\[R1(?:\+\w+)?\]|U?R\d+")


def _next(register):
    return re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), register)


def _after(known, predicate, name, operands):
    """The registers and stack slots that surely hold an upper word."""
    if not (places := _PLACE.findall(operands)) or not operands.startswith(places[0]):
        return known
    result, *sources = places
    if name.endswith(".64") or ".WIDE" in name:
        known, result, sources = known - {result}, _next(result), [*map(_next, sources)]
    is_upper = _UPPER_WORD.search(operands) or not known.isdisjoint(sources)
    return known - {result} if not is_upper else known if predicate else known | {result}


def unset_descriptors(listing):
    """The tensor cores' instructions that some path reaches without their descriptors."""
    lines = _LINE.findall(listing)
    labels = {label: number for number, (label, *_) in enumerate(lines) if label}
    before, pending = {0: frozenset()}, [0]
    while pending:
        _, predicate, name, operands = lines[number := pending.pop()]
        known = _after(before[number], predicate, name, operands)
        following = [labels[each] for each in re.findall(r"\.L_x_\d+", operands) if name.startswith("BR")]
        following += [number + 1] * bool(predicate or not name.startswith(("BRA", "BRX", "EXIT")))
        for each in (each for each in following if each < len(lines)):
            if before.get(each) != (common := known & before.get(each, known)):
                before[each] = common
                pending.append(each)
    products = [(number, line[3]) for number, line in enumerate(lines) if "GMMA" in line[2]]
    assert products and all(number in before for number, _ in products)
    return [text for number, text in products if not _upper_words(text) <= before[number]]


def _upper_words(operands):
    """The left operand has no descriptor if it is in registers."""
    earlier, first = re.match(r"(.*)gdesc\[UR(\d+)\]", operands).groups()
    return {f"UR{int(first) + offset}" for offset in ((1, 3) if earlier.count(",") == 1 else (3,))}


def assert_descriptors_are_set(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    assert not (found := unset_descriptors(listing)), found


def _build(_, source, arguments):
    tensors = tuple((each.dtype, True) for each in arguments.values() if torch.is_tensor(each))
    assert_descriptors_are_set(gluon.build(source, tensors))
    print("checked")


def main():
    """The probe's kernel, whose sizes are constants, and those for any size."""
    for launcher in (EagerLauncher, attention.Emulating):
        mock.patch.multiple(launcher, launch=lambda *_: None, launch_specialized=_build).start()
    probe.prepared([torch.empty(shape, dtype=torch.bfloat16) for shape in probe._SHAPES], True, 0.1)
    for (width, pow2), causal in itertools.product([(128, None), (64, False)], [False, True]):
        attention.prepared(*(torch.empty(1, 2, 3, width, dtype=torch.bfloat16) for _ in range(3)), causal, 0.1, pow2)


if __name__ == "__main__":
    main()
