// Devices, contexts and errors, in the runtime's API and the driver's.
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "sim.h"

namespace sim {

std::mutex& mutex = *new std::mutex;  // state is never destroyed: torch calls in during exit
static std::vector<int>& visible = *new std::vector<int>;  // cards, by ordinal
static bool started, forked, has_context[CARDS];
static thread_local int current;
static thread_local bool bound;  // whether this thread has a current context
static thread_local cudaError_t last_error;

double setting(const char* variable, double otherwise) {
  const char* text = getenv(variable);
  return text ? atof(text) : otherwise;
}

void trace(const char* format, ...) {
  if (!setting("SIMCUDA_TRACE", 0)) return;
  char line[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  fprintf(stderr, "simcuda: %s (%s thread %d)\n", line, gettid() == getpid() ? "main" : "other",
          gettid());
  if (setting("SIMCUDA_TRACE", 0) < 2) return;
  void* frames[12];
  backtrace_symbols_fd(frames, backtrace(frames, 12), STDERR_FILENO);
  raise(SIGURG);  // ignored, unless faulthandler is registered for it: then Python's stack follows
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

int ordinal() { return current; }
int card_of(int device) { return visible[device]; }

// The same UUID as the fake NVML gives card `index`.
static void write_uuid(int index, char* bytes) {
  const unsigned char uuid[16] = {
      0xf0, 0x0d, 0, (unsigned char)index, 0xaa, 0xaa, 0xbb, 0xbb, 0xcc, 0xcc, 0, 0,
      0,    0,    0, (unsigned char)index};
  memcpy(bytes, uuid, 16);
}

// An entry of CUDA_VISIBLE_DEVICES is an index, or the start of a UUID.
static int card_named(const std::string& entry) {
  for (int index = 0; index < CARDS; index++) {
    char uuid[48];
    snprintf(uuid, sizeof uuid, "GPU-%08x-aaaa-bbbb-cccc-%012x", 0xf00d0000u + index, index);
    bool is_uuid = entry.size() >= 12 && std::string(uuid).starts_with(entry);
    if (is_uuid || entry == std::to_string(index)) return index;
  }
  return -1;
}

// The variable is read once, up to its first bad entry. A child forked later cannot use CUDA.
cudaError_t start() {
  if (!started) {
    started = true;
    const char* listed = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream entries(listed ? listed : "0,1");
    for (std::string entry; getline(entries, entry, ',') && card_named(entry) >= 0;)
      visible.push_back(card_named(entry));
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     forked = true;
                     mutex.unlock();
                   });
  }
  if (forked) return cudaErrorInitializationError;
  return visible.empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t check_ordinal(int device) {
  if (cudaError_t error = start()) return error;
  return device < 0 || device >= (int)visible.size() ? cudaErrorInvalidDevice : cudaSuccess;
}

// From now on the fake NVML lists this process on the card, and follows its load and memory.
static void make_context(int index, const char* call) {
  if (has_context[index]) return;
  has_context[index] = true;
  trace("context on card %d, by %s", index, call);
  using Gauge = double (*)(int);
  if (auto attach = (void (*)(int, int, Gauge, Gauge))dlsym(RTLD_DEFAULT, "fake_attach"))
    attach(index, index, sim_busy_seconds, sim_live_bytes);
  // numbers.cpp links to torch, so it cannot be preloaded. By now torch is there.
  const char* numbers = getenv("SIMCUDA_NUMBERS_LIBRARY");
  if (numbers && !dlopen(numbers, RTLD_LAZY)) {
    fprintf(stderr, "simcuda: %s\n", dlerror());
    abort();  // to go on would give stale bytes for results
  }
}

cudaError_t open_context(const char* call) {
  if (cudaError_t error = start()) return error;
  make_context(card(), call);
  bound = true;
  return cudaSuccess;
}

// An A100's limits, so that torch picks its own attention kernels and not cuDNN's.
static cudaDeviceProp describe(int index) {
  cudaDeviceProp p{};
  strcpy(p.name, "Simulated GPU");
  write_uuid(index, p.uuid.bytes);
  p.pciBusID = 0x1a + index;
  p.totalGlobalMem = total_bytes();
  p.major = 8;
  p.minor = 0;
  p.multiProcessorCount = 108;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = 0x7fffffff;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = p.totalConstMem = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 163 << 10;
  p.sharedMemPerMultiprocessor = 164 << 10;
  p.l2CacheSize = 40 << 20;
  p.memoryBusWidth = 5120;
  p.unifiedAddressing = p.concurrentKernels = p.memoryPoolsSupported = p.cooperativeLaunch = 1;
  return p;
}

// The runtime and the driver number their attributes alike. Those not listed read 0.
static int attribute(int which, int index) {
  cudaDeviceProp p = describe(index);
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
      return p.maxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX:
      return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return p.maxGridSize[1];
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return p.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock:
      return p.regsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMultiProcessorCount:
      return p.multiProcessorCount;
    case cudaDevAttrWarpSize:
      return p.warpSize;
    case cudaDevAttrComputeCapabilityMajor:
      return p.major;
    case cudaDevAttrGlobalMemoryBusWidth:
      return p.memoryBusWidth;
    case cudaDevAttrPciBusId:
      return p.pciBusID;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      return CLOCK_HZ / 1e3;
    case cudaDevAttrMemoryPoolsSupported:
      return 1;
    default:
      return 0;
  }
}

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace sim
using namespace sim;

// As ENTER_DEVICE, in the driver's API, which does not start by itself.
#define ENTER_DRIVER(device)                       \
  Lock lock(mutex);                                \
  if (!started) return CUDA_ERROR_NOT_INITIALIZED; \
  if (cudaError_t error = check_ordinal(device)) return (CUresult)error

API int sim_has_context(int index) { return has_context[index]; }

API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
API cudaError_t cudaPeekAtLastError() { return last_error; }
API cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
API cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

API cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  ENTER_DEVICE(0);
  *count = visible.size();
  return cudaSuccess;
}

