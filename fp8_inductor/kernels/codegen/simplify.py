"""Builds a program's arithmetic, in cheaper or more exact forms than ATen's decompositions have."""

from fp8_inductor.kernels.codegen.program import Value, apply, constant


def reciprocal(x: Value) -> Value:
    """SiLU reaches us as x / (exp(-x) + 1), and a sigmoid is cheaper than that."""
    if x.op == "add":
        for exponential, one in (x.args, x.args[::-1]):
            if exponential.op == "exp" and exponential.args[0].op == "neg" and one.op == "constant" and one.detail == 1:
                return apply("sigmoid", exponential.args[0].args)
    return apply("reciprocal", [x])


def divide(a: Value, b: Value) -> Value:
    """One reciprocal per row is cheaper than a division per element."""
    inverse = reciprocal(b)
    if inverse.op == "sigmoid" or (a.columns and not b.columns):
        return apply("mul", [a, inverse])
    return apply("div", [a, b])


def power(x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", [x])
    result = x
    for _ in range(int(abs(exponent)) - 1):
        result = apply("mul", [result, x])
    return result if exponent > 0 else apply("reciprocal", [result])


def _split_off_number(x: Value, op: str) -> tuple[Value, float | None]:
    if x.op == op and x.args[1].op == "constant":
        return x.args[0], x.args[1].detail
    return x, None


def tanh_by_sigmoid(x: Value) -> Value:
    """For GELU, whose tail is 1 + tanh(x): the hardware's own tanh is good to 11 bits, and that would keep none."""
    core, factor = _split_off_number(x, "mul")
    sigmoid = apply("sigmoid", [apply("mul", [core, constant(2 * (1 if factor is None else factor))])])
    return apply("add", [apply("mul", [sigmoid, constant(2)]), constant(-1)])


def folded(op: str, a: Value, b: Value) -> Value:
    """A sum or a product. GELU's own 1 and 0.5 undo the two steps after `tanh_by_sigmoid`'s sigmoid."""
    if op == "add" and a.op == "erf" and b.op == "constant" and b.detail == 1:
        return apply("one_plus_erf", a.args)
    (left, first), (right, second) = _split_off_number(a, op), _split_off_number(b, op)
    if op == "add" and first == -1 and b.op == "constant" and b.detail == 1:
        doubled, factor = _split_off_number(left, "mul")
        if doubled.op == "sigmoid" and factor == 2:
            return left
    if op == "mul" and first == 0.5 and second == 2 and right.op == "sigmoid":
        return apply("mul", [left, right])
    return apply(op, [a, b])
