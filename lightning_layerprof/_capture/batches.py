"""Finds the tensors of a sampled step's batch, from which a plan follows the batch's dimension."""

from __future__ import annotations

import math

import torch

from .._data.records import Shapes
from .._events import OWN, Batch, BatchTensor, View
from .._torch.names import look_up
from .._torch.nested import shapes_of, tensor_named, tensors_in
from .._torch.tensors import OWN_OPERATORS, PLAIN_TENSORS, unobserved
from .inventory import device_text
from .marks import Marks
from .model_state import ModelState


class Batches:
    """Notes each micro-batch in the recording. Either the loop announces it, or the first layer call shows it."""

    def __init__(self, marks: Marks, model_state: ModelState) -> None:
        self._marks = marks
        self._model_state = model_state
        self._is_announced = False
        self._first_layer: int | None = None
        self.largest: Shapes = ()
        self._unmasked: list[torch.Tensor] = []  # They are read after the step, so as not to wait for the device.
        self._positions = 0

    @property
    def padding(self) -> float | None:
        """The share of zeros in the step's attention masks, or None if it had none."""
        return 1 - sum(map(int, self._unmasked)) / self._positions if self._positions else None

    def count_padding(self, batch: object) -> None:
        """Takes in the attention mask of a batch, or of a model's arguments, if there is one."""
        mask = tensor_named("attention_mask", batch)
        if mask is not None and type(mask) is torch.Tensor and mask.dim() == 2 and not mask.is_meta:
            key = self._marks.open(OWN)
            try:
                with unobserved(look_up(OWN_OPERATORS)):
                    self._unmasked.append(torch.count_nonzero(mask))
                self._positions += mask.numel()
            finally:
                self._marks.close(key)

    def announce(self, batch: object) -> None:
        """Takes in a batch as the loop has it. One without tensors tells nothing."""
        if tensors := tensors_in(batch):
            self._is_announced = True
            self._note(tensors, is_certain=True)

    def infer(self, layer: int, inputs: list[torch.Tensor]) -> None:
        """Takes in the inputs of a layer that no other layer has called."""
        if inputs:
            self._first_layer = layer if self._first_layer is None else self._first_layer
            self._note(inputs, is_certain=layer == self._first_layer and not self._is_announced)

    def _note(self, tensors: list[torch.Tensor], is_certain: bool) -> None:
        key = self._marks.open(OWN, Batch(described := [], is_certain))
        for tensor in tensors:
            if (storage := _storage_of(tensor)) is not None:
                view = View(storage.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.element_size())
                offset = int(tensor.storage_offset())
                described.append(BatchTensor(view, offset, storage.nbytes(), device_text(tensor.device)))
                if is_certain:
                    self._model_state.watch(storage)
        if is_certain:
            self.largest = max(self.largest, shapes_of(tensors), key=lambda batch: sum(map(math.prod, batch)))
        self._marks.close(key)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        storage = tensor.untyped_storage()
        is_plain = type(tensor) in PLAIN_TENSORS or type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return storage if is_plain and not tensor.is_nested and storage.data_ptr() else None
    except RuntimeError:  # Sparse tensors, and those under a transform, have none.
        return None
