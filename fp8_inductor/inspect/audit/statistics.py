"""What rounding to FP8 did to an operand or a product, summed over every time that it ran."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

EXACT_DB = 60.0  # what a row counts as if rounding left it exact, or nearly so
_ROUNDING = 1.001  # a row's maximum may pass the largest FP8 value by its scale's own rounding
_CHANNEL_QUANTILE = 0.95  # A single channel can be far off by chance, where its terms cancel.


@dataclass
class OperandTally:
    """Rows that hold a non-finite value are counted, and otherwise left out."""

    maximum: float = 0.0
    values: int = 0  # that are not zero
    clipped: int = 0
    flushed: int = 0
    non_finite_rows: int = 0
    slacks: list[Tensor] = field(default_factory=list)  # one for each scale
    decibels: list[Tensor] = field(default_factory=list)  # one for each row

    def add(self, exact: Tensor, scale: Tensor, rounded: Tensor) -> None:
        largest = torch.finfo(rounded.dtype).max
        exact, scale = exact.double(), scale.double()
        restored = rounded.float().double() * scale
        finite = (exact.isfinite() & restored.isfinite()).all(-1, keepdim=True)
        exact, restored = exact.where(finite, 0), restored.where(finite, 0)
        size = exact.abs()
        self.non_finite_rows += int((~finite).sum())
        self.maximum = max(self.maximum, float(size.max()))
        self.values += int(size.count_nonzero())
        self.clipped += int((size > scale * largest * _ROUNDING).sum())
        self.flushed += int(((restored == 0) & (size > 0)).sum())
        peaks = size.amax(-1 if scale.size(-2) > 1 else (-2, -1), keepdim=True)
        self.slacks.append((scale * largest / peaks)[peaks > 0].cpu())
        signal, noise = exact.square().sum(-1), (restored - exact).square().sum(-1)
        self.decibels.append((10 * (signal / noise).log10())[signal > 0].clamp_max(EXACT_DB).cpu())

    def figures(self) -> dict[str, float | None]:
        slacks, decibels = torch.cat(self.slacks), torch.cat(self.decibels)
        seen = self.values > 0
        return {
            "max": self.maximum if seen or not self.non_finite_rows else None,
            "slack": float(slacks.median()) if seen else None,
            "clipped": self.clipped / self.values if seen else None,
            "flushed": self.flushed / self.values if seen else None,
            "snr_mean_db": float(decibels.mean()) if seen else None,
            "snr_worst_db": float(decibels.min()) if seen else None,
            "non_finite_rows": self.non_finite_rows,
        }


@dataclass
class MatmulTally:
    signal: float = 0.0
    noise: float = 0.0
    non_finite: int = 0
    # A weight gradient's signal and noise, by expert if it has any, in each output channel and in each input channel.
    channels: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def add(self, result: Tensor, reference: Tensor, by_channel: bool, by_expert: bool = False) -> None:
        finite = result.isfinite() & reference.isfinite()
        result, reference = (each.double().where(finite, 0) for each in (result, reference))
        signal, noise = reference.square(), (result - reference).square()
        self.signal += float(signal.sum())
        self.noise += float(noise.sum())
        for dim in (-1, -2) if by_channel else ():
            sums = torch.stack([each.sum(dim).reshape(-1, each.size(-3 - dim)) for each in (signal, noise)])
            # Other dimensions in front are a batch, which may differ from call to call.
            sums = sums if by_expert else sums.sum(1, keepdim=True)
            key = dim, sums.size(-1)
            self.channels[key] = self.channels.get(key, 0) + sums.cpu()
        self.non_finite += int((~finite).sum())

    def figures(self) -> dict[str, float | None]:
        each_expert = [pair for sums in self.channels.values() for pair in sums.unbind(1)]
        ratios = [(noise / signal)[signal > 0] for signal, noise in each_expert if signal.any()]
        return {
            "error": math.sqrt(self.noise / self.signal) if self.signal else None,
            "channel_error": max((float(each.sqrt().quantile(_CHANNEL_QUANTILE)) for each in ratios), default=None),
            "non_finite": self.non_finite,
        }
