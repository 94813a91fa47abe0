// Device memory is lazily mapped host memory, so a tensor costs nothing until something writes to
// it.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "sim.h"

// cudaMallocAsync's pool. It keeps what is freed, until it is trimmed or the card is full.
struct CUmemPoolHandle_st {
  size_t used, reserved, used_peak, reserved_peak;
};

namespace sim {

constexpr size_t MIB = 1 << 20, PAGE = 4096, GRANULE = 2 * MIB;
constexpr size_t DRIVER_BYTES = 128 * MIB, CONTEXT_BYTES = 600 * MIB;  // as in the fake NVML
constexpr double BUS_BYTES_PER_S = 25e9, CARD_BYTES_PER_S = 1e12;
constexpr size_t STAGING_BYTES =
    2 * MIB;  // a larger pageable upload waits: tests/recorded/waits.tsv

enum Kind { DEVICE, POOLED, RESERVED_RANGE, PINNED };
struct Block {
  size_t size;
  Kind kind;
  int card, ordinal;
};

static auto& blocks = *new std::map<const char*, Block>;
static size_t live[CARDS];
static CUmemPoolHandle_st pools[CARDS];

size_t total_bytes() { return setting("SIMCUDA_MEMORY_MIB", 8192) * MIB - DRIVER_BYTES; }
static size_t free_bytes() { return total_bytes() - CONTEXT_BYTES - live[card()]; }
static size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static const Block* find(const void* pointer) {
  auto next = blocks.upper_bound((const char*)pointer);
  if (next == blocks.begin()) return nullptr;
  auto& [start, block] = *--next;
  return pointer < start + block.size ? &block : nullptr;
}

static bool on_device(const void* pointer) {
  return find(pointer) && find(pointer)->kind != PINNED;
}

static cudaError_t take(size_t size) {
  if (size > free_bytes()) return cudaErrorMemoryAllocation;
  live[card()] += size;
  counters.mallocs++;
  return cudaSuccess;
}

static void* map(size_t size, Kind kind) {
  size = std::max<size_t>(size, 1);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    perror("simcuda: mmap");
    abort();
  }
  blocks[(char*)start] = {size, kind, card(), ordinal()};
  return start;
}

static cudaError_t check_allocated(void* start, Kind kind) {
  auto found = blocks.find((char*)start);
  return found != blocks.end() && found->second.kind == kind ? cudaSuccess : cudaErrorInvalidValue;
}

static Block unmap(void* start) {
  Block block = blocks.extract((char*)start).mapped();
  munmap(start, block.size);
  return block;
}

static void trim(CUmemPoolHandle_st& pool) {
  live[&pool - pools] -= pool.reserved - pool.used;
  pool.reserved = pool.used;
}

// Zeroes device memory by handing its whole pages back.
static void clear(char* start, size_t size) {
  char* first = (char*)rounded((size_t)start, PAGE);
  char* last = (char*)((size_t)(start + size) / PAGE * PAGE);
  if (size < MIB) {
    memset(start, 0, size);
    return;
  }
  memset(start, 0, first - start);
  madvise(first, last - first, MADV_DONTNEED);
  memset(last, 0, start + size - last);
}

// Whether large device memory was never written, and so is all zeros. It assumes no swap.
static bool untouched(const char* start, size_t size) {
  if (size < MIB) return false;
  size_t offset = (size_t)start % PAGE;
  std::vector<unsigned char> resident(rounded(offset + size, PAGE) / PAGE);
  return !mincore((void*)(start - offset), offset + size, resident.data()) &&
         std::ranges::none_of(resident, [](unsigned char page) { return page & 1; });
}

// The bytes move at once; only the time is queued. Who waits follows "API synchronization
// behavior".
static cudaError_t copy(Lock& lock, void* to, const void* from, size_t size, cudaStream_t stream,
                        bool async) {
  bool up = on_device(to), down = on_device(from), inside = up && down;
  bool pageable = !find(to) || !find(from);
  if (up && !down) counters.h2d_bytes += size;
  if (down && !up) counters.d2h_bytes += size;
  auto move = [=] {
    if (inside && untouched((char*)from, size))
      clear((char*)to, size);
    else
      memmove(to, from, size);
  };
  TRY(enqueue(lock, stream, size / (inside ? CARD_BYTES_PER_S : BUS_BYTES_PER_S), inside, move));
  bool waits = !inside && (!async || (pageable && (down || size > STAGING_BYTES)));
  return waits ? wait_for_stream(lock, stream, "a copy") : cudaSuccess;
}

}  // namespace sim
using namespace sim;

API double sim_live_bytes(int index) { return live[index]; }

API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  ENTER_UNSAFE;
  *free = free_bytes();
  *total = total_bytes();
  return cudaSuccess;
}

API cudaError_t cudaMalloc(void** pointer, size_t size) {
  ENTER_UNSAFE;
  TRY(take(size));
  *pointer = size ? map(size, DEVICE) : nullptr;
  return cudaSuccess;
}

