// Controls and counters of the stand-in CUDA device (standin.cpp).
#pragma once
#include <cstdint>

namespace standin {

constexpr uint64_t kPage = 2 << 20;  // granularity of addresses and of physical memory
constexpr uint64_t kEventRows = 64;  // an event completes after this many further trace rows

struct Device {
  uint64_t capacity = 1ull << 40;
  uint64_t used = 0, peak = 0;  // physical bytes
  uint64_t taken = 0;           // physical bytes handed out so far, released or not
  uint64_t allocs = 0;          // successful cudaMalloc and cuMemCreate calls
  uint64_t maps = 0;            // cuMemMap calls
  uint64_t unmaps = 0;          // cuMemUnmap calls
  uint64_t frees = 0;           // cudaFree and cuMemRelease calls
  uint64_t clock = 0;           // in trace rows

  uint64_t calls() const { return allocs + maps + unmaps + frees; }
  uint64_t remapped() const { return taken - peak; }  // bytes released and then taken again

  void next_row() { ++clock; }
  void complete_events() { clock += kEventRows + 1; }
};

extern Device device;

}  // namespace standin
