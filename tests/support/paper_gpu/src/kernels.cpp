// libcudart: torch's own kernels. Each takes as long as the memory that its threads move.
#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>

#include <cstring>
#include <unordered_map>

#include "gpu.h"
using namespace paper;

// What nvcc's generated code calls to register a kernel, and to launch one with <<<...>>>.

struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
static thread_local Configuration configuration;

// Libraries register their kernels as they load, which may be before this one's globals are made.
static auto& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

API void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

API void __cudaRegisterFatBinaryEnd(void**) {}
API void __cudaUnregisterFatBinary(void**) {}
API void __cudaRegisterVar() {}
API void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  kernel_names()[function] = name;
}

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return cudaSuccess;
}

API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return cudaSuccess;
}

API cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

API cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                                   cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

// The public calls

static double bytes_per_thread(const char* name) {
  if (strstr(name, "multi_tensor_apply")) return 1536;
  if (strstr(name, "flash_") || strstr(name, "fmha_")) return 3000;
  return BYTES_PER_THREAD;
}

API cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                                 cudaStream_t stream) {
  TRACE(cudaLaunchKernel_v7000);
  auto found = kernel_names().find(function);
  const char* name = found == kernel_names().end() ? "kernel" : found->second;
  double threads = 1.0 * grid.x * grid.y * grid.z * block.x * block.y * block.z;
  launch(stream, name, threads * bytes_per_thread(name) / MEMORY_BYTES_PER_NS, effect_of(name, arguments, grid.y));
  return cudaSuccess;
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = 80;
  out->maxDynamicSharedSizeBytes = 49152;
  return cudaSuccess;
}

API cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  *count = 4;
  return cudaSuccess;
}
