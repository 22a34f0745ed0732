// How much torch's CUDA allocator reserves for a step's blocks. This is _analysis/plan/allocator.py, which explains it.
const MIB = 2 ** 20;
const STEPS = 3;
const roundUp = (size, unit) => Math.ceil(size / unit) * unit;

// The first index from 0 to `length` at which `holds` is true.
export function firstWhere(length, holds) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (holds(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// A block is [size, address].
class Pool {
  segments = new Map(); // From address to size.
  free = []; // Sorted by size and address.
  byEdge = new Map();
  nextAddress = 0;

  constructor(largestUnsplitRest) {
    this.largestUnsplitRest = largestUnsplitRest;
  }

  position([size, address]) {
    return firstWhere(this.free.length, (at) => (this.free[at][0] - size || this.free[at][1] - address) >= 0);
  }

  add(block) {
    this.free.splice(this.position(block), 0, block);
    this.byEdge.set(block[1], block).set(block[1] + block[0], block);
  }

  remove(block) {
    this.free.splice(this.position(block), 1);
    this.byEdge.delete(block[1]);
    this.byEdge.delete(block[1] + block[0]);
    return block;
  }

  take(size) {
    const found = this.free[this.position([size, 0])];
    if (!found || this.remove(found)[0] - size <= this.largestUnsplitRest) return found;
    this.add([found[0] - size, found[1] + size]);
    return [size, found[1]];
  }

  giveBack([size, address]) {
    const [before, after] = [address, address + size].map((edge) => this.byEdge.get(edge));
    const start = before ? this.remove(before)[1] : address;
    this.add([address + size + (after ? this.remove(after)[0] : 0) - start, start]);
  }

  addSegment(size) {
    this.segments.set(this.nextAddress, size);
    this.add([size, this.nextAddress]);
    this.nextAddress += size + 512;
  }

  releaseFreeSegments() {
    const released = this.free.filter(([size, address]) => this.segments.get(address) === size);
    for (const block of released) this.segments.delete(this.remove(block)[1]);
    return released.reduce((sum, [size]) => sum + size, 0);
  }
}

// Maps each block that outlives the step to the block that it is at the start of the next.
function findSuccessors(blocks, moments) {
  const waiting = Map.groupBy(blocks.filter(({ born, died }) => born < 0 && died < moments), ({ size }) => size);
  const survivors = blocks.filter(({ born, died }) => born >= 0 && died >= moments);
  return new Map(survivors.map((block) => [block, waiting.get(block.size)?.shift()]).filter(([, successor]) => successor));
}

// Each of `lives` is {size, born, died}. A result above `limit` means that the run fails.
export function reservedBytes(lives, moments, limit) {
  const blocks = lives.filter(({ size, born, died }) => size > 0 && born < died).map((block) => ({ ...block, size: roundUp(block.size, 512) }));
  const isPermanent = ({ born, died }) => born < 0 && died >= moments;
  const successors = findSuccessors(blocks, moments);
  const inherited = new Set(successors.values());
  const step = [
    ...blocks.filter((block) => !isPermanent(block) && !successors.has(block)).map((block) => ({ block, at: block.died, isFree: true })),
    ...blocks.filter((block) => !isPermanent(block) && !inherited.has(block)).map((block) => ({ block, at: block.born })),
  ].sort((a, b) => a.at - b.at);

  const [small, large] = [new Pool(0), new Pool(MIB)];
  let [reserved, peak, hasGrown] = [0, 0, true];
  for (let number = 0; number < STEPS && hasGrown; number++) {
    hasGrown = false;
    for (const { block, isFree } of number ? step : [...blocks.filter(isPermanent).map((block) => ({ block })), ...step]) {
      const pool = block.size <= MIB ? small : large;
      if (isFree && block.held) pool.giveBack(block.held);
      while (!isFree && !(block.held = pool.take(block.size))) {
        const segment = block.size >= 10 * MIB ? roundUp(block.size, 2 * MIB) : pool === small ? 2 * MIB : 20 * MIB;
        reserved += segment;
        if (reserved > limit) reserved -= small.releaseFreeSegments() + large.releaseFreeSegments();
        peak = Math.max(peak, reserved);
        if (reserved > limit) return peak;
        pool.addSegment(segment);
        hasGrown = true;
      }
    }
    for (const [survivor, successor] of successors) successor.held = survivor.held;
  }
  return peak;
}
