"""How far computed values may pass the real-number inequalities. docs/proofs.md derives each figure."""

# One rounding. Every op is charged that of bf16, whatever its dtype, since compilers move and drop casts.
ROUNDING = 1 + 2**-8
# One rounding among fp16's subnormals, which is absolute. Gradients do get there.
FP16_UNDERFLOW = 2**-24
# A matmul on FP8 operands: e5m2 on the left, and on the right e4m3 twice, since a norm may be taken from the forward's
# bytes while backward rounds the weight afresh.
FP8_MATMUL = (1 + 2**-3) * (1 + 2**-4) ** 2
# The error of rounding among e4m3's subnormals, relative to the bound or maximum that set the scale.
FP8_UNDERFLOW = 2**-16
# A row norm may be taken from a tensor's e5m2 copy.
FP8_ROW_NORM = 1 + 2**-3
# LayerNorm subtracts a rounded mean, which can be a whole deviation away from the true one.
OFF_CENTRE_NORM = 2**0.5
OFF_CENTRE_BACKWARD = (1 + 5**0.5) / 2
