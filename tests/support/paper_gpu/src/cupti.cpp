// CUPTI: the activity records from which Kineto writes the GPU's side of a trace, and the callback in which it
// detaches.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "gpu.h"

namespace paper {
// Kineto stops collecting when it is asked for a buffer while this many are out: 128 MiB of 4 MiB each, and one.
constexpr int KINETO_BUFFERS = 33;

struct Buffer {
  uint8_t* data = nullptr;
  size_t size = 0, filled = 0, records = 0;
};

// What `cuptiFinalize` forgets.
struct Attachment {
  bool is_attached = false;
  bool enabled[CUPTI_ACTIVITY_KIND_COUNT] = {};
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  CUpti_CallbackFunc subscriber = nullptr;
  void* subscriber_data = nullptr;
  bool calls_back_from_runtime = false;
};

// One moment on the profiler's clock and on ours.
struct Moment {
  uint64_t tick;
  int64_t ns;
};

thread_local uint32_t correlation = 0;
static thread_local std::vector<uint64_t> external_ids[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];
static Attachment cupti;
static uint64_t wall_clock() { return now(); }
static CUpti_TimestampCallbackFunc profiler_clock = wall_clock;
static Moment first_moment;
// Those that Kineto has not got back yet. Records go into the last.
static auto& buffers() {
  static auto& all = *new std::vector<Buffer>;
  return all;
}

// Calls a generic function with the record as its own type.
template <class Function>
static auto visit(CUpti_Activity* record, Function function) {
  switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      return function(reinterpret_cast<CUpti_ActivityKernel9*>(record));
    case CUPTI_ACTIVITY_KIND_MEMCPY:
      return function(reinterpret_cast<CUpti_ActivityMemcpy5*>(record));
    case CUPTI_ACTIVITY_KIND_MEMSET:
      return function(reinterpret_cast<CUpti_ActivityMemset4*>(record));
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION:
      return function(reinterpret_cast<CUpti_ActivityExternalCorrelation*>(record));
    default:
      return function(reinterpret_cast<CUpti_ActivityAPI*>(record));
  }
}

template <class Record>
static size_t padded_size(Record*) {
  return (sizeof(Record) + 7) / 8 * 8;
}

// The thread may lose its core between the two clocks, so this takes the quickest of some tries.
static Moment this_moment() {
  Moment best{};
  for (int64_t tries = 0, shortest_ns = INT64_MAX; tries < 5; tries++) {
    int64_t before = now();
    uint64_t tick = profiler_clock();
    if (int64_t took_ns = now() - before; took_ns < shortest_ns) {
      shortest_ns = took_ns;
      best = {tick, before + took_ns / 2};
    }
  }
  return best;
}

// The GPU's records hold nanoseconds until they are handed over, when the rate of the profiler's clock is best known.
// Those of the host's calls have its ticks from the start, since they must lie exactly within torch's operators.
static void convert_times(const Buffer& buffer) {
  if (profiler_clock == wall_clock) return;
  Moment first = first_moment, last = this_moment();
  double ticks_per_ns = double(last.tick - first.tick) / (last.ns - first.ns);
  auto convert = [&](auto* record) {
    if constexpr (requires { record->streamId; }) {
      record->start = first.tick + int64_t((int64_t(record->start) - first.ns) * ticks_per_ns);
      record->end = first.tick + int64_t((int64_t(record->end) - first.ns) * ticks_per_ns);
    }
  };
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer.data, buffer.filled, &record) == CUPTI_SUCCESS;)
    visit(record, convert);
}

static void hand_over() {
  for (const Buffer& buffer : std::exchange(buffers(), {})) {
    convert_times(buffer);
    cupti.complete(nullptr, 0, buffer.data, buffer.size, buffer.filled);
  }
}

// With a limit on records, buffers count as full early and are held back, so that Kineto's own limit is met there.
static Buffer& buffer_with_room(size_t bytes) {
  static const size_t records_per_buffer = setting("PAPER_GPU_CUPTI_RECORDS", 0, 0) / KINETO_BUFFERS;
  if (!buffers().empty()) {
    Buffer& last = buffers().back();
    // Kineto ends the trace only at its next step, and each buffer until then would take 4 MiB.
    bool is_rationed = records_per_buffer && buffers().size() <= KINETO_BUFFERS;
    if (last.filled + bytes <= last.size && (!is_rationed || last.records < records_per_buffer)) return last;
  }
  if (!records_per_buffer) hand_over();
  Buffer& fresh = buffers().emplace_back();
  size_t most_records;
  cupti.request(&fresh.data, &fresh.size, &most_records);
  return fresh;
}

