"""The inputs, results and static parameters of the reduction behind logsumexp and the losses."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from jax import Array

from jaxsoftmax._rowwise.params import Operands, RowParams

# Where labels are renumbered, these replace the ones that name no column.
ABSENT_LABEL, IGNORED_LABEL = -1, -2
SHIFTED_LOGIT_UNIT = 2.0**-32  # Keeps a sum of very negative logits finite.
# XLA launches several kernels for the reductions, but only one for this many terms written out.
MAX_UNROLLED_TERMS = 32


class StatisticsKind(enum.StrEnum):
    BASIC = enum.auto()
    ENTROPY = enum.auto()
    SOFT_LABELS = enum.auto()  # The targets are weights.
    TARGET_LOGITS = enum.auto()


class RowInputs(NamedTuple):
    """Each has the rank of the logits."""

    logits: Array
    targets: Array | None = None  # In the shape of the logits.
    mask: Array | None = None
    scale: Array | None = None
    labels: Array | None = None

    @property
    def operands(self) -> Operands:
        return Operands(self.mask, scale=self.scale)


class RowStatistics(NamedTuple):
    """Of each row's kept logits `z`, with `v = z - row_max`.

    The arrays have size 1 on the reduced axes. Those outside `StatisticsParams.fields` are None.
    """

    row_max: Array  # At least the lowest finite value. Derivatives treat maxima as constants.
    # sum(exp(v)) - 1, which stays accurate where the maximum dominates. For the same reason, its
    # derivatives omit the label's term, which `add_label_tangent` restores.
    sum_exp_minus_one: Array
    label_logit: Any = None  # -inf if it is masked, and 0 if the row or shard holds no label.
    # The weights `w` are the soft labels, or otherwise 1.
    shifted_logit_sum: Any = None  # sum(w * v) * SHIFTED_LOGIT_UNIT
    weight_sum: Any = None
    entropy_sum: Any = None  # sum(exp(v) * v)
    # Of the target logits, with `u = targets - target_max`:
    target_max: Any = None
    target_sum_exp_minus_one: Any = None
    divergence_sum: Any = None  # sum(exp(u) * (u - v))
    argmax: Any = None  # The first column that holds `row_max`, or -1. It has no derivative.


BASIC_FIELDS = RowStatistics._fields[: RowStatistics._fields.index("entropy_sum")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StatisticsParams(RowParams):
    kind: StatisticsKind = StatisticsKind.BASIC
    ignored_label: int | None = None  # Its rows get arbitrary statistics and no gradient.
    needs_weight_sums: bool = False  # Otherwise `shifted_logit_sum` and `weight_sum` may be 0.
    needs_argmax: bool = False  # Requires `StatisticsKind.ENTROPY`.
    is_unrolled: bool = False  # Whether pure JAX reduces the columns one by one.
    is_tuned_for_cpu: bool = False  # Whether pure JAX takes the forms of `cpu_tuning`.
    # In the backward pass:
    differentiated_inputs: tuple[str, ...] = ()  # In the order of `RowInputs`.
    overwrites_logits: bool = False  # Whether a kernel writes their gradient over them.

    @property
    def float_fields(self) -> tuple[str, ...]:
        """The fields of `RowStatistics` that have the accumulator dtype, and a cotangent."""
        if self.kind == StatisticsKind.TARGET_LOGITS:
            return (
                "row_max",
                "sum_exp_minus_one",
                "target_max",
                "target_sum_exp_minus_one",
                "divergence_sum",
            )
        return BASIC_FIELDS + ("entropy_sum",) * (self.kind == StatisticsKind.ENTROPY)

    @property
    def fields(self) -> tuple[str, ...]:
        return self.float_fields + ("argmax",) * self.needs_argmax

    def add_logit_statistics(self) -> Self:
        """Requests what `summarize_logits` needs, for the rows with an ignored label too."""
        return self.replace(kind=StatisticsKind.ENTROPY, needs_argmax=True, ignored_label=None)

    def pack_statistics(self, arrays: Iterable[Any]) -> RowStatistics:
        """`arrays` are in the order of `fields`, and may omit the argmax."""
        return RowStatistics(**dict(zip(self.fields, arrays, strict=False)))

    def unpack_cotangents(self, cotangents: RowStatistics) -> list[Array]:
        return [getattr(cotangents, name) for name in self.float_fields]
