"""A program that uses the package where Triton cannot be imported, and prints what it saw as JSON."""

import json
import sys


def main():
    sys.modules["triton"] = None
    import torch
    from click.testing import CliRunner
    from torch._inductor import config

    from fp8_inductor.cli.commands import main as command

    # Probing the processor and precompiling headers would take most of the time.
    config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = False, False
    model, x = torch.nn.Linear(256, 256), torch.randn(32, 256)
    with torch.no_grad():
        got, want = torch.compile(model, backend="fp8", options={"fp8.strict": True})(x), model(x)
    seen = {"error": float((got - want).norm() / want.norm())}
    for name, *flags in (["explain"], ["diff", "--code"]):
        arguments = [name, "example-mlp", "--train", "--target", "h100", "--set", "fp8.strict=true", *flags]
        seen[name] = CliRunner().invoke(command, arguments, catch_exceptions=False).output
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
