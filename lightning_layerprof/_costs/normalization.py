"""Normalization and softmax, as operations per element of the input."""

from __future__ import annotations

from typing import Any

from .elementwise import per_element
from .registry import Cost, Tensor, counts

SOFTMAX = 5  # Maximum, subtraction, exponential, sum, division.
SOFTMAX_BACKWARD = 4
_STATISTICS = 3  # Sum, square, sum of squares.
_APPLY = 4  # Centre, divide, scale, shift.
_BACKWARD = 10

per_element(SOFTMAX, "_softmax _log_softmax _safe_softmax _masked_softmax")
per_element(SOFTMAX_BACKWARD, "_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward")

per_element(_STATISTICS + _APPLY, "native_layer_norm native_group_norm _batch_norm_with_update")
per_element(_APPLY, "_native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_elemt")
per_element(_STATISTICS, "batch_norm_stats batch_norm_update_stats batch_norm_gather_stats_with_counts")
per_element(
    _BACKWARD,
    """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward batch_norm_backward
    cudnn_batch_norm_backward miopen_batch_norm_backward""",
)
per_element(_BACKWARD // 2, "batch_norm_backward_reduce batch_norm_backward_elemt")
per_element(4, "_fused_rms_norm _weight_norm_interface")
per_element(7, "_fused_rms_norm_backward _weight_norm_interface_backward")


@counts("native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm")
def batch_norm(x: Tensor, *rest: Any) -> Cost:
    training = next(argument for argument in rest if isinstance(argument, bool))
    return Cost(other=x.numel() * (_APPLY + _STATISTICS * training))
