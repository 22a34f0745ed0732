// What a test can plant. native.py mirrors this struct, and explains each field.
#pragma once

#include <cstdint>

struct Settings {
  int64_t kernel_ns;
  int64_t ns_per_mac;
  int64_t events_see_waits;
  int64_t capacity_bytes;
  int64_t stranded_bytes;
  int64_t unsplit_bytes;
  int64_t largest_cached_bytes;
  int64_t cached_for_stream;
  int64_t reports_blocks;
  int64_t delivers_nothing;
  int64_t first_traced_id;
  int64_t loses_first;
  int64_t reported_percent;
  int64_t slowdown_once_traced_ns;
  char loses_named[64];
};

extern "C" {
Settings standin_settings;
}
