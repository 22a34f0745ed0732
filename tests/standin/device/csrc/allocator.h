// Device memory, which is really the host's. It counts and reports its blocks as CUDA's caching allocator does.
#pragma once

#include <c10/core/Allocator.h>

#include <cstdlib>
#include <cstring>

#include "timeline.h"

namespace standin {

constexpr int64_t kBlockBytes = 512, kLargestSmallBytes = 1 << 20, kSegmentBytes = 2 << 20;

struct Usage {
  int64_t allocated, peak_allocated, reserved, peak_reserved;
};

inline std::mutex usage_mutex;
inline Usage usage[kDevices];

inline c10::Device device_at(int index) { return {c10::kPrivateUse1, static_cast<c10::DeviceIndex>(index)}; }

inline int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

inline int64_t segments_for(int64_t allocated) {
  const int64_t needed = round_up(allocated + standin_settings.stranded_bytes, kSegmentBytes);
  return std::min(needed, standin_settings.capacity_bytes);
}

class Allocator : public c10::Allocator {
  struct Block {
    void* data;
    int64_t bytes;
    int device;
  };

 public:
  c10::DataPtr allocate(size_t requested) override {
    const c10::Device device = device_at(current_device);
    if (requested == 0) return {nullptr, device};
    const int64_t unsplit = requested > kLargestSmallBytes ? standin_settings.unsplit_bytes : 0;
    const int64_t bytes = round_up(requested + unsplit, kBlockBytes);
    std::lock_guard lock(usage_mutex);
    Usage& use = usage[current_device];
    if (use.allocated + standin_settings.stranded_bytes + bytes > standin_settings.capacity_bytes) {
      c10::reportOutOfMemoryToProfiler(bytes, use.allocated, use.reserved, device);
      TORCH_CHECK_WITH(
          OutOfMemoryError, false, "Stand-in out of memory. Tried to allocate ", in_words(bytes), ". GPU ",
          current_device, " has a total capacity of ", in_words(standin_settings.capacity_bytes), ".");
    }
    auto* block = new Block{std::aligned_alloc(kBlockBytes, bytes), bytes, current_device};
    use.allocated += bytes;
    const bool other_stream =
        requested > kLargestSmallBytes && current_stream[current_device] != standin_settings.cached_for_stream;
    if (other_stream || bytes > standin_settings.largest_cached_bytes) use.reserved += round_up(bytes, kSegmentBytes);
    use.reserved = std::max(use.reserved, segments_for(use.allocated));
    use.peak_allocated = std::max(use.peak_allocated, use.allocated);
    use.peak_reserved = std::max(use.peak_reserved, use.reserved);
    report(*block, bytes);
    return {block->data, block, &release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard lock(usage_mutex);
    usage[block->device].allocated -= block->bytes;
    report(*block, -block->bytes);
    std::free(block->data);
  }

  static void report(const Block& block, int64_t change) {
    if (!standin_settings.reports_blocks) return;
    const Usage& use = usage[block.device];
    c10::reportMemoryUsageToProfiler(block.data, change, use.allocated, use.reserved, device_at(block.device));
  }

  static std::string in_words(int64_t bytes) { return fmt::format("{:.2f} MiB", bytes / 1048576.0); }
};

inline Allocator& allocator = *new Allocator;

}  // namespace standin