API cudaError_t cudaFree(void* pointer) {
  ENTER_UNSAFE;
  if (!pointer) return cudaSuccess;
  TRY(check_allocated(pointer, DEVICE));
  wait_for_card(lock);
  Block block = unmap(pointer);
  live[block.card] -= block.size;
  counters.frees++;
  return cudaSuccess;
}

API cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  ENTER_UNSAFE;
  *pointer = map(size, PINNED);
  return cudaSuccess;
}

API cudaError_t cudaFreeHost(void* pointer) {
  ENTER_UNSAFE;
  if (!pointer) return cudaSuccess;
  TRY(check_allocated(pointer, PINNED));
  wait_for_card(lock);
  unmap(pointer);
  return cudaSuccess;
}

API cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  ENTER_UNSAFE;
  blocks[(char*)pointer] = {size, PINNED, card(), ordinal()};
  return cudaSuccess;
}

API cudaError_t cudaHostUnregister(void* pointer) {
  ENTER_UNSAFE;
  blocks.erase((char*)pointer);
  return cudaSuccess;
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* about, const void* pointer) {
  Lock lock(mutex);
  *about = {cudaMemoryTypeUnregistered, -2};
  if (const Block* block = find(pointer)) {
    void* address = const_cast<void*>(pointer);
    bool pinned = block->kind == PINNED;
    *about = {pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice, block->ordinal, address,
              pinned ? address : nullptr};
  }
  return cudaSuccess;
}

// Copies

API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                                cudaStream_t stream) {
  ENTER;
  return copy(lock, to, from, size, stream, true);
}

API cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  ENTER;
  return copy(lock, to, from, size, nullptr, false);
}

API cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                    cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

API cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  ENTER;
  auto fill = [=, lazy = !byte && on_device(to)] {
    if (lazy)
      clear((char*)to, size);
    else
      memset(to, byte, size);
  };
  return enqueue(lock, stream, size / CARD_BYTES_PER_S, true, fill);
}

API cudaError_t cudaMemset(void* to, int byte, size_t size) {
  return cudaMemsetAsync(to, byte, size, nullptr);
}

// PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync

API cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  ENTER_DEVICE(device);
  *pool = &pools[card_of(device)];
  return cudaSuccess;
}

API cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t) {
  ENTER;
  auto& pool = pools[card()];
  if (pool.used + size > pool.reserved) {
    size_t more = rounded(pool.used + size - pool.reserved, 32 * MIB);
    TRY(take(more));
    pool.reserved += more;
  }
  pool.used += size;
  pool.used_peak = std::max(pool.used_peak, pool.used);
  pool.reserved_peak = std::max(pool.reserved_peak, pool.reserved);
  *pointer = map(size, POOLED);
  return cudaSuccess;
}

API cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) {
  ENTER;
  TRY(check_allocated(pointer, POOLED));
  Block block = unmap(pointer);
  pools[block.card].used -= block.size;
  return cudaSuccess;
}

API cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
  Lock lock(mutex);
  trim(*pool);
  return cudaSuccess;
}

API cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  Lock lock(mutex);
  TRY(check_unsafe(__func__));
  size_t& bytes = *(size_t*)value;
  switch (which) {
    case cudaMemPoolAttrUsedMemCurrent:
      bytes = pool->used;
      break;
    case cudaMemPoolAttrUsedMemHigh:
      bytes = pool->used_peak;
      break;
    case cudaMemPoolAttrReservedMemCurrent:
      bytes = pool->reserved;
      break;
    case cudaMemPoolAttrReservedMemHigh:
      bytes = pool->reserved_peak;
      break;
    default:
      return fail(cudaErrorNotSupported);
  }
  return cudaSuccess;
}

API cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void*) {
  Lock lock(mutex);
  if (which == cudaMemPoolAttrUsedMemHigh) pool->used_peak = pool->used;
  if (which == cudaMemPoolAttrReservedMemHigh) pool->reserved_peak = pool->reserved;
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *(size_t*)value = 0;
  return cudaSuccess;
}
API cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) {
  return cudaSuccess;
}

// PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. The whole range is usable from the start.

API CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr,
                                 unsigned long long) {
  Lock lock(mutex);
  *start = (CUdeviceptr)map(size, RESERVED_RANGE);
  return CUDA_SUCCESS;
}

API CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  Lock lock(mutex);
  unmap((void*)start);
  return CUDA_SUCCESS;
}

API CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                         const CUmemAllocationProp*, unsigned long long) {
  Lock lock(mutex);
  if (take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = (CUmemGenericAllocationHandle) new Block{size, DEVICE, card()};
  return CUDA_SUCCESS;
}

API CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock(mutex);
  Block* block = (Block*)handle;
  live[block->card] -= block->size;
  counters.frees++;
  delete block;
  return CUDA_SUCCESS;
}

API CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                           CUmemAllocationGranularity_flags) {
  *size = GRANULE;
  return CUDA_SUCCESS;
}
API CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle,
                      unsigned long long) {
  return CUDA_SUCCESS;
}
API CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}
API CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  clear((char*)start, size);
  return CUDA_SUCCESS;
}
