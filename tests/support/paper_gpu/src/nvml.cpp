// NVML's view of the cards: who holds how much on which. ../README.md lists the quirks of real hosts that it can have.
#include <cstring>

#include "gpu.h"
using namespace paper;

enum {
  SUCCESS = 0,
  INVALID = 2,
  NOT_SUPPORTED = 3,
  NO_PERMISSION = 4,
  NOT_FOUND = 6,
  TOO_SMALL = 7,
  NO_DRIVER = 9,
  NO_FUNCTION = 13,
  GPU_LOST = 15
};
constexpr uint64_t NOT_AVAILABLE = ~0ULL;
constexpr unsigned HOST_PID_OFFSET = 1 << 22;

struct Memory {
  uint64_t total, free, used;
};
struct Memory2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};
struct ShortRow {
  unsigned pid;
  uint64_t bytes;
};
struct Row {
  unsigned pid;
  uint64_t bytes;
  unsigned instance = ~0u, compute_instance = ~0u;
};
struct Handle {
  int card;
  bool is_instance;
};

static Handle* handle_of(int card, bool is_instance = false) {
  static Handle all[MAX_CARDS][2];
  return &(all[card][is_instance] = {card, is_instance});
}

static std::string uuid_of(const Handle& handle) {
  char bytes[16], digits[3];
  (handle.is_instance ? instance_uuid : card_uuid)(handle.card, bytes);
  std::string text = handle.is_instance ? "MIG" : "GPU";
  for (int i = 0; i < 16; i++) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    snprintf(digits, sizeof digits, "%02x", uint8_t(bytes[i]));
    text += digits;
  }
  return text;
}

template <class Listed>
static int list_processes(const Handle& handle, unsigned* count, Listed* rows) {
  if (has_quirk("no_permission") || (is_mig(handle.card) && !handle.is_instance)) return NO_PERMISSION;
  auto found = processes(handle.card);
  if (std::exchange(*count, found.size()) < found.size()) return TOO_SMALL;
  for (auto [pid, bytes] : found) {
    Listed row{unsigned(pid), uint64_t(bytes)};
    if (has_quirk("host_pids")) row.pid += HOST_PID_OFFSET;
    if (has_quirk("no_sizes")) row.bytes = NOT_AVAILABLE;
    if (has_quirk("scrambled")) row = {0, row.pid};
    *rows++ = row;
  }
  return SUCCESS;
}

static int list_nothing(unsigned* count) {
  *count = 0;
  return SUCCESS;
}

API int nvmlInit() { return has_quirk("no_nvml") ? NO_DRIVER : SUCCESS; }
API int nvmlInit_v2() { return nvmlInit(); }
API int nvmlInitWithFlags() { return nvmlInit(); }
API int nvmlShutdown() { return SUCCESS; }
API const char* nvmlErrorString() { return "not supported by the paper GPU"; }

API int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13000;
  return SUCCESS;
}

API int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = card_count();
  return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex_v2(int card, Handle** out) {
  if (card >= card_count()) return INVALID;
  if (card == 0 && has_quirk("lost_gpu")) return GPU_LOST;
  *out = handle_of(card);
  return SUCCESS;
}

API int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle** out) {
  int bus = strtol(strchr(id, ':') + 1, nullptr, 16);
  return nvmlDeviceGetHandleByIndex_v2(bus - 1, out);
}

API int nvmlDeviceGetHandleByUUID(const char* uuid, Handle** out) {
  for (int card = 0; card < card_count(); card++)
    for (bool is_instance : {false, is_mig(card)})
      if (uuid_of({card, is_instance}) == uuid) {
        *out = handle_of(card, is_instance);
        return is_instance && has_quirk("no_permission") ? NO_PERMISSION : SUCCESS;
      }
  return NOT_FOUND;
}

API int nvmlDeviceGetName(Handle*, char* name) {
  strcpy(name, NAME);
  return SUCCESS;
}

API int nvmlDeviceGetUUID(Handle* handle, char* text) {
  strcpy(text, uuid_of(*handle).c_str());
  return SUCCESS;
}

static uint64_t reserved_bytes() { return has_quirk("reserved") ? 200 * MIB : 0; }

// The first version counts what the driver reserves as used.
API int nvmlDeviceGetMemoryInfo(Handle* handle, Memory* out) {
  uint64_t usable = capacity(handle->card), taken = used(handle->card);
  *out = {usable + reserved_bytes(), usable - taken, taken + reserved_bytes()};
  return SUCCESS;
}

API int nvmlDeviceGetMemoryInfo_v2(Handle* handle, Memory2* out) {
  if (has_quirk("old_driver")) return NO_FUNCTION;
  uint64_t usable = capacity(handle->card), taken = used(handle->card);
  *out = {out->version, usable + reserved_bytes(), reserved_bytes(), usable - taken, taken};
  return SUCCESS;
}

// torch's allocator calls the first version for its out-of-memory message.
API int nvmlDeviceGetComputeRunningProcesses(Handle* handle, unsigned* count, ShortRow* rows) {
  return list_processes(*handle, count, rows);
}

API int nvmlDeviceGetComputeRunningProcesses_v2(Handle* handle, unsigned* count, Row* rows) {
  return has_quirk("mps") ? list_nothing(count) : list_processes(*handle, count, rows);
}

API int nvmlDeviceGetComputeRunningProcesses_v3(Handle* handle, unsigned* count, Row* rows) {
  return has_quirk("old_driver") ? NO_FUNCTION : nvmlDeviceGetComputeRunningProcesses_v2(handle, count, rows);
}

API int nvmlDeviceGetMPSComputeRunningProcesses_v3(Handle* handle, unsigned* count, Row* rows) {
  if (has_quirk("old_driver")) return NO_FUNCTION;
  return has_quirk("mps") ? list_processes(*handle, count, rows) : list_nothing(count);
}

API int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
API int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
API int nvmlDeviceGetGpuFabricInfoV() { return NOT_SUPPORTED; }
