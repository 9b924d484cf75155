/* A made-up host with three GPUs, behind the functions of NVML and of the CUDA driver that the recorder calls.
 * Built with one of: NORMAL, NO_PERMISSION, NO_SIZES, HOST_PIDS, OLD_DRIVER, SCRAMBLED, MPS, MIG, LOST_GPU. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_INITIALISED = 3, NO_ACCESS = 4, NOT_FOUND = 6, SHORT_BUFFER = 7, GPU_LOST = 15 };
#define MIB (1ULL << 20)

typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;

/* A handle points at the GPU's number. Number 3 is a MIG instance. */
static int gpus[] = {0, 1, 2, 3};
static const unsigned long long used_mib[] = {0, 3614, 4189, 3614};

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "made-up error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **handle) {
#ifdef LOST_GPU
  if (index == 0) return GPU_LOST;
#endif
  *handle = &gpus[index];
  return OK;
}

int nvmlDeviceGetUUID(int *gpu, char *text, unsigned length) {
  snprintf(text, length, "%s-ab000000-0000-0000-0000-00000000000%d", *gpu == 3 ? "MIG" : "GPU", *gpu);
  return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, int **handle) {
#ifdef MIG
  *handle = &gpus[3];
  if (!strcmp(uuid, "MIG-ab000000-0000-0000-0000-000000000003")) return OK;
#endif
  return NOT_FOUND;
}

int nvmlDeviceGetName(int *gpu, char *text, unsigned length) {
  snprintf(text, length, "Made-up GPU");
  return OK;
}

/* The first version counts the driver's own 200 MiB as used. */
int nvmlDeviceGetMemoryInfo(int *gpu, Memory *memory) {
  *memory = (Memory){.total = 12288 * MIB, .used = (used_mib[*gpu] + 200) * MIB};
  return OK;
}

/* The caller trains on GPU 1 and has a stray context on GPU 2, where process 77 trains. */
static int list_processes(int *gpu, unsigned *count, Process *out) {
  unsigned self = getpid();
#ifdef HOST_PIDS
  self = 4000000;
#endif
  Process rows[2] = {{self, (*gpu == 2 ? 575 : 3614) * MIB}, {77, 3614 * MIB}};
  unsigned needed = *gpu == 3 ? 1 : *gpu, capacity = *count;
#ifdef NO_PERMISSION
  return NO_ACCESS;
#elif defined NO_SIZES
  rows[0].bytes = rows[1].bytes = ~0ULL;
#elif defined SCRAMBLED
  rows[1] = (Process){0, 77};
#endif
  *count = needed;
  if (capacity < needed) return SHORT_BUFFER;
  if (needed) memcpy(out, rows, needed * sizeof(Process));
  return OK;
}

#ifdef MPS
int nvmlDeviceGetComputeRunningProcesses_v3(int *gpu, unsigned *count, Process *out) { *count = 0; return OK; }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(int *gpu, unsigned *count, Process *out) {
  return list_processes(gpu, count, out);
}
#elif defined OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v2(int *gpu, unsigned *count, Process *out) {
  return list_processes(gpu, count, out);
}
#else
int nvmlDeviceGetComputeRunningProcesses_v3(int *gpu, unsigned *count, Process *out) {
  return list_processes(gpu, count, out);
}
#endif

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(int *gpu, MemoryV2 *memory) {
  *memory = (MemoryV2){.total = 12288 * MIB, .reserved = 200 * MIB, .used = used_mib[*gpu] * MIB};
  return OK;
}
#endif

/* By device. Tests call `make_context`, as C++ code would make one behind Python's back. */
static int contexts[3];
void make_context(int ordinal) { contexts[2 - ordinal] = 1; }
int cuDeviceGetCount(int *count) { *count = 2; return contexts[1] || contexts[2] ? OK : NOT_INITIALISED; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = contexts[device]; return OK; }

/* CUDA's ordinals 0 and 1 are NVML's GPUs 2 and 1. */
int cuDeviceGet(int *device, int ordinal) { *device = 2 - ordinal; return OK; }
int cuDeviceGetUuid(unsigned char *uuid, int device) {
  memset(uuid, 0, 16);
  uuid[0] = 0xab;
  uuid[15] = device;
  return OK;
}
