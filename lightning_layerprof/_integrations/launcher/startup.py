"""Carries the options into the script's processes, and gives each kind of loop its profiler there."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .imports import AfterImport

if TYPE_CHECKING:
    from ..._sampling.errors import ErrorReporter
    from ..._torch.patches import FinishedCall
    from .plain_loop import PlainLoop

DEFAULT_FOLDER = "layerprof_logs"
_SETTINGS, _PREFIX = "LAYERPROF_RUN", "LAYERPROF_RUN_PREFIX"


def environment_for(options: dict[str, Any], marker: str) -> dict[str, str]:
    """Returns the environment in which a script is profiled. `marker` is a free path: see `Launch`."""
    folder = os.path.abspath(DEFAULT_FOLDER)
    settings = {"options": options, "folder": folder, "marker": marker, "process": os.getpid()}
    path = filter(None, (os.path.join(os.path.dirname(__file__), "boot"), os.environ.get("PYTHONPATH")))
    return {**os.environ, _SETTINGS: json.dumps(settings), _PREFIX: sys.prefix, "PYTHONPATH": os.pathsep.join(path)}


def start() -> None:
    """Attaches to this process, with the settings in its environment."""
    Launch(**json.loads(os.environ[_SETTINGS])).attach()


class Launch:
    """Attaches to the libraries that one process of the script imports.

    Args:
        options: The options that the command line gave.
        folder: Where the profile goes if nothing else says.
        marker: The path at which a child process leaves word that it has found a loop.
        process: The id of the process that `layerprof run` started as.
    """

    def __init__(self, options: dict[str, Any], folder: str, marker: str, process: int) -> None:
        self._options = options
        self._folder = folder
        self._marker = marker
        # On Windows the command cannot become the script, and is its parent.
        self._first_process = os.getpid() if os.name == "nt" and os.getppid() == process else process
        self._plain_loop: PlainLoop | None = None
        self._has_own_adapter = self._found_loop = False
        self._added: weakref.WeakSet[Any] = weakref.WeakSet()

    def attach(self) -> None:
        """Waits for those imports."""
        connector = "trainer.connectors.callback_connector"
        actions = {
            "torch": lambda torch: self._after(torch.optim.Optimizer, "__init__", self._optimizer_made),
            f"lightning.pytorch.{connector}": self._attach_to_lightning,
            f"pytorch_lightning.{connector}": self._attach_to_lightning,
            "transformers.trainer": self._attach_to_hugging_face,
            "lightning_layerprof._integrations.recorder": self._attach_to_recorder,
        }
        AfterImport(actions).install()
        atexit.register(self._explain_if_idle)

    def _attach_to_lightning(self, module: Any) -> None:
        # By then the model has added its own callbacks, and a spawned rank is in its own process.
        self._after(module._CallbackConnector, "_attach_model_callbacks", self._lightning_starts)

    def _attach_to_hugging_face(self, module: Any) -> None:
        self._after(module.Trainer, "__init__", self._settle_hugging_face_callbacks)
        self._after(module.Trainer, "add_callback", self._settle_hugging_face_callbacks)
        self._after(module.CallbackHandler, "on_train_begin", self._leave_to_adapter)
        self._after(module.CallbackHandler, "on_prediction_step", self._note_loop)

    def _attach_to_recorder(self, module: Any) -> None:
        self._after(module.Recorder, "__post_init__", self._leave_to_adapter)

    def _lightning_starts(self, connector: Any) -> None:
        from ..lightning.callback import LayerProfiler

        self._leave_to_adapter()
        trainer = connector.trainer
        if not any(isinstance(callback, LayerProfiler) for callback in trainer.callbacks):
            profiler = LayerProfiler(**self._options)
            profiler._last_resort, profiler._engine.prints_to_stderr = self._folder, True
            trainer.callbacks = connector._reorder_callbacks([*trainer.callbacks, profiler])

    def _settle_hugging_face_callbacks(self, trainer: Any) -> None:
        """Ours is there unless the script has one, which it may also add later."""
        from ..huggingface.callback import HFLayerProfiler

        callbacks = trainer.callback_handler.callbacks
        profilers = [callback for callback in callbacks if isinstance(callback, HFLayerProfiler)]
        if not profilers:
            callbacks.append(profiler := HFLayerProfiler(**self._options))
            profiler._engine.prints_to_stderr = True
            self._added.add(profiler)
        elif len(profilers) > 1 and profilers[0] in self._added:
            callbacks.remove(profilers[0])

    def _optimizer_made(self, optimizer: Any) -> None:
        if self._has_own_adapter:
            return
        if self._plain_loop is None:
            from ..._sampling.options import Options
            from .plain_loop import PlainLoop

            options: dict[str, Any] = {"dirpath": self._folder, **self._options}
            self._plain_loop = PlainLoop(Options(**options), self._note_loop)
        self._plain_loop.optimizer_made(optimizer)

    def _leave_to_adapter(self, _: object = None) -> None:
        self._has_own_adapter = True
        self._note_loop()
        if self._plain_loop is not None:
            self._plain_loop.finish()

    def _note_loop(self, _: object = None) -> None:
        if not self._found_loop and os.getpid() != self._first_process:
            with contextlib.suppress(OSError):
                os.mkdir(self._marker)
        self._found_loop = True

    def _explain_if_idle(self) -> None:
        if os.getpid() != self._first_process:
            return
        with contextlib.suppress(OSError):
            os.rmdir(self._marker)
            return
        if self._found_loop or os.environ.get("RANK", "0") != "0" or sys.stderr is None:
            return
        why = "ran no Trainer and made no torch.optim optimizer" if "torch" in sys.modules else "did not import torch"
        why = f"the script {why}" if self._plain_loop is None else self._plain_loop.why_idle
        with contextlib.suppress(OSError, ValueError):
            print(f"Layer profile: no sample, as {why}.", file=sys.stderr)

    def _after(self, kind: type, name: str, action: Callable[[Any], None]) -> None:
        """Calls `action` with the object after each call of one of its methods, for the life of the process."""
        from ..._torch.patches import Patches

        def act(call: FinishedCall) -> None:
            try:
                if call.error is None:
                    action(call.args[0])
            except Exception as error:
                self._errors.report("launch", "attach the profiler", error)

        Patches().wrap(kind, name, after=act)

    @functools.cached_property
    def _errors(self) -> ErrorReporter:
        from ..._sampling.errors import ErrorReporter

        return ErrorReporter()
