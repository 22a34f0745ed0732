"""Losses with a kernel of their own. Cross entropy and the rest are composites."""

from __future__ import annotations

from .elementwise import per_element

# Negative log likelihood touches one value per target, whatever the number of classes.
per_element(2, "nll_loss_forward nll_loss2d_forward", argument=1)
per_element(1, "nll_loss_backward nll_loss2d_backward", argument=2)

per_element(3, "mse_loss soft_margin_loss multi_margin_loss multilabel_margin_loss_forward")
per_element(4, "smooth_l1_loss huber_loss")
per_element(7, "binary_cross_entropy binary_cross_entropy_with_logits")
per_element(
    3,
    """mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    multi_margin_loss_backward multilabel_margin_loss_backward""",
    argument=1,
)
per_element(5, "binary_cross_entropy_backward", argument=1)
