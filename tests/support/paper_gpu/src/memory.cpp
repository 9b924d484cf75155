// Allocations and copies. A card's memory is host memory that is reserved and mostly never touched.
#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "gpu.h"
using namespace paper;

constexpr int PINNED = -1;
constexpr int64_t SHORTEST_COPY_NS = 1500;
// An upload from pageable memory of up to this size does not hold the host up.
constexpr size_t STAGING_BYTES = 64 << 10;

struct Block {
  size_t bytes;
  int device;
};  // Or PINNED.
static auto& blocks = *new std::map<uintptr_t, Block>;

// A block takes in the address just past its end, so that an empty one has an address too.
static const Block* block_of(const void* pointer) {
  std::lock_guard guard(lock);
  auto found = blocks.upper_bound(uintptr_t(pointer));
  if (found == blocks.begin()) return nullptr;
  auto& [start, block] = *--found;
  return uintptr_t(pointer) <= start + block.bytes ? &block : nullptr;
}

bool paper::is_allocated(const void* pointer) { return block_of(pointer); }
static bool is_on_card(const Block* block) { return block && block->device != PINNED; }

static void* reserve(size_t bytes, int owner) {
  void* memory = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard guard(lock);
  blocks[uintptr_t(memory)] = {bytes, owner};
  return memory;
}

static cudaError_t release(void* pointer) {
  wait_for_device();
  std::lock_guard guard(lock);
  if (auto found = blocks.extract(uintptr_t(pointer))) {
    const Block& block = found.mapped();
    if (is_on_card(&block)) take_memory(block.device, -int64_t(block.bytes));
    munmap(pointer, block.bytes + 1);
  }
  return cudaSuccess;
}

API cudaError_t cudaMalloc(void** out, size_t bytes) {
  TRACE(cudaMalloc_v3020);
  if (int microseconds = setting("PAPER_GPU_MALLOC_US", 0, 0)) usleep(microseconds);
  if (!take_memory(device, bytes)) return fail(cudaErrorMemoryAllocation);
  *out = reserve(bytes, device);
  return cudaSuccess;
}

API cudaError_t cudaFree(void* pointer) {
  TRACE(cudaFree_v3020);
  return release(pointer);
}

API cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  TRACE(cudaHostAlloc_v3020);
  need_context(device);
  *out = reserve(bytes, PINNED);
  return cudaSuccess;
}

API cudaError_t cudaFreeHost(void* pointer) {
  TRACE(cudaFreeHost_v3020);
  return release(pointer);
}

API cudaError_t cudaHostRegister(void*, size_t, unsigned) {
  need_context(device);
  return cudaSuccess;
}

API cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }

API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  need_context(device);
  int card = devices()[device];
  *total = capacity(card);
  *free = std::max<int64_t>(0, capacity(card) - used(card));
  return cudaSuccess;
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  const Block* block = block_of(pointer);
  *out = {};
  out->type = is_on_card(block) ? cudaMemoryTypeDevice : block ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  out->device = is_on_card(block) ? block->device : device;
  out->devicePointer = out->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

// The driver's virtual memory, for `expandable_segments`. Its status codes are the runtime's.

API int cuMemAddressReserve(void** out, size_t bytes) {
  *out = reserve(bytes, device);
  return cudaSuccess;
}

API int cuMemGetAllocationGranularity(size_t* bytes) {
  *bytes = 2 * MIB;
  return cudaSuccess;
}

API int cuMemCreate(Block** out, size_t bytes) {
  if (!take_memory(device, bytes)) return cudaErrorMemoryAllocation;
  *out = new Block{bytes, device};
  return cudaSuccess;
}

API int cuMemRelease(Block* block) {
  take_memory(block->device, -int64_t(block->bytes));
  delete block;
  return cudaSuccess;
}

API int cuMemAddressFree() { return cudaSuccess; }
API int cuMemMap() { return cudaSuccess; }
API int cuMemUnmap() { return cudaSuccess; }
API int cuMemSetAccess() { return cudaSuccess; }

// Copies

API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  TRACE(cudaMemcpyAsync_v3020);
  const Block *source = block_of(from), *target = block_of(to);
  Work work{.kind = Work::COPY,
            .bytes = bytes,
            .from_card = is_on_card(source),
            .to_card = is_on_card(target),
            .pinned = source && target};
  double over_pcie = work.pinned ? PCIE_BYTES_PER_NS : PCIE_BYTES_PER_NS / 2;
  work.duration = SHORTEST_COPY_NS + bytes / (work.from_card && work.to_card ? MEMORY_BYTES_PER_NS / 2 : over_pcie);
  if (bytes <= DATA_LIMIT && !source)
    work.effect = [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      memcpy(to, staged.data(), staged.size());
    };
  else if (bytes <= DATA_LIMIT)
    work.effect = [=] { memmove(to, from, bytes); };
  else if (!work.to_card)
    work.effect = [=] { memset(to, 0, bytes); };
  Stream* stream = stream_of(handle);
  enqueue(stream, work);
  bool blocks_the_host = !target || (!source && bytes > STAGING_BYTES);
  if (blocks_the_host && !stream->capture) wait_for(*mark(stream));
  return cudaSuccess;
}

API cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  wait_for(*mark(stream_of(nullptr)));
  return cudaSuccess;
}

API cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

API cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
  TRACE(cudaMemsetAsync_v3020);
  Work work{.kind = Work::FILL, .duration = int64_t(SHORTEST_COPY_NS + bytes / MEMORY_BYTES_PER_NS), .bytes = bytes};
  if (bytes <= DATA_LIMIT) work.effect = [=] { memset(to, value, bytes); };
  enqueue(stream_of(handle), work);
  return cudaSuccess;
}

API cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
