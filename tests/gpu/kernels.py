import triton
import triton.language as tl


@triton.jit
def double(pointer):
    where = pointer + tl.arange(0, 64)
    tl.store(where, 2 * tl.load(where))
