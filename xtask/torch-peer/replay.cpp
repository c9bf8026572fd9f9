// Replays a trace through PyTorch's CUDACachingAllocator and prints one JSON line.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/PeerToPeerAccess.h>
#include <c10/util/Logging.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <ctime>
#include <filesystem>
#include <future>
#include <iomanip>
#include <iostream>
#include <thread>

#include "standin.h"
#include "trace.h"

// Exported by libc10_cuda.so but declared in no header.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace cca = c10::cuda::CUDACachingAllocator;
using standin::device;
using standin::kPage;

namespace {

// The start-up that libtorch_cuda.so would otherwise do.
void start_allocator(uint64_t capacity) {
  device.capacity = capacity;
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  cca::init(1);
  c10::cuda::detail::init_p2p_access_cache(1);
}

cudaStream_t new_stream() {
  cudaStream_t stream;
  cudaStreamCreateWithPriority(&stream, 0, 0);
  return stream;
}

class Replayer {
 public:
  Replayer(const Trace& trace, uint64_t capacity) : trace_(trace), pointers_(trace.slots) {
    start_allocator(capacity);
    streams_.push_back(c10::cuda::getDefaultCUDAStream(0));
    while (streams_.size() < trace.streams) streams_.push_back(c10::cuda::getStreamFromExternal(new_stream(), 0));
    for (auto& stream : streams_) handles_.push_back(stream.stream());
  }

  // Returns the row that ran out of memory, or null.
  const Row* play() {
    for (const Row& row : trace_.rows) {
      device.next_row();
      void*& pointer = pointers_[row.slot];
      switch (row.action) {
        case Action::Alloc:
          try {
            pointer = cca::raw_alloc_with_stream(row.size, handles_[row.stream]);
          } catch (const c10::OutOfMemoryError&) {
            return &row;
          }
          break;
        case Action::Free:
          cca::raw_delete(pointer);
          break;
        case Action::Record: {
          c10::DataPtr borrowed(pointer, pointer, cca::get()->raw_deleter(), {c10::kCUDA, 0});
          cca::recordStream(borrowed, streams_[row.stream]);
          borrowed.release_context();
          break;
        }
        case Action::Step:
          device.complete_events();
      }
    }
    return nullptr;
  }

  // Frees what a complete replay left live. The cache stays.
  void rewind() {
    for (uint32_t slot : trace_.never_freed) cca::raw_delete(pointers_[slot]);
    device.complete_events();
  }

