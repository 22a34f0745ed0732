"""How scratch space grows. No operator reads it, so only its size can tell, and mostly it is a copy of a tensor."""

from __future__ import annotations

import math

from .dimensions import Storage, Tensor

_PADDING = 1.125  # Libraries lay a tensor out anew, in whole tiles.
_TILES = (8, 16)


def scratch_storage(nbytes: int, shape: tuple[int, ...] | None, tensors: list[Tensor], batch_size: int) -> Storage:
    """Returns what is known of a block, given the operands and results of the operator that used it."""
    growing = [tensor for tensor in tensors if tensor.variables]
    fixed = [tensor for tensor in tensors if not tensor.variables]
    if not growing:
        return Storage(is_doubtful=any(tensor.is_doubtful for tensor in tensors))

    def like(tensor: Tensor) -> Storage:
        return Storage.laid_out(tensor.view, tensor.dims, tensor.is_doubtful)

    if shape is not None and len(shape) > 1:
        if alike := [tensor for tensor in (*growing, *fixed) if tensor.view.sizes == shape]:
            return like(alike[0])
        if alike := [tensor for tensor in growing if tensor.view.nbytes == nbytes]:
            return like(alike[0])
        return like(growing[0]) if _has_batch(shape, growing, batch_size) else Storage()
    for padding in (1, _PADDING):
        for copies in (1, 2, 4):  # A library may widen a tensor's numbers.
            for tensor in (*growing, *fixed):
                if any(copies * size <= nbytes <= padding * copies * size for size in _sizes_in_tiles(tensor)):
                    return like(tensor)
    if nbytes % (batch_size * growing[0].view.itemsize) or any(
        _are_copies_of_filters(nbytes, tensor, growing, batch_size) for tensor in fixed
    ):
        return Storage()
    return Storage(is_doubtful=True)


def _sizes_in_tiles(tensor: Tensor) -> list[int]:
    """Returns its bytes as they are, and with the channels of an image or of filters filled up to whole vectors."""
    view, sizes = tensor.view, [tensor.view.nbytes]
    if len(view.sizes) > 2 and view.nbytes:
        first, second = view.sizes[:2]
        for tile in _TILES:
            one, other = (-(-size // tile) * tile for size in (first, second))
            pairs = [(first, other)] if tensor.variables else [(one, second), (one, other)]
            sizes += [view.nbytes // (first * second) * math.prod(pair) for pair in pairs]
    return sizes


def _has_batch(shape: tuple[int, ...], growing: list[Tensor], batch_size: int) -> bool:
    sizes = {size for tensor in growing for size, dim in zip(tensor.view.sizes, tensor.dims, strict=True) if dim}
    is_flattened = shape[0] % batch_size == 0 and shape != (shape[0], shape[0])
    return is_flattened or not sizes.isdisjoint(shape[:2])


def _are_copies_of_filters(nbytes: int, filters: Tensor, growing: list[Tensor], batch_size: int) -> bool:
    """A convolution may sum its filters' gradient in many copies. The window's area in the size shows them."""
    images, window = [tensor.view for tensor in growing if len(tensor.dims) > 2], math.prod(filters.view.sizes[2:])
    if not images or not filters.view.nbytes or any(image.nbytes % window == 0 for image in images):
        return False
    unfolded = {image.nbytes // image.sizes[1] * other.sizes[1] * window for image in images for other in images}
    copies, rest = divmod(nbytes, filters.view.nbytes)
    return not rest and copies != batch_size and nbytes not in unfolded
