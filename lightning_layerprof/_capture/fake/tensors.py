"""Runs operators on fake tensors, except those on small tensors whose values are known.

Models look at their masks, positions and counters to choose what to do. Those stay real, so that the choices are the
ones of a real run. Whatever depends on a weight is fake.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch

from ..._torch.names import look_up

FEATURE = "fake tensors"
_MOST_REAL_BYTES = 8 * 2**20
_aten = torch.ops.aten


class UnknownValuesError(RuntimeError):
    """The step asked for the values of a tensor that has none."""


class FakeTensors:
    """Makes the tensors of an estimate, runs their operators, and gives each storage an address.

    Args:
        device: The device that the tensors appear to be on.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.private = look_up(FEATURE)
        self.on_free: Callable[[int, int], None] = lambda *_: None  # Gets the address and the size.
        self.on_random_choice: Callable[[], None] = lambda: None
        self._mode = self.private.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._numbers = count(1)
        self._addresses: dict[int, tuple[int, object]] = {}  # By the storage's id, with the weak reference to it.
        self._own: set[int] = set()  # The addresses of real storages that may be written to.
        self._unknown: set[int] = set()  # Those that would have been written from a fake tensor.
        self._random: set[int] = set()
        self._foreign_gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def fake_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a fake tensor with the same shape, strides and dtype."""
        is_number = not tensor.dim() and tensor.is_cpu
        with self._mode:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu" if is_number else self.device
            )

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a stand-in for one of the user's tensors: a real copy of small data, or else a fake tensor."""
        is_small = tensor.numel() * tensor.element_size() <= _MOST_REAL_BYTES and type(tensor) is torch.Tensor
        if is_small and not tensor.is_meta and not tensor.requires_grad:
            copy = tensor.to(self.device, copy=True)
            self._own.add(self.address_of(copy))
            return copy
        with self._mode:
            fake = torch.empty_like(self.fake_like(tensor), device=self.device)
        return fake.requires_grad_(tensor.requires_grad)

    def new_address(self) -> int:
        """Returns an address that is higher than all so far."""
        return next(self._numbers)

    def address_of(self, tensor: torch.Tensor) -> int:
        """Returns a number that no other storage ever gets."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._addresses:
            address, nbytes = self.new_address(), storage.nbytes()

            def freed(_: object) -> None:
                del self._addresses[key]
                self.on_free(address, nbytes)

            self._addresses[key] = address, weakref.ref(storage, freed)
        return self._addresses[key][0]

    def check_known(self, tensor: torch.Tensor) -> None:
        """Raises UnknownValuesError unless the tensor's values are those of a real run."""
        if not self._is_known(tensor):
            raise UnknownValuesError

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]) -> Any:
        """Returns the result of an operator. `operands` are the tensors among its arguments."""
        real = [each for each in operands if not self._is_fake(each)]
        for tensor in real:
            if tensor.requires_grad and tensor.is_leaf and self.address_of(tensor) not in self._own:
                self._foreign_gradients.setdefault(id(tensor), (tensor, tensor.grad))
        if operator.is_view or operator is _aten._unsafe_view.default:
            return operator(*args, **kwargs)
        if "device" in kwargs and kwargs["device"] == torch.device("meta"):
            kwargs = kwargs | {"device": self.device}
        written = list(_written_by(operator, args, kwargs))
        may_write = all(self.address_of(each) in self._own for each in written)
        if len(real) == len(operands) and may_write and all(map(self._is_known, real)):
            return self._run_on_known(operator, args, kwargs, real, written)
        result = self._run_fake(operator, args, kwargs)
        if overwritten := [each for each in written if not self._is_fake(each)]:
            self._unknown.update(map(self.address_of, overwritten))
            return written[0] if isinstance(result, torch.Tensor) else result
        return result

    def note_results(self, results: list[torch.Tensor]) -> None:
        """Takes in tensors that the step has made."""
        self._own.update(self.address_of(each) for each in results if not self._is_fake(each))

    def close(self) -> None:
        """Gives the user's other trainable tensors their gradients back, and lets go of everything."""
        for tensor, gradient in self._foreign_gradients.values():
            tensor.grad = gradient
        self._foreign_gradients.clear()
        self._addresses.clear()

    def _is_fake(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self.private.FakeTensor)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return not self._is_fake(tensor) and not tensor.is_meta and self.address_of(tensor) not in self._unknown

    def _run_on_known(
        self, operator: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], written: list[torch.Tensor]
    ) -> Any:
        is_random = any(self.address_of(each) in self._random for each in operands)
        if operator is _aten._local_scalar_dense.default:
            if is_random:
                self.on_random_choice()
            return operator(*args, **kwargs)
        if not written:
            with contextlib.suppress(UnknownValuesError, self.private.UnsupportedOperatorException):
                fake = self._run_fake(operator, args, kwargs)
                if sum(each.numel() * each.element_size() for each in tensors_of(fake)) > _MOST_REAL_BYTES:
                    return fake
        result = operator(*args, **kwargs)
        if is_random or torch.Tag.nondeterministic_seeded in operator.tags:
            self._random.update(map(self.address_of, tensors_of(result)))
        return result

    def _run_fake(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]

        def fake(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(fake, value))
            return self.fake_like(value) if isinstance(value, torch.Tensor) and not self._is_fake(value) else value

        args, kwargs = fake(args), {name: fake(value) for name, value in kwargs.items()}
        try:
            with self._mode:
                if operator.name() == "aten::_grouped_mm":
                    return _grouped_product(*args, **kwargs)
                return operator(*args, **kwargs)
        except (self.private.DataDependentOutputException, self.private.DynamicOutputShapeException) as error:
            raise UnknownValuesError(operator.name()) from error

    def _as_positions(self, index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """A mask whose values are known gives a result whose shape is known."""
        is_mask = index is not None and index.dtype is torch.bool and self._is_known(index)
        return index.nonzero().unbind(1) if index is not None and is_mask else (index,)


def _grouped_product(first: torch.Tensor, second: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """torch's own rule takes only bfloat16. The result's size does not depend on how the tokens are routed."""
    groups = [len(offs)] if first.dim() == second.dim() == 2 else [len(first)] * (first.dim() == second.dim())
    return first.new_empty((*groups, first.shape[-2], second.shape[-1]))


def tensors_of(value: object) -> Iterator[torch.Tensor]:
    """Yields the tensors among an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_of(item)


def arguments_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns all of an operator's arguments by position, with the defaults of those that were not given."""
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    if operator._schema.is_mutable:
        for argument, value in zip(operator._schema.arguments, arguments_of(operator, args, kwargs), strict=True):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield from tensors_of(value)
