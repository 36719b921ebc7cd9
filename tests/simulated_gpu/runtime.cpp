// A stand-in for libcudart and libcuda. Device memory is host memory, and a launched kernel does nothing.
// torch's own allocators, streams, events, generators and graphs run on it unchanged.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <vector>

extern "C" { void (*simulated_on_wait)(const char* kind); }

namespace {

// Read at each use, so that a process forked before it touches CUDA can have a GPU of its own.
int capability() { return atoi(getenv("SIMULATED_GPU_CAPABILITY")); }
int gpu_count() { return atoi(getenv("SIMULATED_GPU_COUNT")); }
int driver_version() { return atoi(getenv("SIMULATED_GPU_DRIVER")); }
size_t total_memory() { return atol(getenv("SIMULATED_GPU_MEMORY_MIB")) << 20; }
int shared_memory() { return atoi(getenv("SIMULATED_GPU_SHARED_MEMORY_KIB")) << 10; }

using Regions = std::map<char*, size_t>;
struct Copy { long number; cudaStream_t stream; char* host; std::vector<char> bytes; bool to_host; };
struct Event { long last_copy; cudaStream_t stream; double milliseconds; };

// Never destroyed, since torch frees memory at exit.
auto& mutex = *new std::recursive_mutex;
auto &device_memory = *new Regions, &pinned_memory = *new Regions;
auto& copies_in_flight = *new std::list<Copy>;
pid_t owner;
size_t used_memory;
long copy_count, stream_count, capture_count;
cudaStream_t capturing;
thread_local int current_device;
thread_local cudaError_t last_error;

cudaError_t fail(cudaError_t error, const char* reason = nullptr) {
  if (reason) fprintf(stderr, "Simulated GPU: %s\n", reason);
  return last_error = error;
}

#define ENTER                                                                                    \
  if (!owner) owner = getpid();                                                                  \
  if (owner != getpid()) return fail(cudaErrorInitializationError, "CUDA used in a forked child"); \
  std::lock_guard<std::recursive_mutex> held(mutex)

bool contains(Regions& regions, const void* pointer) {
  auto after = regions.upper_bound((char*)pointer);
  if (after == regions.begin()) return false;
  auto [start, size] = *--after;
  return (char*)pointer < start + size;
}

// Pages cost nothing until they are written. As with CUDA, a forked child does not get them.
void* allocate(Regions& regions, size_t size) {
  void* start = mmap(0, size ? size : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(start, size, MADV_DONTFORK);
  regions[(char*)start] = size;
  return start;
}

size_t release(Regions& regions, void* start) {
  size_t size = regions[(char*)start];
  munmap(start, size);
  regions.erase((char*)start);
  return size;
}

// A copy to pinned memory arrives only when the host waits for it. One from pinned memory must find it unchanged.
template <typename Predicate>
cudaError_t finish_copies(Predicate is_due) {
  ENTER;
  bool overwritten = false;
  copies_in_flight.remove_if([&](Copy& copy) {
    if (!is_due(copy)) return false;
    if (copy.to_host) memcpy(copy.host, copy.bytes.data(), copy.bytes.size());
    overwritten |= memcmp(copy.host, copy.bytes.data(), copy.bytes.size()) != 0;
    return true;
  });
  return overwritten ? fail(cudaErrorIllegalState, "pinned memory changed while it was being copied") : cudaSuccess;
}

template <typename Predicate>
cudaError_t wait_for(const char* kind, Predicate is_due) {
  if (capturing) return fail(cudaErrorStreamCaptureUnsupported);
  if (simulated_on_wait && owner == getpid()) simulated_on_wait(kind);
  return finish_copies(is_due);
}

bool precedes(Copy& copy, cudaEvent_t event) {
  return copy.stream == ((Event*)event)->stream && copy.number <= ((Event*)event)->last_copy;
}

}  // namespace

extern "C" {

int simulated_is_device_memory(void* pointer) {
  std::lock_guard<std::recursive_mutex> held(mutex);
  return contains(device_memory, pointer);
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  ENTER;
  if (driver_version() / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
  *count = gpu_count();
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  ENTER;
  if (device >= gpu_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, getenv("SIMULATED_GPU"));
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  properties->totalGlobalMem = total_memory();
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = shared_memory();
  properties->sharedMemPerBlock = 48 << 10;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetDevice(int* device) { ENTER; *device = current_device; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { *version = driver_version(); return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { *value = 1; return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { *can = 0; return cudaSuccess; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNotSupported, "a native kernel was launched, which aten.py should replace");
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_memory();
  *free = *total - used_memory;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** pointer, size_t size) {
  ENTER;
  if (used_memory + size > total_memory()) return fail(cudaErrorMemoryAllocation);
  used_memory += size;
  *pointer = allocate(device_memory, size);
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) { ENTER; used_memory -= release(device_memory, pointer); return cudaSuccess; }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  ENTER;
  *pointer = allocate(pinned_memory, size);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) {
  ENTER;
  cudaError_t error = finish_copies([](Copy&) { return true; });
  release(pinned_memory, pointer);
  return error;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  ENTER;
  *attributes = {};
  attributes->device = current_device;
  if (contains(pinned_memory, pointer)) attributes->type = cudaMemoryTypeHost;
  if (contains(device_memory, pointer)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  ENTER;
  bool to_host = contains(pinned_memory, to);
  // A stream keeps its own order: it reads what an earlier copy of its own is still writing.
  for (auto copy = copies_in_flight.rbegin(); !to_host && copy != copies_in_flight.rend(); ++copy) {
    if (copy->to_host && copy->stream == stream && copy->host == from && copy->bytes.size() == size) {
      memmove(to, copy->bytes.data(), size);
      return cudaSuccess;
    }
  }
  if (to_host || contains(pinned_memory, from)) {
    std::vector<char> bytes((char*)from, (char*)from + size);
    copies_in_flight.push_back({++copy_count, stream, (char*)(to_host ? to : from), std::move(bytes), to_host});
  }
  to_host ? memset(to, 0xFF, size) : memmove(to, from, size);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) { memset(to, value, size); return cudaSuccess; }

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  ENTER;
  *stream = (cudaStream_t)(++stream_count * 16);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* low, int* high) { *low = 0; *high = -3; return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { ENTER; return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return finish_copies([&](Copy& c) { return c.stream == stream; }); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for("stream", [&](Copy& copy) { return copy.stream == stream; });
}
cudaError_t cudaDeviceSynchronize() { return wait_for("device", [](Copy&) { return true; }); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_for("event", [&](Copy& copy) { return precedes(copy, event); });
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { ENTER; *event = (cudaEvent_t) new Event{}; return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { ENTER; delete (Event*)event; return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ENTER;
  std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
  *(Event*)event = {copy_count, stream, now.count()};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER;
  for (Copy& copy : copies_in_flight) {
    if (precedes(copy, event)) return fail(cudaErrorNotReady);
  }
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = ((Event*)end)->milliseconds - ((Event*)start)->milliseconds;
  return cudaSuccess;
}

// Graphs. aten.py records and replays the work itself.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capturing = stream;
  capture_count++;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing = nullptr;
  *graph = (cudaGraph_t)capture_count;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = capturing && capturing == stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* count) {
  if (id) *id = capture_count;
  if (graph) *graph = (cudaGraph_t)capture_count;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  *ready = (cudaGraphExec_t)graph;
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { *count = 1; return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { ENTER; return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { ENTER; return cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { ENTER; return cudaSuccess; }

// The driver: devices and contexts

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (!*function) *function = (void*)+[]() { return CUDA_ERROR_NOT_SUPPORTED; };
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { *version = driver_version(); return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = gpu_count(); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = index; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { *flags = 0; *active = 1; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = (CUcontext)8; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { *device = current_device; return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { *value = 0; return CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { *text = "refused by the simulated GPU"; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = shared_memory(); break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: *value = 0; break;
    default: *value = 65536;
  }
  return CUDA_SUCCESS;
}

// The driver: virtual memory, for torch's expandable segments. A handle is its allocation's size.

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
  std::lock_guard<std::recursive_mutex> held(mutex);
  *start = (CUdeviceptr)allocate(device_memory, size);
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  std::lock_guard<std::recursive_mutex> held(mutex);
  release(device_memory, (void*)start);
  return CUDA_SUCCESS;
}
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *size = 2 << 20;
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*, unsigned long long) {
  if (used_memory + size > total_memory()) return CUDA_ERROR_OUT_OF_MEMORY;
  used_memory += size;
  *handle = size;
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { used_memory -= handle; return CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) { return CUDA_SUCCESS; }
CUresult cuMemUnmap(CUdeviceptr start, size_t size) { madvise((void*)start, size, MADV_DONTNEED); return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

// The driver: enough for Triton to load and launch what it compiled, within the limits that cuda.h states.

CUresult cuModuleLoadData(CUmodule* module, const void*) { *module = (CUmodule)8; return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { *function = (CUfunction)8; return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig*) { *count = 1; return CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* address, CUpointer_attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)address = pointer;
  return simulated_is_device_memory((void*)pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction, void**, void**) {
  bool fits = launch->gridDimY <= 65535 && launch->gridDimZ <= 65535 && launch->blockDimX <= 1024;
  return fits && launch->sharedMemBytes <= (unsigned)shared_memory() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  size_t row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2);
  bool valid = capability() >= 90 && (size_t)map % 64 == 0 && (size_t)base % 16 == 0;
  valid &= row_bytes % 16 == 0 && (!swizzle || row_bytes <= (16u << swizzle));
  for (unsigned axis = 0; axis < rank; axis++) {
    valid &= shape[axis] && box[axis] && box[axis] <= 256 && (axis + 1 == rank || strides[axis] % 16 == 0);
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
