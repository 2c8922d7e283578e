"""How long attention takes with a dense mask, with none, and in its causal form."""

from fp8_inductor.kernels.cards.targets import Target

_BACKWARD = 2.5  # its arithmetic over forward's
# Of forward and backward, over a matmul's in bf16. Each counts every pair of a query and a key.
_RATES = {"dense": (0.5, 0.4), "all true": (0.82, 0.6), "causal": (1.64, 1.2)}


def seconds(flops: int, trains: bool, target: Target) -> dict[str, float]:
    return {form: flops / target.bf16_flops * (1 / a + trains * _BACKWARD / b) for form, (a, b) in _RATES.items()}
