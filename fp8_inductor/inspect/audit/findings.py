"""An audit's results: ranked, with the options that would leave the worst layers out."""

import glob
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fp8_inductor.inspect.audit.nonfinite import Origin
from fp8_inductor.inspect.tracing import Trace
from fp8_inductor.reporting.report import Report
from fp8_inductor.reporting.tables import aligned

Row = dict[str, Any]
Rows = Sequence[Row]
Table = list[tuple[str, ...]]

# e4m3 alone puts under 3% of noise on an operand and about 4% on a product.
_OFFENDING_ERROR = 0.1
_OFFENDING_CHANNEL_ERROR = 0.2
_MOST_OFFENDERS = 8
_SHOWN = 15


def _badness(row: Row) -> float:
    """A relative error, for an operand as for a matmul."""
    if "error" in row:
        return max(row["error"] or 0.0, (row["channel_error"] or 0.0) * _OFFENDING_ERROR / _OFFENDING_CHANNEL_ERROR)
    return 0.0 if row["snr_mean_db"] is None else float(10 ** (-row["snr_mean_db"] / 20))


def _uneven(matmuls: Rows) -> list[str]:
    """A note on weight gradients that are close as a whole, and far off in some channels."""
    rows = [row for row in matmuls if (row["channel_error"] or 0) > _OFFENDING_CHANNEL_ERROR]
    names = ", ".join([row["module"] for row in rows if row["channel_error"] > 2 * row["error"]][:_MOST_OFFENDERS])
    note = (
        f"The weight gradient is over {_OFFENDING_CHANNEL_ERROR:.0%} off in some channels of {names}: they are too "
        "small beside the others for one scale per token. fp8.skip cures that, and so does fp8.roles without wgrad."
    )
    return [note] if names else []


def _cell(number: float | None, form: str) -> str:
    return "-" if number is None else "0" if number == 0 else format(number, form)


def _share(share: float | None) -> str:
    return "<0.01%" if share and share < 1e-4 else _cell(share, ".2%")


def _operand_cells(row: Row) -> tuple[str, ...]:
    return (
        *(row["module"], row["operand"], row["role"], row["scale_source"]),
        *(_cell(row["max"], ".3g"), _cell(row["slack"], ".3g"), _share(row["clipped"]), _share(row["flushed"])),
        *(_cell(row["snr_mean_db"], ".1f"), _cell(row["snr_worst_db"], ".1f")),
    )


class Audit:
    """`str(audit)` shows the worst rows, and `audit.to_dict()` has them all, ready for JSON.

    `audit.options` leaves the worst layers in high precision, if it is merged into the options of `torch.compile`.
    """

    def __init__(
        self, operands: Rows, matmuls: Rows, non_finite: Origin | None, patterns: Mapping[str, str], seen: Trace
    ) -> None:
        """`patterns` has, for each layer, the name by which its graph knows it."""
        notes = Report(seen.records, seen.notes).closing()
        self._non_finite, self._notes = non_finite, [*notes, *_uneven(sorted(matmuls, key=_badness, reverse=True))]
        culprit = non_finite.module if non_finite else None

        def rank(row: Row) -> tuple[bool, float]:
            return row["module"] != culprit, -_badness(row)

        self._operands, self._matmuls = sorted(operands, key=rank), sorted(matmuls, key=rank)
        rows = sorted([*operands, *matmuls], key=rank)
        self._layers = list(dict.fromkeys([*([culprit] if culprit else []), *(row["module"] for row in rows)]))
        offending = (row["module"] for row in rows if row["module"] == culprit or _badness(row) > _OFFENDING_ERROR)
        self._offenders = list(dict.fromkeys(offending))
        chosen = self._offenders[:_MOST_OFFENDERS] or [row["module"] for row in rows[:1]]
        skip = list(dict.fromkeys([*seen.options.skip, *(glob.escape(patterns[module]) for module in chosen)]))
        self.options: dict[str, Any] = {"fp8.skip": skip} if chosen else {}

    def to_dict(self) -> dict[str, Any]:
        return {
            "first_non_finite": self._non_finite and asdict(self._non_finite),
            "layers": self._layers,
            "offenders": self._offenders,
            "operands": self._operands,
            "matmuls": self._matmuls,
            "notes": self._notes,
            "options": self.options,
        }

    def _opening(self) -> str:
        origin = self._non_finite
        if origin is None:
            worst = f"Worst layer: {self._layers[0]}." if self._layers else "Nothing ran in FP8."
            return f"{worst} No non-finite value reached a matmul or the results."
        place = ", ".join(filter(None, (origin.module, origin.where, origin.phase, origin.source)))
        blame = "An FP8 op made it." if origin.made_by_fp8 else "No FP8 op made it."
        return f"First non-finite value: {origin.value} in {place}. {blame}"

    def _closing(self) -> list[str]:
        if not self.options:
            return []
        count, limit = len(self._offenders), f"{_OFFENDING_ERROR:.0%}"
        lead = f"No layer's error is over {limit}. To leave out the worst all the same:"
        if count:
            some = f"the worst {_MOST_OFFENDERS} of " if count > _MOST_OFFENDERS else ""
            layers = "layer" if count == 1 else f"{count} layers"
            lead = f"To leave out {some}the {layers} with non-finite values or errors over {limit}:"
        setting = shlex.quote(f"fp8.skip={json.dumps(self.options['fp8.skip'])}")
        return [lead, f"  --set {setting}", f"  options={json.dumps(self.options)}"]

    def sections(self, top: int | None = _SHOWN) -> list[str | Table]:
        """Lines and tables, in the order in which they are printed."""
        header = ("module", "operand", "role", "scale", "max", "slack", "clipped", "flushed", "SNR dB", "worst row")
        operands = [header, *map(_operand_cells, self._operands[:top])]
        matmuls: Table = [("module", "role", "error", "by channel")]
        for row in self._matmuls[:top]:
            matmuls += [(row["module"], row["role"], _cell(row["error"], ".2%"), _cell(row["channel_error"], ".2%"))]
        parts: list[str | Table] = [self._opening(), ""]
        for name, table, rows in (("operands", operands, self._operands), ("matmuls", matmuls, self._matmuls)):
            parts += [f"The worst {len(table) - 1} of {len(rows)} {name}:", table, ""] if rows else []
        return [*parts, *self._notes, *self._closing()]

    def __str__(self) -> str:
        return "\n".join(part if isinstance(part, str) else "\n".join(aligned(part)) for part in self.sections())

    __repr__ = __str__
