// The part of libcuda that torch, its runtime compiler, Triton and our recorder call.
#include <cupti_driver_cbid.h>

#include <cstring>

#include "gpu.h"
using namespace paper;

enum { SUCCESS = 0, NOT_INITIALISED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };
enum { MAX_THREADS_PER_BLOCK = 0, REGISTER_COUNT = 4 };
struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  void* stream;
};
extern "C" int cudaDeviceGetAttribute(int*, int, int);

// A context's handle is made from its device's ordinal, and a kernel's handle is its name.
static void* context_of(int ordinal) { return reinterpret_cast<void*>(uintptr_t(ordinal + 1) << 8); }
static int ordinal_of(void* context) { return (uintptr_t(context) >> 8) - 1; }

API int cuInit(unsigned) { return devices().empty() ? NO_DEVICE : SUCCESS; }

API int cuDriverGetVersion(int* version) {
  *version = 13000;
  return SUCCESS;
}

API int cuGetErrorString(int, const char** text) {
  *text = "not supported by the paper GPU";
  return SUCCESS;
}

API int cuDeviceGetCount(int* count) {
  if (!is_initialised) return NOT_INITIALISED;
  *count = devices().size();
  return SUCCESS;
}

API int cuDeviceGet(int* out, int ordinal) {
  if (!is_initialised) return NOT_INITIALISED;
  *out = ordinal;
  return ordinal < int(devices().size()) ? SUCCESS : INVALID_DEVICE;
}

API int cuDeviceGetUuid_v2(char* uuid, int ordinal) {
  instance_uuid(devices()[ordinal], uuid);
  return SUCCESS;
}

API int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
  return cudaDeviceGetAttribute(value, attribute, ordinal);
}

// Contexts

API int cuDevicePrimaryCtxGetState(int ordinal, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(ordinal);
  return SUCCESS;
}

API int cuDevicePrimaryCtxRetain(void** context, int ordinal) {
  need_context(ordinal);
  *context = context_of(ordinal);
  return SUCCESS;
}

API int cuCtxGetCurrent(void** context) {
  *context = has_current_context ? context_of(device) : nullptr;
  return SUCCESS;
}

API int cuCtxSetCurrent(void* context) {
  has_current_context = context;
  if (context) device = ordinal_of(context);
  return SUCCESS;
}

API int cuCtxGetDevice(int* out) {
  *out = device;
  return SUCCESS;
}

API int cuCtxGetLimit(size_t* value, int) {
  *value = MIB;
  return SUCCESS;
}

API int cuPointerGetAttribute(uintptr_t* out, int, uintptr_t pointer) {
  *out = pointer;
  return SUCCESS;
}

API int cuCtxSetLimit() { return SUCCESS; }
API int cuLogsRegisterCallback() { return SUCCESS; }
API int cuLogsUnregisterCallback() { return SUCCESS; }

// Compiled kernels

API int cuModuleLoad(void** module) {
  *module = context_of(0);
  return SUCCESS;
}

API int cuModuleGetFunction(char** function, void*, const char* name) {
  *function = strdup(name);
  return SUCCESS;
}

API int cuFuncGetAttribute(int* value, int attribute) {
  *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == REGISTER_COUNT ? 32 : 0;
  return SUCCESS;
}

API int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count) {
  *count = 4;
  return SUCCESS;
}

API int cuLaunchKernel(const char* name, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                       unsigned, void* stream) {
  Call call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, true);
  launch(stream, name, BYTES_PER_THREAD * gx * gy * gz * bx * by * bz / MEMORY_BYTES_PER_NS);
  return SUCCESS;
}

API int cuLaunchKernelEx(const LaunchConfig* config, const char* name) {
  auto& [grid, block, shared, stream] = *config;
  return cuLaunchKernel(name, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared, stream);
}

API int cuModuleLoadData(void** module) { return cuModuleLoad(module); }
API int cuModuleLoadDataEx(void** module) { return cuModuleLoad(module); }
API int cuModuleUnload() { return SUCCESS; }
API int cuFuncSetAttribute() { return SUCCESS; }
API int cuFuncSetCacheConfig() { return SUCCESS; }
API int cuTensorMapEncodeTiled() { return SUCCESS; }
API int cuTensorMapEncodeIm2col() { return SUCCESS; }
API int cuLaunchCooperativeKernel() { return NOT_SUPPORTED; }
API int cuLinkCreate_v2() { return NOT_SUPPORTED; }
API int cuLinkAddData_v2() { return NOT_SUPPORTED; }
API int cuLinkComplete() { return NOT_SUPPORTED; }
