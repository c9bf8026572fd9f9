// A stand-in for the CUDA runtime, the driver's virtual memory calls and NVML.
// It hands out addresses with nothing behind them and counts bytes. Only what a caching
// allocator needs is here: any other call ends the process with an error.
// It has no lock: PyTorch holds its own around the calls that change anything.
#include "standin.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string_view>
#include <unordered_map>
#include <utility>

standin::Device standin::device;
using standin::device;
using standin::kPage;
using standin::Tally;

// Events on one stream complete in order, so a stream only counts them.
struct CUstream_st {
  uint64_t recorded = 0, synchronised = 0;
};
struct CUevent_st {
  CUstream_st* stream = nullptr;
  uint64_t number = 0, due = 0;
};

namespace {

uint64_t next_address = 1ull << 44;
uint64_t next_handle = 1;
std::unordered_map<uint64_t, uint64_t> physical;  // cudaMalloc address or cuMemCreate handle -> bytes
std::map<uint64_t, uint64_t> mappings;            // cuMemMap address -> bytes
CUstream_st default_stream;
cudaError_t last_error = cudaSuccess;

[[noreturn]] void die(const char* why) {
  fprintf(stderr, "stand-in CUDA: %s\n", why);
  abort();
}

uint64_t whole_pages(uint64_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

uint64_t take_addresses(uint64_t bytes) {
  return std::exchange(next_address, next_address + whole_pages(bytes));
}

bool take_physical(uint64_t key, uint64_t bytes, Tally& tally) {
  bytes = whole_pages(bytes);
  if (bytes > device.capacity - device.used) return false;
  physical[key] = bytes;
  device.used += bytes;
  device.peak = std::max(device.peak, device.used);
  tally.add(bytes);
  return true;
}

void return_physical(uint64_t key, Tally& tally) {
  auto entry = physical.extract(key);
  if (!entry) die("release of memory that is not allocated");
  device.used -= entry.mapped();
  tally.add(entry.mapped());
}

// One call may cover many mappings, and a driver charges for each.
void count_mappings(uint64_t address, uint64_t bytes, Tally& tally) {
  for (uint64_t end = address + bytes; address < end;) {
    auto mapping = mappings.find(address);
    if (mapping == mappings.end() || mapping->second > end - address) die("a range is not whole mappings");
    tally.add(mapping->second);
    address += mapping->second;
  }
}

CUstream_st* resolve(cudaStream_t s) { return s && s != cudaStreamLegacy ? s : &default_stream; }

// Driver calls, reached through cudaGetDriverEntryPointByVersion.

CUresult succeed() { return CUDA_SUCCESS; }
CUresult unsupported() { die("unsupported driver call"); }

template <class T, T value>
CUresult answer(T* out) {
  *out = value;
  return CUDA_SUCCESS;
}

CUresult error_string(CUresult, const char** text) {
  *text = "stand-in driver error";
  return CUDA_SUCCESS;
}

CUresult address_reserve(CUdeviceptr* address, size_t bytes) {
  *address = take_addresses(bytes);
  return CUDA_SUCCESS;
}

CUresult mem_create(CUmemGenericAllocationHandle* handle, size_t bytes) {
  if (bytes % kPage) return CUDA_ERROR_INVALID_VALUE;
  if (!take_physical(next_handle, bytes, device.create)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = next_handle++;
  return CUDA_SUCCESS;
}

CUresult mem_map(CUdeviceptr address, size_t bytes) {
  if (address % kPage || bytes % kPage) return CUDA_ERROR_INVALID_VALUE;
  if (!mappings.emplace(address, bytes).second) die("an address is mapped twice");
  device.map.add(bytes);
  return CUDA_SUCCESS;
}

CUresult mem_set_access(CUdeviceptr address, size_t bytes) {
  count_mappings(address, bytes, device.set_access);
  return CUDA_SUCCESS;
}

CUresult mem_unmap(CUdeviceptr address, size_t bytes) {
  count_mappings(address, bytes, device.unmap);
  mappings.erase(mappings.lower_bound(address), mappings.lower_bound(address + bytes));
  return CUDA_SUCCESS;
}

CUresult mem_release(CUmemGenericAllocationHandle handle) {
  return_physical(handle, device.release);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  // Trailing arguments that a function does not declare are ignored, as the x86-64 ABI allows.
  static const std::map<std::string_view, void*> calls = {
      {"cuDeviceGet", (void*)answer<int, 0>},
      {"cuDeviceGetAttribute", (void*)answer<int, 0>},
      {"cuGetErrorString", (void*)error_string},
      {"cuLogsRegisterCallback", (void*)succeed},
      {"cuLogsUnregisterCallback", (void*)succeed},
      {"cuMemGetAllocationGranularity", (void*)answer<size_t, kPage>},
      {"cuMemAddressReserve", (void*)address_reserve},
      {"cuMemAddressFree", (void*)succeed},
      {"cuMemCreate", (void*)mem_create},
      {"cuMemRelease", (void*)mem_release},
      {"cuMemMap", (void*)mem_map},
      {"cuMemUnmap", (void*)mem_unmap},
      {"cuMemSetAccess", (void*)mem_set_access},
  };
  auto call = calls.find(name);
  *function = call == calls.end() ? (void*)unsupported : call->second;
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (!take_physical(next_address, bytes, device.allocate_segment)) return last_error = cudaErrorMemoryAllocation;
  *pointer = (void*)take_addresses(bytes);
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  if (pointer) return_physical((uint64_t)pointer, device.release_segment);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = device.capacity - device.used;
  *total = device.capacity;
  return cudaSuccess;
}

// Streams and events.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = new CUstream_st;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -1;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  resolve(stream)->synchronised = resolve(stream)->recorded;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() {
  device.complete_events();
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st{&default_stream};
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {resolve(stream), ++resolve(stream)->recorded, device.clock + standin::kEventRows + 1};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  bool done = device.clock >= event->due || event->number <= event->stream->synchronised;
  return done ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  event->stream->synchronised = std::max(event->stream->synchronised, event->number);
  return cudaSuccess;
}

// The one device, and errors.

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->totalGlobalMem = device.capacity;
  properties->major = 8;
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t) { return "standInError"; }
const char* cudaGetErrorString(cudaError_t) { return "stand-in runtime error"; }

// NVML, which PyTorch asks for the process list in its out-of-memory message.

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) { return *count = 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return unsupported(); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return unsupported(); }
int nvmlDeviceGetGpuFabricInfoV() { return unsupported(); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = CUDA_VERSION, 0; }

}  // extern "C"