template <class Record>
static void write(CUpti_ActivityKind kind, Record record) {
  std::lock_guard guard(lock);
  if (!cupti.enabled[kind] || !cupti.request) return;
  Buffer& buffer = buffer_with_room(padded_size(&record));
  if (!buffer.data) return buffers().pop_back();  // Kineto refused, and the record is dropped.
  record.kind = kind;
  memcpy(buffer.data + buffer.filled, &record, sizeof record);
  buffer.filled += padded_size(&record);
  buffer.records++;
}

Call::Call(int id, bool is_driver) : id(id), is_driver(is_driver), start(profiler_clock()) {
  static std::atomic<uint32_t> count;
  correlation = ++count;
  for (auto kind : {CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM1})
    if (!external_ids[kind].empty())
      write(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
            CUpti_ActivityExternalCorrelation{
                .externalKind = kind, .externalId = external_ids[kind].back(), .correlationId = correlation});
}

Call::~Call() {
  auto kind = is_driver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
  if (cupti.enabled[kind])
    write(kind, CUpti_ActivityAPI{.cbid = CUpti_CallbackId(id),
                                  .start = start,
                                  .end = profiler_clock(),
                                  .processId = uint32_t(getpid()),
                                  .threadId = uint32_t(pthread_self()),
                                  .correlationId = correlation});
  // With TEARDOWN_CUPTI=1, Kineto detaches from within this callback.
  if (auto subscriber = cupti.subscriber; subscriber && cupti.calls_back_from_runtime && !is_driver) {
    CUpti_CallbackData data{.callbackSite = CUPTI_API_EXIT, .correlationId = correlation};
    subscriber(cupti.subscriber_data, CUPTI_CB_DOMAIN_RUNTIME_API, id, &data);
  }
}

void report(const Stream& stream, const Work& work, int64_t start, int64_t end) {
  auto placed = [&](auto record) {
    record.start = start;
    record.end = end;
    record.correlationId = work.correlation;
    record.deviceId = stream.device;
    record.contextId = 1;
    record.streamId = stream.id;
    return record;
  };
  if (work.kind == Work::KERNEL) {
    auto record = placed(CUpti_ActivityKernel9{});
    record.name = work.name;
    record.registersPerThread = 32;
    record.blockX = 128;
    record.gridX = record.gridY = record.gridZ = record.blockY = record.blockZ = 1;
    write(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, record);
  } else if (work.kind == Work::FILL) {
    auto record = placed(CUpti_ActivityMemset4{});
    record.bytes = work.bytes;
    record.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    write(CUPTI_ACTIVITY_KIND_MEMSET, record);
  } else {
    auto record = placed(CUpti_ActivityMemcpy5{});
    auto host = work.pinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    record.bytes = work.bytes;
    record.srcKind = work.from_card ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE : host;
    record.dstKind = work.to_card ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE : host;
    record.copyKind = !work.to_card    ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                      : work.from_card ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD
                                       : CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    write(CUPTI_ACTIVITY_KIND_MEMCPY, record);
  }
}
}  // namespace paper
using namespace paper;

// For tests: whether activities have been enabled since the last `cuptiFinalize`. On a real GPU, launches cost more
// then.
API int paperGpuIsCuptiAttached() { return cupti.is_attached; }

API CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc subscriber, void* data) {
  *handle = reinterpret_cast<CUpti_SubscriberHandle>(&cupti);
  cupti.subscriber_data = data;
  cupti.subscriber = subscriber;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  cupti.subscriber = nullptr;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle, CUpti_CallbackDomain domain) {
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) cupti.calls_back_from_runtime = enable;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiFinalize() {
  std::lock_guard guard(lock);
  hand_over();
  cupti = {};
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  cupti.enabled[kind] = cupti.is_attached = true;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  cupti.enabled[kind] = false;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                               CUpti_BuffersCallbackCompleteFunc complete) {
  std::lock_guard guard(lock);
  cupti.request = request;
  cupti.complete = complete;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc read) {
  profiler_clock = read;
  first_moment = this_moment();
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityFlushAll(uint32_t) {
  std::lock_guard guard(lock);
  hand_over();
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityGetNextRecord(uint8_t* start, size_t size, CUpti_Activity** record) {
  uint8_t* next = start;
  if (*record) next = reinterpret_cast<uint8_t*>(*record) + visit(*record, [](auto* own) { return padded_size(own); });
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return next < start + size ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

API CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  *dropped = 0;
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  external_ids[kind].push_back(id);
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t*) {
  if (!external_ids[kind].empty()) external_ids[kind].pop_back();
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId) {
  return CUPTI_SUCCESS;
}

API CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t*, void*) { return CUPTI_SUCCESS; }
API CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId, uint8_t) { return CUPTI_SUCCESS; }
API CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t) { return CUPTI_SUCCESS; }
API CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t) { return CUPTI_SUCCESS; }
