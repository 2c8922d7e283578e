"""`enable_fp8_all_gather`: which of a model's weights FSDP2 is to gather in FP8."""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.names import matches
from fp8_inductor.weights.layer import is_conv1d
from fp8_inductor.weights.sharded import ShardedWeight
from fp8_inductor.weights.survey import Survey, weight_names

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger("fp8_inductor.all_gather")
_BY_COLUMNS = "it lies as [in, out], so a shard holds no whole output channel"


def enable_fp8_all_gather(model: _Model, *, skip: Iterable[str] = ()) -> _Model:
    """Have FSDP2 gather the weights of the model's linears and stacked experts as FP8 bytes and row scales.

    It works in place, before `fully_shard` and after `parallelize_module`, and returns the model. The optimizer and
    `state_dict` keep their precision. Tied weights, output heads, routers, adapters and weights that FP8 cannot serve
    are gathered as before, as are those whose dotted name, or any tail of it, matches a glob in `skip`. The logger
    `fp8_inductor.all_gather` gives each one's reason at level INFO.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"enable_fp8_all_gather takes a torch.nn.Module, not {type(model).__name__}")
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip takes globs of module names, such as ['down_proj', 'layers.0'], not {skip!r}")
    if sharded := [name or "the model" for name, module in model.named_modules() if isinstance(module, FSDPModule)]:
        raise RuntimeError(f"enable_fp8_all_gather must come before fully_shard, and {sharded[0]} is sharded already")
    with _as_plain_parameters(model):
        reasons = dict(_linears(model)) | dict(_stacks(model))
    for pattern in patterns:
        if not (matched := [name for name in reasons if matches(pattern, name)]):
            warnings.warn(f"enable_fp8_all_gather: the skip pattern {pattern!r} matches no weight", stacklevel=2)
        reasons |= dict.fromkeys(matched, "named in skip")
    if all(reasons.values()):
        warnings.warn(f"enable_fp8_all_gather found no weight to gather; the logger {_log.name} says why", stacklevel=2)
    for name, reason in reasons.items():
        owner, _, leaf = name.rpartition(".")
        if reason:
            _log.info("%s is gathered as before: %s", name, reason)
        elif _wrap(module := model.get_submodule(owner), leaf):
            hooks = _PlainState(leaf)
            module._register_state_dict_hook(hooks.after_saving)
            module.register_load_state_dict_post_hook(hooks.after_loading)
    return model


def _local(weight: Tensor) -> Tensor:
    return weight._local_tensor if isinstance(weight, DTensor) else weight


def _like(weight: Tensor, local: Tensor) -> Tensor:
    """`local` in the place of a weight's own part."""
    return DTensor(local, weight._spec, requires_grad=False) if isinstance(weight, DTensor) else local  # type: ignore[call-arg,arg-type,unused-ignore]


@contextlib.contextmanager
def _as_plain_parameters(model: nn.Module) -> Iterator[None]:
    """A weight that tensor parallelism has split, or that is wrapped already, is judged by its own part's shape."""
    held = [(module, *pair) for module in model.modules() for pair in module.named_parameters(recurse=False)]
    held = [each for each in held if isinstance(each[2], DTensor | ShardedWeight)]
    blanks = {weight: torch.empty(_local(weight).shape, dtype=weight.dtype, device="meta") for *_, weight in held}
    stand_ins = {weight: nn.Parameter(blank, requires_grad=False) for weight, blank in blanks.items()}
    try:
        for module, leaf, weight in held:
            setattr(module, leaf, stand_ins[weight])
        yield
    finally:
        for module, leaf, weight in held:
            setattr(module, leaf, weight)


def _linears(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each linear's weight, and why it is left alone or an empty string."""
    survey = Survey(model)
    for layer, (name, *_) in survey.names.items():
        if weight_names(layer) == ["weight"]:
            reason = _BY_COLUMNS if is_conv1d(layer) else survey.reason(layer, may_pad=False)
            yield f"{name}.weight".lstrip("."), reason


def _stacks(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The same for stacked experts, whose module says which way round they lie as transformers' do."""
    holders = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for owner, module in model.named_modules():
        transposed = getattr(module, "is_transposed", None)
        if transposed is None and "expert" not in f"{owner.rpartition('.')[2]} {type(module).__name__}".lower():
            continue
        for name, weight in module.named_parameters(owner, recurse=False):
            if weight.dim() != 3:
                continue
            if transposed is None:
                yield name, "its layout is unknown: if it is [experts, out, in], give its module is_transposed = False"
            elif type(weight) is not nn.Parameter or holders[weight] > 1:
                yield name, "it is tied to another weight, or is not a plain parameter"
            elif any(size == 0 or size % ALIGNMENT for size in weight.shape[1:]):
                yield name, f"its shape {list(weight.shape[1:])} is not in multiples of {ALIGNMENT}"
            else:
                yield name, _BY_COLUMNS if transposed else ""


def _wrap(module: nn.Module, leaf: str) -> bool:
    """Whether the parameter was not wrapped yet."""
    weight = module.get_parameter(leaf)
    if isinstance(_local(weight), ShardedWeight):
        return False
    setattr(module, leaf, nn.Parameter(_like(weight, ShardedWeight(_local(weight).detach())), weight.requires_grad))
    return True


class _PlainState:
    """Keeps one parameter's wrapper out of `state_dict`, and puts it back after `load_state_dict(assign=True)`."""

    def __init__(self, leaf: str) -> None:
        self.leaf = leaf

    def after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        """The plain tensor has the parameter's memory, since distributed checkpoints load in place."""
        weight = state.get(prefix + self.leaf)
        if weight is not None and not weight.requires_grad and isinstance(local := _local(weight), ShardedWeight):
            state[prefix + self.leaf] = _like(weight, local.plain)

    def after_loading(self, module: nn.Module, _: Any) -> None:
        _wrap(module, self.leaf)
