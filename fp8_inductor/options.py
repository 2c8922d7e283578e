"""The backend's options: parsing, validation, and the split between ours and Inductor's."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

from fp8_inductor.internals import inductor_config, list_mode_options
from fp8_inductor.kernels.cards.targets import TARGETS
from fp8_inductor.kernels.cards.tuning import may_time, read_table
from fp8_inductor.kernels.matmul.table import Picker

ROLES = ("forward", "dgrad", "wgrad")
OPERANDS = ("input", "weight", "grad_output")
PREFIX = "fp8."


@dataclass(frozen=True)
class Options:
    """One field per `fp8.` key. docs/options.md says what each means."""

    scaling: str = "auto"
    pow2_scales: bool | str = "auto"
    bounds: tuple[tuple[str, str, float], ...] = ()  # pattern, operand, bound
    grad_dtype: str = "e4m3"
    roles: tuple[str, ...] = ROLES
    fast_accum: bool | str = "auto"
    skip: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    force: bool = False
    strict: bool = False
    target: str = "auto"
    gemm_backend: str = "auto"
    swizzle: tuple[int, ...] = ()  # empty: by shape
    kernels: str = "auto"
    recompute: bool = True
    cast_before_gather: bool | str = "auto"
    attention: bool = False
    tuning_table: str | None = None
    debug: bool | str | None = field(default=None, repr=False)  # no part of a cache key; None asks the environment

    def picker(self) -> Picker:
        """Under Inductor's config as it is now."""
        wanted = inductor_config.max_autotune or inductor_config.max_autotune_gemm or len(self.swizzle) > 1
        return Picker(self.gemm_backend, self.swizzle, self.tuning_table, self.kernels == "auto", wanted and may_time())

    @property
    def patterns(self) -> list[tuple[str, str]]:
        """Every module glob, with the key that holds it."""
        held = {"skip": self.skip, "include": self.include, "bounds": dict.fromkeys(b[0] for b in self.bounds)}
        return [(PREFIX + key, pattern) for key, patterns in held.items() for pattern in patterns]


def _refuse(what: str, got: object, valid: Iterable[object]) -> NoReturn:
    names = [repr(choice) for choice in valid]
    lowered = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(repr(got).lower(), lowered, n=1, cutoff=0.0 if isinstance(got, str) else 0.6)
    hint = f" Did you mean {lowered[nearest[0]]}?" if nearest else ""
    listing = f" Valid: {', '.join(names)}." if len(names) <= 20 else ""
    raise ValueError(f"{what} {got!r}.{hint}{listing}")


def _one_of(*choices: object) -> Callable[[str, Any], Any]:
    def parse(key: str, value: Any) -> Any:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            _refuse(f"{key} cannot be", value, choices)
        return value

    return parse


def _strings(key: str, value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(isinstance(i, str) and i for i in items):
        raise ValueError(f"{key} must be a list of non-empty strings, not {value!r}.")
    return tuple(sorted(set(items)))


def _roles(key: str, value: Any) -> tuple[str, ...]:
    given = [_one_of(*ROLES)(f"A role in {key}", role) for role in _strings(key, value)]
    return tuple(role for role in ROLES if role in given)


def _swizzle(key: str, value: Any) -> tuple[int, ...]:
    if value == "auto":
        return ()
    sizes = value if isinstance(value, list | tuple) else [value]
    if not sizes or not all(type(size) is int and 1 <= size <= 1024 for size in sizes):
        raise ValueError(f"{key} must be 'auto', a size from 1 to 1024, or a list of such sizes, not {value!r}.")
    return tuple(dict.fromkeys(sizes))


def _bounds(key: str, value: Any) -> tuple[tuple[str, str, float], ...]:
    is_nested = isinstance(value, Mapping) and all(isinstance(each, Mapping) for each in value.values())
    if not is_nested or not all(isinstance(pattern, str) for pattern in value):
        raise ValueError(f"{key} must look like {{'fc': {{'input': 1.0}}}}, not {value!r}.")
    parsed = []
    for pattern, operands in value.items():
        for operand, bound in operands.items():
            _one_of(*OPERANDS)(f"An operand in {key}[{pattern!r}]", operand)
            if isinstance(bound, bool) or not isinstance(bound, int | float) or not 0 < bound <= 3e38:
                raise ValueError(f"{key}[{pattern!r}][{operand!r}] must be a positive finite number, not {bound!r}.")
            parsed.append((pattern, operand, float(bound)))
    return tuple(parsed)


def _table(key: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{key} must be a path, not {value!r}.")
    read_table(os.fspath(value))
    return os.fspath(value)


def _debug(key: str, value: Any) -> bool | str:
    if not isinstance(value, bool | str | os.PathLike) or value == "":
        raise ValueError(f"{key} must be True, False or the path of a folder, not {value!r}.")
    return value if isinstance(value, bool) else os.fspath(value)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "scaling": _one_of("auto", "rowwise", "tensorwise", "proven"),
    "pow2_scales": _one_of("auto", True, False),
    "bounds": _bounds,
    "grad_dtype": _one_of("e4m3", "e5m2"),
    "roles": _roles,
    "fast_accum": _one_of("auto", True, False),
    "skip": _strings,
    "include": _strings,
    "force": _one_of(True, False),
    "strict": _one_of(True, False),
    "target": _one_of("auto", *TARGETS),
    "gemm_backend": _one_of("auto", "triton", "library"),
    "swizzle": _swizzle,
    "kernels": _one_of("auto", "inductor"),
    "recompute": _one_of(True, False),
    "cast_before_gather": _one_of("auto", True, False),
    "attention": _one_of(True, False),
    "tuning_table": _table,
    "debug": _debug,
}


def _check_inductor(key: str, value: Any, known: Mapping[str, Any]) -> None:
    wanted = inductor_config.get_type(key)  # type: ignore[attr-defined]
    if wanted in (bool, int, str) and known[key] is not None and not isinstance(value, wanted):
        raise ValueError(f"Inductor's option {key} must be of type {wanted.__name__}, not {value!r}.")


def parse(mode: str | None = None, options: Mapping[str, Any] | None = None) -> tuple[Options, dict[str, Any]]:
    """Our options, and the patches for Inductor's config. Raises ValueError on anything that is not valid."""
    if options is not None and not isinstance(options, Mapping):
        raise ValueError(f"options must be a dict, not {options!r}.")
    given = dict(options or {})
    mode = given.pop("mode", mode) or "default"
    modes = list_mode_options()
    if not isinstance(mode, str) or mode not in modes:
        _refuse("Unknown mode", mode, modes)
    ours, inductor = {}, dict(modes[mode])
    known = inductor_config.get_config_copy() if given else {}
    our_keys = [PREFIX + each.name for each in fields(Options)]
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if name in our_keys:
            ours[name.removeprefix(PREFIX)] = _PARSERS[name.removeprefix(PREFIX)](name, value)
        elif name in known:
            _check_inductor(name, value, known)
            inductor[name] = value
        elif name.startswith(PREFIX) or PREFIX + name in our_keys:
            _refuse("Unknown option", key, our_keys)
        else:
            _refuse("Unknown option", key, [*our_keys, "mode", *known])
    return Options(**ours), inductor
