// libcudart: errors, the choice of a device, and its properties, which are an A100's.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <map>

#include "gpu.h"
using namespace paper;

thread_local int paper::last_error = cudaSuccess;

static int attribute_of(cudaDeviceAttr attribute) {
  static const auto& known = *new std::map<int, int>{
      {cudaDevAttrClockRate, 1410000},
      {cudaDevAttrComputeCapabilityMajor, 8},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrMaxGridDimX, 0x7fffffff},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 166912},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 167936},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMemoryClockRate, 1215000},
      {cudaDevAttrMultiProcessorCount, 108},
      {cudaDevAttrWarpSize, 32},
  };
  return known.contains(attribute) ? known.at(attribute) : 0;
}

API cudaError_t cudaGetLastError() { return cudaError_t(std::exchange(last_error, cudaSuccess)); }
API cudaError_t cudaPeekAtLastError() { return cudaError_t(last_error); }
API cudaError_t cudaProfilerStart() { return cudaSuccess; }
API cudaError_t cudaProfilerStop() { return cudaSuccess; }

API cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

API cudaError_t cudaGetDeviceCount(int* count) {
  *count = devices().size();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

API cudaError_t cudaGetDevice(int* out) {
  *out = device;
  return cudaSuccess;
}

API cudaError_t cudaSetDevice(int ordinal) {
  if (ordinal < 0 || ordinal >= int(devices().size())) return fail(cudaErrorInvalidDevice);
  device = ordinal;
  need_context(device);  // As since CUDA 12.
  return cudaSuccess;
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int ordinal) {
  int card = devices()[ordinal];
  *p = {};
  strcpy(p->name, NAME);
  instance_uuid(card, p->uuid.bytes);
  p->totalGlobalMem = capacity(card);
  p->pciBusID = card + 1;
  p->major = attribute_of(cudaDevAttrComputeCapabilityMajor);
  p->multiProcessorCount = attribute_of(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute_of(cudaDevAttrWarpSize);
  p->memoryBusWidth = attribute_of(cudaDevAttrGlobalMemoryBusWidth);
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = attribute_of(cudaDevAttrMaxThreadsPerBlock);
  p->maxGridSize[0] = attribute_of(cudaDevAttrMaxGridDimX);
  p->maxGridSize[1] = p->maxGridSize[2] = attribute_of(cudaDevAttrMaxGridDimY);
  p->maxThreadsPerMultiProcessor = attribute_of(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute_of(cudaDevAttrMaxRegistersPerBlock);
  p->sharedMemPerBlock = attribute_of(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute_of(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute_of(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->maxThreadsDim[2] = 64;
  p->maxBlocksPerMultiProcessor = 32;
  p->l2CacheSize = 40 * MIB;
  p->unifiedAddressing = p->concurrentKernels = p->cooperativeLaunch = 1;
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_of(attribute);
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int ordinal) {
  snprintf(id, size, "0000:%02x:00.0", devices()[ordinal] + 1);
  return cudaSuccess;
}

API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

static int unsupported() { return cudaErrorNotSupported; }

// torch asks for all of the driver's functions that it might ever call.
API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                 cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
