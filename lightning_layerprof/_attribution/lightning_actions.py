"""Which phase each of Lightning's profiler actions is. The callback and the trace reader see the same names."""

from __future__ import annotations

from functools import lru_cache

from .._data.records import BACKWARD, CALLBACKS, DATA, FORWARD, OPTIMIZER

FETCH = "train_dataloader_next"

_PHASES = {
    **dict.fromkeys((FETCH, "batch_to_device", "on_before_batch_transfer", "on_after_batch_transfer"), DATA),
    "transfer_batch_to_device": DATA,
    "training_step": FORWARD,
    "backward": BACKWARD,
    **dict.fromkeys(("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"), OPTIMIZER),
    "configure_gradient_clipping": OPTIMIZER,
}


@lru_cache(maxsize=1024)
def phase_of_action(action: str) -> int | None:
    hook = action.rpartition(".")[2]
    if hook in _PHASES:
        return _PHASES[hook]
    return CALLBACKS if action.startswith(("[Callback]", "[LightningModule]")) else None