 private:
  const Trace& trace_;
  std::vector<void*> pointers_;
  std::vector<c10::cuda::CUDAStream> streams_;
  std::vector<cudaStream_t> handles_;
};

// The allocator is a process-wide singleton, so each measurement gets a process of its own.
template <class Measure>
auto in_fresh_process(Measure measure) {
  using Result = decltype(measure());
  void* shared = mmap(nullptr, sizeof(Result), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pid_t child = shared == MAP_FAILED ? -1 : fork();
  if (child == 0) try {
    new (shared) Result(measure());
    _exit(0);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    _exit(1);
  }
  int status;
  if (child < 0 || waitpid(child, &status, 0) < 0 || status) throw std::runtime_error("the replay failed");
  Result result = *static_cast<Result*>(shared);
  munmap(shared, sizeof(Result));
  return result;
}

// One replay, starting with an empty cache.
struct Cold {
  standin::Device device;
  uint64_t failed_request;  // 0 if the trace completed
  int64_t flushes, peak_allocated, peak_active, requested, active;
};

Cold cold_replay(const Trace& trace, uint64_t capacity) {
  return in_fresh_process([&] {
    const Row* failed = Replayer(trace, capacity).play();
    auto stats = cca::getDeviceStats(0);
    if (uint64_t(stats.reserved_bytes[0].current) != device.used)
      throw std::runtime_error("PyTorch and the stand-in disagree on reserved bytes");
    return Cold{device, failed ? failed->size : 0, stats.num_alloc_retries,
                stats.allocated_bytes[0].peak, stats.active_bytes[0].peak,
                stats.requested_bytes[0].current, stats.active_bytes[0].current};
  });
}

struct Warm {
  double min, p25, median, p75;  // ns per operation
  uint64_t repeats, driver_allocs;
};

// CPU time, by default of this thread: leaves out time spent waiting for a core.
double cpu_ns(clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

Warm warm_replays(const Trace& trace, uint64_t capacity) {
  return in_fresh_process([&] {
    // glibc skips atomic instructions in locks until a second thread has existed.
    // A real CUDA process always has one.
    std::thread([] {}).join();
    Replayer replayer(trace, capacity);
    auto timed_replay = [&] {
      double start = cpu_ns();
      if (replayer.play()) throw std::runtime_error("out of memory in a warm repeat");
      double elapsed = cpu_ns() - start;
      replayer.rewind();
      return elapsed / trace.ops;
    };
    timed_replay();
    timed_replay();
    uint64_t allocs_before = device.allocs();
    std::vector<double> ns;
    for (double end = cpu_ns() + 0.5e9; ns.size() < 9 || cpu_ns() < end;) ns.push_back(timed_replay());
    std::sort(ns.begin(), ns.end());
    size_t n = ns.size();
    return Warm{ns[0], ns[n / 4], ns[n / 2], ns[n * 3 / 4], n, device.allocs() - allocs_before};
  });
}

using Clock = std::chrono::steady_clock;

// Replays the allocations and frees on one stream until the deadline. Returns how many it made.
uint64_t replay_until(const Trace& trace, cudaStream_t stream, Clock::time_point deadline) {
  std::vector<void*> pointers(trace.slots);
  uint64_t allocs = 0;
  do {
    for (const Row& row : trace.rows) {
      if (row.action == Action::Alloc) pointers[row.slot] = cca::raw_alloc_with_stream(row.size, stream), ++allocs;
      if (row.action == Action::Free) cca::raw_delete(pointers[row.slot]);
    }
    for (uint32_t slot : trace.never_freed) cca::raw_delete(pointers[slot]);
  } while (Clock::now() < deadline);
  return 2 * allocs;
}

struct Contended {
  double wall, cpu;  // ns per operation, over all threads
};

// The method of devheap-bench's `threads`: medians of nine rounds of 100 ms, after two to warm up.
Contended threaded_replays(const Trace& trace, uint64_t capacity, size_t threads) {
  return in_fresh_process([&] {
    start_allocator(capacity);
    std::vector<cudaStream_t> streams(threads);
    std::generate(streams.begin(), streams.end(), new_stream);
    std::vector<double> wall, cpu;
    for (int round = -2; round < 9; ++round) {
      auto start = Clock::now(), deadline = start + std::chrono::milliseconds(100);
      double cpu_start = cpu_ns(CLOCK_PROCESS_CPUTIME_ID), ops = 0;
      std::vector<std::future<uint64_t>> workers;
      for (cudaStream_t stream : streams)
        workers.push_back(std::async(std::launch::async, replay_until, std::cref(trace), stream, deadline));
      for (auto& worker : workers) ops += worker.get();
      if (round < 0) continue;
      wall.push_back(std::chrono::duration<double, std::nano>(Clock::now() - start).count() / ops);
      cpu.push_back((cpu_ns(CLOCK_PROCESS_CPUTIME_ID) - cpu_start) / ops);
    }
    std::sort(wall.begin(), wall.end());
    std::sort(cpu.begin(), cpu.end());
    return Contended{wall[wall.size() / 2], cpu[cpu.size() / 2]};
  });
}

// Bisects to 0.2% or one page. Success is not monotonic in capacity, so the result is a
// capacity that works just above one that fails; a smaller one that works may exist.
uint64_t min_capacity(const Trace& trace, uint64_t peak_reserved) {
  uint64_t fails = (trace.peak_live - 1) / kPage, works = peak_reserved / kPage;
  while (works - fails > std::max<uint64_t>(1, works / 500)) {
    uint64_t middle = (fails + works) / 2;
    (cold_replay(trace, middle * kPage).failed_request ? fails : works) = middle;
  }
  return works * kPage;
}

}  // namespace

int main(int argc, char** argv) try {
  bool search = false, timed = true;
  uint64_t capacity = device.capacity, threads = 0;
  std::vector<std::string> paths;
  for (int i = 1; i < argc; ++i) {
    std::string arg = argv[i];
    if (arg == "--min-capacity") search = true;
    else if (arg == "--no-timing") timed = false;
    else if (arg.starts_with("--capacity=")) capacity = parse_number(arg.substr(11));
    else if (arg.starts_with("--threads=")) threads = parse_number(arg.substr(10));
    else if (arg.starts_with("-")) throw std::runtime_error("unknown option " + arg);
    else paths.push_back(arg);
  }
  if (paths.size() != 1) throw std::runtime_error("expected one trace file");
  Trace trace = read_trace(paths[0]);
  FLAGS_caffe2_log_level = 2;  // errors only: PyTorch warns on every failed mapping

  std::ostringstream json;
  json << std::fixed << std::setprecision(1) << std::boolalpha;
  auto put = [&](const char* key, auto value) { json << (json.tellp() ? ",\"" : "{\"") << key << "\":" << value; };
  const char* conf = getenv("PYTORCH_CUDA_ALLOC_CONF");
  put("trace", std::quoted(std::filesystem::path(paths[0]).filename().string()));
  put("torch", std::quoted(PEER_TORCH_VERSION));
  put("conf", std::quoted(conf ? conf : ""));
  put("ops", trace.ops);
  put("peak_live_bytes", trace.peak_live);

  Cold cold = cold_replay(trace, capacity);
  put("oom", cold.failed_request != 0);
  put("peak_allocated_bytes", cold.peak_allocated);
  put("peak_active_bytes", cold.peak_active);
  put("peak_reserved_bytes", cold.device.peak);
  put("driver_calls", cold.device.calls());
  auto put_tally = [&](std::string call, standin::Tally tally) {
    put((call + "_calls").c_str(), tally.calls);
    put((call + "_bytes").c_str(), tally.bytes);
  };
  put_tally("create", cold.device.create);
  put_tally("map", cold.device.map);
  put_tally("set_access", cold.device.set_access);
  put_tally("unmap", cold.device.unmap);
  put_tally("release", cold.device.release);
  put_tally("allocate_segment", cold.device.allocate_segment);
  put_tally("release_segment", cold.device.release_segment);
  put("remapped_bytes", cold.device.remapped());
  put("flushes", cold.flushes);
  if (cold.failed_request) {
    put("oom_request", cold.failed_request);
    put("oom_live", cold.requested);
    put("oom_active", cold.active);
    put("oom_reserved", cold.device.used);
  }
  if (timed && !cold.failed_request) {
    Warm warm = warm_replays(trace, capacity);
    put("ns_per_op", warm.median);
    put("ns_per_op_min", warm.min);
    put("ns_per_op_p25", warm.p25);
    put("ns_per_op_p75", warm.p75);
    put("warm_repeats", warm.repeats);
    put("warm_driver_allocs", warm.driver_allocs);
  }
  if (threads) {
    Contended contended = threaded_replays(trace, capacity, threads);
    put("wall_ns_per_op", contended.wall);
    put("cpu_ns_per_op", contended.cpu);
  }
  if (search && !cold.failed_request) {
    uint64_t smallest = min_capacity(trace, cold.device.peak);
    Cold tight = cold_replay(trace, smallest);
    if (tight.failed_request) throw std::runtime_error("out of memory at the peak reserved size");
    put("min_capacity_bytes", smallest);
    put("min_capacity_flushes", tight.flushes);
    put("min_capacity_driver_calls", tight.device.calls());
    put("min_capacity_remapped_bytes", tight.device.remapped());
  }
  std::cout << json.str() << "}\n";
} catch (const std::exception& error) {
  std::cerr << "torch-peer: " << error.what() << '\n';
  return 1;
}
