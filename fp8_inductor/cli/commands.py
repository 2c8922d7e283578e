"""The commands and their flags. Torch loads only once they are parsed, so that `--help` answers at once."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import fp8_inductor
from fp8_inductor.cli.errors import Failure
from fp8_inductor.cli.request import Request

_MODELS = """\b
MODEL is one of:
  FILE.py:FACTORY, MODULE:FACTORY   a function that returns (model, example_args)
  NAME or FOLDER                    a transformers model, such as openai-community/gpt2
  example-mlp, example-sigmoid, example-transformer, example-llama3-8b
"""
_COUNT = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)
_TEXT = click.Path(exists=True, dir_okay=False, path_type=Path)
_PASS = click.Choice(["head", "picked", "linears", "grouped", "batched", "routing", "attention", "fuse"])
_GIGABYTES = click.FloatRange(min=0, max=1e6, min_open=True)
_traceback = click.option("--traceback", "verbose", is_flag=True, help="Show tracebacks, and torch's warnings.")
_SHARED = (
    click.argument("model"),
    click.option("--train", is_flag=True, help="Cover backward too."),
    click.option("--target", metavar="GPU", help="Decide as for this GPU, such as h100. Default: this machine."),
    click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="An option: fp8.scaling=rowwise."),
    click.option("--batch", type=_COUNT, metavar="N", help="Batch size of a named model. Default: 4, or 1 for audit."),
    click.option("--seq", type=_COUNT, metavar="N", help="Its sequence length. Default: 2048, or 256 for audit."),
    click.option("--dtype", type=click.Choice(["bf16", "fp16", "fp32"]), help="Its dtype. Default: bf16."),
    click.option("--autocast", type=click.Choice(["bf16", "fp16"]), help="Call the model under torch.autocast."),
    click.option("--stored", is_flag=True, help="Apply quantize_weights first."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    _traceback,
)
_weights = click.option("--weights", is_flag=True, help="Load the weights, for a model that branches on values.")


@click.group(epilog=_MODELS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def main() -> None:
    """See what torch.compile(model, backend="fp8") changes, why, and what that costs in accuracy."""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Torch logs a traceback for each error that it is about to raise."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", module="fp8_inductor")
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _reporting(verbose: bool) -> Iterator[None]:
    try:
        with contextlib.nullcontext() if verbose else _quiet():
            yield
    except Failure as failure:
        if verbose:
            traceback.print_exception(failure.__cause__ or failure)
        raise


def _command(function: Callable[..., None]) -> click.Command:
    """Adds the shared flags, and calls `function` with the module of actions and a Request for them."""

    @functools.wraps(function)
    def run(verbose: bool, **flags: Any) -> None:
        shared = {field.name: flags.pop(field.name) for field in dataclasses.fields(Request) if field.name in flags}
        with _reporting(verbose):
            fp8_inductor._register()  # for a factory that compiles
            function(importlib.import_module("fp8_inductor.cli.actions"), Request(**shared), **flags)

    for decorate in reversed(_SHARED):
        run = decorate(run)
    return main.command(epilog=_MODELS)(run)


@_command
@_weights
@click.option("--require", "required", multiple=True, metavar="GLOB", help="Exit with 1 unless these run in FP8.")
@click.option("--fold/--no-fold", default=True, help="Give repeated layers one row. Default: fold.")
def explain(actions: Any, request: Request, **flags: Any) -> None:
    """One row per linear: FP8 or why not, scales, kernel and gain."""
    sys.exit(actions.explain(request, **flags))


@_command
@_weights
@click.option("--against", multiple=True, metavar="KEY=VALUE", help="Compare with the graph under this option.")
@click.option("--module", "modules", multiple=True, metavar="GLOB", help="Show only these modules.")
@click.option("--pass", "passes", multiple=True, type=_PASS, help="Show only these passes. Default: all but fuse.")
@click.option("--code", is_flag=True, help="Show the backend's generated kernels too.")
@click.option("--html", type=_FILE, help="Write one page that draws both graphs.")
@click.option("--side-by-side", "-y", is_flag=True, help="Print two columns.")
@click.option("--context", "-U", type=click.IntRange(min=0), default=2, metavar="N", help="Lines around a change.")
@click.option("--fold/--no-fold", default=True, help="Show repeated layers once. Default: fold.")
def diff(actions: Any, request: Request, **flags: Any) -> None:
    """The graph before and after, module by module."""
    actions.diff(request, **flags)


@_command
@click.option("--text", type=_TEXT, help="Input for a transformers model.")
@click.option("--top", type=click.IntRange(min=0), default=15, metavar="N", help="Rows of each table; 0 for all.")
def audit(actions: Any, request: Request, **flags: Any) -> None:
    """The error that FP8 makes on real data, worst layer first."""
    actions.audit(request, **flags)


@_command
@_weights
@click.option("--output", "-o", type=_FILE, default="fp8_tuning.json", show_default=True, help="The table to write.")
def tune(actions: Any, request: Request, **flags: Any) -> None:
    """Time a model's matmuls on this GPU, and save the best tiles."""
    actions.tune(request, **flags)


@main.command()
@click.argument("model")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--skip", multiple=True, metavar="GLOB", help="Leave these modules as they are.")
@click.option("--shard-size", type=_GIGABYTES, default=2, metavar="GB", help="The most in one file. Default: 2.")
@click.option("--revision", metavar="NAME", help="The model's branch, tag or commit on the Hub.")
@_traceback
def quantize(verbose: bool, **flags: Any) -> None:
    """Write an FP8 checkpoint for vLLM, SGLang and transformers.

    MODEL is a transformers model's name or folder. FOLDER must be new or empty. It needs no GPU.
    """
    with _reporting(verbose):
        importlib.import_module("fp8_inductor.cli.quantizing").quantize(**flags)
