"""Which phase each of Lightning's profiler actions is. The callback and the trace reader see the same names."""

from __future__ import annotations

import re
from functools import lru_cache

from .._data.records import BACKWARD, CALLBACKS, DATA, FORWARD, OPTIMIZER
from .._events import PhaseRange

_PHASES = {
    **dict.fromkeys(("train_dataloader_next", "val_next", "test_next", "predict_next", "batch_to_device"), DATA),
    **dict.fromkeys(("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"), DATA),
    **dict.fromkeys(("training_step", "validation_step", "test_step", "predict_step"), FORWARD),
    "backward": BACKWARD,
    **dict.fromkeys(("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"), OPTIMIZER),
    "configure_gradient_clipping": OPTIMIZER,
}


@lru_cache(maxsize=1024)
def phase_of_action(action: str) -> PhaseRange | None:
    """Returns the phase that a Lightning profiler action stands for, or None if it stands for none."""
    owner, _, hook = action.rpartition(".")
    if hook in _PHASES:
        return PhaseRange(_PHASES[hook])
    if not owner.startswith(("[Callback]", "[LightningModule]")):
        return None
    name = re.split(r"[].]", owner.partition("{")[0])[-1]  # Without its settings, or the scope of its class.
    return PhaseRange(CALLBACKS, callback=f"{name}.{hook}")
