"""Which layers cost time, memory and FLOPs, forward and backward, in real PyTorch training."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._analysis.findings import Finding
    from ._costs import register_flops
    from ._integrations.estimate.api import estimate
    from ._integrations.huggingface.callback import HFLayerProfiler as HFLayerProfiler
    from ._integrations.lightning.callback import LayerProfiler
    from ._integrations.oneshot import profile
    from ._integrations.recorder import Recorder
    from ._plan import Plan
    from ._profile import Profile, load
    from ._table import Table

    __version__: str

# Without HFLayerProfiler, as `import *` must not need transformers.
__all__ = [
    "Finding",
    "LayerProfiler",
    "Plan",
    "Profile",
    "Recorder",
    "Table",
    "estimate",
    "load",
    "profile",
    "register_flops",
]

# Imported on first use, so that reading a saved profile needs neither torch nor Lightning.
_HOMES = {
    "Finding": "_analysis.findings",
    "HFLayerProfiler": "_integrations.huggingface.callback",
    "LayerProfiler": "_integrations.lightning.callback",
    "Plan": "_plan",
    "Profile": "_profile",
    "Recorder": "_integrations.recorder",
    "Table": "_table",
    "estimate": "_integrations.estimate.api",
    "load": "_profile",
    "profile": "_integrations.oneshot",
    "register_flops": "_costs",
}


def _installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("lightning-layerprof")
    except metadata.PackageNotFoundError:  # A clone on PYTHONPATH.
        return "unknown"


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return _installed_version()
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