API cudaError_t cudaGetDevice(int* device) {
  ENTER_DEVICE(0);
  *device = current;
  return cudaSuccess;
}

// Since CUDA 12 this makes the context at once.
API cudaError_t cudaSetDevice(int device) {
  ENTER_DEVICE(device);
  current = device;
  return open_context(__func__);
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  ENTER_DEVICE(device);
  *properties = describe(visible[device]);
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  ENTER_DEVICE(device);
  *value = attribute(which, visible[device]);
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  ENTER_DEVICE(device);
  snprintf(text, size, "0000:%02X:00.0", 0x1a + visible[device]);
  return cudaSuccess;
}

API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

// torch insists on finding every driver call that it might make.
API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                 unsigned long long,
                                                 cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)unsupported;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver's API. A CUdevice is an ordinal, and its CUcontext is the ordinal plus one.
API CUresult cuInit(unsigned) {
  Lock lock(mutex);
  return (CUresult)start();
}

API CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}
API CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "simcuda error";
  return CUDA_SUCCESS;
}

// NVIDIA's own libraries (NVRTC, CUPTI) ask for private tables, and do without if refused.
API CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

API CUresult cuDeviceGetCount(int* count) {
  ENTER_DRIVER(0);
  *count = visible.size();
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGet(CUdevice* device, int number) {
  ENTER_DRIVER(number);
  *device = number;
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  ENTER_DRIVER(device);
  write_uuid(visible[device], uuid->bytes);
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  ENTER_DRIVER(device);
  *value = attribute(which, visible[device]);
  return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  ENTER_DRIVER(device);
  *flags = 0;
  *active = has_context[visible[device]];
  return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER_DRIVER(device);
  make_context(visible[device], __func__);
  *context = (CUcontext)(size_t)(device + 1);
  return CUDA_SUCCESS;
}

API CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)(size_t)(bound ? current + 1 : 0);
  return CUDA_SUCCESS;
}

API CUresult cuCtxSetCurrent(CUcontext context) {
  bound = context;
  current = context ? (size_t)context - 1 : 0;
  return CUDA_SUCCESS;
}

API CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current;
  return bound ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
