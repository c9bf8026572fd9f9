// Controls and counters of the stand-in CUDA device (standin.cpp).
#pragma once
#include <cstdint>

namespace standin {

constexpr uint64_t kPage = 2 << 20;  // granularity of addresses and of physical memory
constexpr uint64_t kEventRows = 64;  // an event completes after this many further trace rows

// Successful calls of one kind: one for each handle or segment that they covered.
struct Tally {
  uint64_t calls = 0, bytes = 0;

  void add(uint64_t size) { ++calls, bytes += size; }
};

struct Device {
  uint64_t capacity = 1ull << 40;
  uint64_t used = 0, peak = 0;  // physical bytes
  uint64_t clock = 0;           // in trace rows

  // Named as in devheap's CostModel.
  Tally create, map, set_access, unmap, release, allocate_segment, release_segment;

  uint64_t allocs() const { return create.calls + allocate_segment.calls; }
  uint64_t calls() const { return allocs() + map.calls + unmap.calls + release.calls + release_segment.calls; }
  // Bytes released and then taken again.
  uint64_t remapped() const { return create.bytes + allocate_segment.bytes - peak; }

  void next_row() { ++clock; }
  void complete_events() { clock += kEventRows + 1; }
};

extern Device device;

}  // namespace standin
