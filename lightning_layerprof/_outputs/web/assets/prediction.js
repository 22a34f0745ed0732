// Predicts memory at any batch size. This is `Curve`, `Budget` and `Planner` of _analysis/plan, which explain it.
import { firstWhere, reservedBytes } from "./allocator.js";

export class Refusal extends Error {}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let power = 0;
  for (; bytes >= 999.5 && power < units.length - 1; power++) bytes /= 1024;
  return `${bytes.toFixed(!power || bytes >= 99.95 ? 0 : bytes >= 9.995 ? 1 : 2)} ${units[power]}`;
}

// Memory over a step at any multiple of the sampled batch, which is called the scale.
class Curve {
  constructor(columns) {
    Object.assign(this, columns);
    this.devices = this.device.reduce((a, b) => Math.max(a, b)) + 1;
  }

  factors(scale, square = scale ** 2) {
    const isLarge = Number(scale >= (this.large_scale ?? Infinity));
    return [1, scale, square, isLarge, isLarge * scale];
  }

  sizes(scale, growsMost = scale >= 1, factors = this.factors(scale)) {
    const power = growsMost ? this.power : this.least_power;
    return this.nbytes.map((bytes, block) => bytes * factors[power[block]]);
  }

  highest(sizes) {
    const length = this.moments + 2;
    const changes = new Float64Array(this.devices * length);
    sizes.forEach((bytes, block) => {
      changes[this.device[block] * length + this.born[block] + 1] += bytes;
      changes[this.device[block] * length + this.died[block] + 1] -= bytes;
    });
    let [inUse, found] = [0, { bytes: -1 }];
    changes.forEach((change, at) => {
      inUse += change;
      const moment = (at % length) - 1;
      if (moment >= 0 && moment < this.moments && Math.round(inUse) > found.bytes) found = { bytes: Math.round(inUse), device: Math.floor(at / length), moment };
    });
    return found;
  }

  peak(...how) {
    return this.highest(this.sizes(...how)).bytes;
  }

  reserved(scale, limit) {
    const lives = this.sizes(scale).map((size, block) => ({ size, born: this.born[block], died: this.died[block] }));
    const on = (device) => reservedBytes(lives.filter((_, block) => this.device[block] === device), this.moments, limit);
    return Math.max(...Array.from({ length: this.devices }, (_, device) => on(device)));
  }

  breakdown(scale, kinds) {
    const sizes = this.sizes(scale);
    const { device, moment } = this.highest(sizes);
    const byKind = kinds.map((name) => ({ name, bytes: 0 }));
    sizes.forEach((bytes, block) => {
      if (this.device[block] === device && this.born[block] <= moment && moment < this.died[block]) byKind[this.kind[block]].bytes += bytes;
    });
    return { phase: this.phases.findLast(([start]) => start <= moment)[1], byKind };
  }
}

// A card offers a little less than its nominal size.
export const usable = ({ budget: { capacity, same_card } }, memory) => (capacity && capacity < memory && memory <= same_card * capacity ? capacity : memory);

// Returns the two questions that can be asked about one choice of checkpointed layers. Both may throw a Refusal.
export function predictor({ sampled, budget, stages, limits, refusals, kinds }, choice) {
  const curve = new Curve(choice.curve);
  const leastForStages = Math.max(0, ...Object.values(stages));

  function scaleOf(batch) {
    if (batch == null || batch === sampled) return 1;
    if (refusals.scaling) throw new Refusal(refusals.scaling);
    return batch / sampled;
  }

  function needed(scale, memory) {
    const peak = curve.peak(scale);
    const changing = Math.max(0, peak - budget.state);
    const error = budget.error[choice.layers ? "checkpointed" : scale === 1 ? "sampled" : "scaled"];
    const tensors = Math.min(peak, budget.state) + (changing + budget.uncounted * scale) * (1 + error) * budget.for_longer_batch;
    const withMargins = Math.ceil(tensors * budget.on_other_ranks) + budget.foreign;
    if (budget.error.allocator == null || withMargins > memory) return withMargins;
    const beside = withMargins - peak + Math.ceil(budget.error.allocator * changing);
    return beside + curve.reserved(scale, memory - beside);
  }

  function predict(batch, memory) {
    const scale = scaleOf(batch);
    const peak = curve.peak(scale);
    if (Math.abs(peak - curve.peak(scale, scale >= 1, curve.factors(scale, scale))) > limits.square * peak) throw new Refusal(refusals.square);
    const doubt = peak - curve.peak(scale, scale < 1);
    if (doubt > limits.doubt * peak) throw new Refusal(refusals.doubt.replace("{}", size(doubt)));
    if (memory && refusals.budget) throw new Refusal(refusals.budget);
    const needs = memory && Math.max(needed(scale, memory), leastForStages);
    return { batch, peak, needs, fits: needs <= memory, ...curve.breakdown(scale, kinds) };
  }

  function largest(memory) {
    if (refusals.budget) throw new Refusal(refusals.budget);
    if (leastForStages > memory) return predict(1, memory);
    const isTooLarge = (batch) => needed(scaleOf(batch), memory) > memory;
    if (!isTooLarge(limits.batch)) throw new Refusal(refusals.growth);
    return predict(firstWhere(limits.batch, (index) => isTooLarge(index + 1)) || 1, memory);
  }
  return { predict, largest };
}
