"""Acts on a module once the script has imported it, so that we import nothing that the script would not."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Runs an action after a module is imported. It sits in `sys.meta_path`, but leaves the finding to the others."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions

    def install(self) -> None:
        """Starts watching imports, and acts at once on the modules that are already imported."""
        sys.meta_path.insert(0, self)
        for name in [name for name in self._actions if name in sys.modules]:  # A .pth file was here before us.
            self._act(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Returns the other finders' spec of a watched module, with a loader that runs the action afterwards."""
        if name not in self._actions:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = spec.loader
            original = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                original(module)
                self._act(module)

            loader.exec_module = exec_module
        return spec

    def _act(self, module: ModuleType) -> None:
        try:
            self._actions.pop(module.__name__, lambda _: None)(module)
        except Exception as error:
            warnings.warn(f"lightning_layerprof: Could not attach to {module.__name__} ({error!r}).", stacklevel=1)
