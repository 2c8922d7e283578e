"""Between a model's tensors and those of its files, by transformers' own table of conversions.

Most tensors keep their name, or get another. Some are joined or split: files hold each expert's gate and up apart,
and the model has one stack of them all. A weight's scales take the same route as its bytes.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.weights.layer import StoredWeight
from fp8_inductor.weights.values import Quantized


def plain_shapes(model: Any) -> dict[str, Tensor]:
    """Each parameter and buffer on the meta device, and each stored weight as it was."""
    held = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    shapes = {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in held}
    for path, layer in model.named_modules(remove_duplicate=False):
        for name in layer.stored_names if isinstance(layer, StoredWeight) else ():
            shapes[f"{path}.{name}"] = torch.empty(layer.plain_shape(name), dtype=layer.weight_dtype, device="meta")
    return shapes


@dataclass
class Route:
    first: str  # the name of its first result
    converter: Any  # None if the tensor is only renamed
    model: Any
    renamed: Callable[[str], str]
    sources: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern that it matches

    def __call__(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.first: read(next(iter(self.sources)))}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources.items():
            converter.add_tensor(self.first, key, pattern, functools.partial(read, key))
        made = converter.convert(self.first, model=self.model, config=self.model.config)
        return {self.renamed(key): held[0] if isinstance(held, list) else held for key, held in made.items()}

    def keeps_rows(self, shapes: Mapping[str, Tensor]) -> bool:
        """Whether each row of a result is one whole row of a source."""
        try:
            columns = self(lambda key: shapes[key][..., :1])
        except (RuntimeError, ValueError, KeyError):  # a conversion that reshapes
            return False
        rows = {key: made.shape[:-1] for key, made in self(shapes.__getitem__).items()}
        # transformers 5.17 drops a single column's dimension as it splits experts.
        return all(columns[key].shape in ((*sizes, 1), sizes) for key, sizes in rows.items())

    def carry(self, read: Callable[[str], Quantized]) -> dict[str, Quantized | None]:
        """For a route that keeps rows, from sources with one kind of scales. None where it cuts through blocks."""
        scales: dict[str, Tensor] = {}
        blocks = set()

        def data(key: str) -> Tensor:
            weight = read(key)
            scales[key] = weight.scale_by_row()
            blocks.add(weight.block)
            return weight.data

        made, rows = self(data), self(scales.__getitem__)
        (block,) = blocks
        return {
            key: Quantized.from_rows(held, rows[key].reshape(*held.shape[:-1], -1), block) for key, held in made.items()
        }


def _renamed(renamings: list[Any], key: str) -> str:
    return functools.reduce(lambda key, renaming: renaming.rename_source_key(key)[0], renamings, key)


def _routes(model: Any, keys: Iterable[str], transforms: list[Any], saving: bool) -> list[Route]:
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    shapes, rename = plain_shapes(model), functools.partial(_renamed, renamings)
    as_plain = SimpleNamespace(config=model.config, get_parameter=shapes.__getitem__)
    routes: dict[str, Route] = {}
    for key in sorted(keys, key=dot_natural_key):
        if saving:
            first, pattern = rename_source_key(key, [], converters)
            first = first if pattern else rename(key)
        else:
            first, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
            first, pattern = (key, None) if first not in shapes and key in shapes else (first, pattern)
        converter = next((each for each in converters if pattern in each.source_patterns), None)
        routes.setdefault(first, Route(first, converter, as_plain, rename if saving else str)).sources[key] = pattern
    return list(routes.values())


def from_files(model: Any, keys: Iterable[str], key_mapping: dict[str, str] | None = None) -> list[Route]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return _routes(model, keys, get_model_conversion_mapping(model, key_mapping), saving=False)


def to_files(model: Any, keys: Iterable[str]) -> list[Route]:
    """To the layout in which the architecture was published, whichever it was loaded from."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    forward = get_model_conversion_mapping(model, add_legacy=False)
    # A prefix is dropped to load a part of a larger model, and is not put back.
    back = [each.reverse_transform() for each in reversed(forward) if type(each).__name__ != "PrefixChange"]
    return _routes(model, keys, back, saving=True)
