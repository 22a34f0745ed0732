"""Watches a few steps of a script, to learn which modules a step calls, and how."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..._capture.attachments import Attachments
from ..._torch import dynamo
from ..._torch.patches import FinishedCall
from .models import has_parameters


class CallMode(NamedTuple):
    """Which module is called, and in what mode."""

    module: int  # Its id.
    has_grad: bool
    is_training: bool

    @classmethod
    def of(cls, module: nn.Module) -> CallMode:
        """Returns the mode of a call of that module, if it was made now."""
        return cls(id(module), torch.is_grad_enabled(), module.training)


class Routine:
    """Watches every module call from its construction to `stop`. What each step does is training.

    Args:
        now: The clock, in nanoseconds.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        self.steps = 0
        self.last_step_ns = 0
        self.usual: set[CallMode] = set()  # The calls that every step has made, and any that trained.
        self._now, self._began = now, now()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._outermost: set[int] = set()
        self._this_step: set[CallMode] = set()
        self._depth = 0
        self._thread = threading.get_ident()
        self._attachments = Attachments(lambda _: None)  # A module may have its own idea of `parameters`.
        self._attachments.hidden_from_dynamo.wrap(nn.Module, "__call__", self._call_starts, self._call_ends)
        self._attachments.run_or_disable(dynamo.FEATURE, self._attachments.watch_dynamo)

    @property
    def called(self) -> list[nn.Module]:
        """The modules of the usual calls."""
        used = {mode.module for mode in self.usual}
        return [module for key, module in self._modules.items() if key in used]

    @property
    def outermost(self) -> list[nn.Module]:
        """Those of them that no other module calls."""
        return [module for module in self.called if id(module) in self._outermost]

    def step_ends(self) -> None:
        """Takes in the calls since the last step."""
        trained = {mode for mode in self.usual | self._this_step if mode.has_grad and mode.is_training}
        self.usual = (self.usual & self._this_step) | trained if self.steps else self._this_step
        self.steps, self._this_step = self.steps + 1, set()
        now = self._now()
        self.last_step_ns, self._began = now - self._began, now

    def stop(self) -> None:
        """Stops watching."""
        self._attachments.detach()

    def _call_starts(self, module: nn.Module, /, *_: object, **__: object) -> bool:
        """Returns whether the call counts. A module without parameters, such as most losses, is no model."""
        if threading.get_ident() != self._thread or not has_parameters(module):
            return False
        self._modules[id(module)] = module
        self._this_step.add(CallMode.of(module))
        if not self._depth:
            self._outermost.add(id(module))
        self._depth += 1
        return True

    def _call_ends(self, call: FinishedCall) -> None:
        self._depth -= bool(call.token)
