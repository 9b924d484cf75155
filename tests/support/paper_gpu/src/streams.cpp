// libcudart: streams, events and graphs.
#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>

#include "gpu.h"
using namespace paper;

struct CUevent_st {
  std::shared_ptr<Mark> mark;
  std::shared_ptr<Graph> capture;
};

// The stream that began the capture, and those that joined it by waiting for one of its events.
static auto& capturing = *new std::vector<Stream*>;
static bool is_capture_invalid = false;

// Nothing runs during a capture, so a wait for it is an error, which also ruins the capture.
static cudaError_t refuse_during_capture() {
  is_capture_invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

API cudaError_t cudaStreamCreate(cudaStream_t* out) {
  *out = reinterpret_cast<cudaStream_t>(new_stream());
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }
API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) { return cudaStreamCreate(out); }
API cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

API cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

API cudaError_t cudaStreamQuery(cudaStream_t handle) {
  TRACE(cudaStreamQuery_v3020);
  if (stream_of(handle)->capture) return refuse_during_capture();
  return is_reached(*mark(stream_of(handle))) ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  TRACE(cudaStreamSynchronize_v3020);
  if (stream_of(handle)->capture) return refuse_during_capture();
  wait_for(*mark(stream_of(handle)));
  return cudaSuccess;
}

API cudaError_t cudaDeviceSynchronize() {
  TRACE(cudaDeviceSynchronize_v3020);
  if (!capturing.empty()) return refuse_during_capture();
  wait_for_device();
  return cudaSuccess;
}

// Events

static std::shared_ptr<Mark> mark_of(cudaEvent_t event) {
  std::lock_guard guard(lock);
  return event->mark;
}

API cudaError_t cudaEventCreate(cudaEvent_t* out) {
  need_context(device);
  *out = new CUevent_st;
  return cudaSuccess;
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }

API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  TRACE(cudaEventRecord_v3020);
  std::lock_guard guard(lock);
  Stream* stream = stream_of(handle);
  event->capture = stream->capture;
  event->mark = stream->capture ? nullptr : mark(stream);
  return cudaSuccess;
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

API cudaError_t cudaEventQuery(cudaEvent_t event) {
  TRACE(cudaEventQuery_v3020);
  auto at = mark_of(event);
  return !at || is_reached(*at) ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRACE(cudaEventSynchronize_v3020);
  if (auto at = mark_of(event)) wait_for(*at);
  return cudaSuccess;
}

API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  if (!from->mark || !to->mark) return fail(cudaErrorInvalidResourceHandle);
  if (!is_reached(*from->mark) || !is_reached(*to->mark)) return cudaErrorNotReady;
  *ms = (to->mark->at - from->mark->at) / 1e6;
  return cudaSuccess;
}

API cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  TRACE(cudaStreamWaitEvent_v3020);
  Stream* stream = stream_of(handle);
  if (event->capture && !capturing.empty()) {
    stream->capture = event->capture;
    capturing.push_back(stream);
  } else if (auto at = mark_of(event); at && !stream->capture) {
    enqueue(stream, {.after = at});
  }
  return cudaSuccess;
}

// Graphs. One replays its work in the order of capture, on one stream.

API cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  stream_of(handle)->capture = std::make_shared<Graph>();
  capturing.push_back(stream_of(handle));
  return cudaSuccess;
}

API cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(new Graph(*stream_of(handle)->capture));
  for (Stream* stream : std::exchange(capturing, {})) stream->capture = nullptr;
  return std::exchange(is_capture_invalid, false) ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream_of(stream)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                         cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                         size_t* count) {
  Graph* capture = stream_of(stream)->capture.get();
  if (id) *id = uintptr_t(capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->work.size();
  return cudaSuccess;
}

API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  *out = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

API cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  TRACE(cudaGraphLaunch_v10000);
  for (const Work& work : reinterpret_cast<Graph*>(graph)->work) enqueue(stream_of(stream), work);
  return cudaSuccess;
}

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
API cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
API cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) { return cudaSuccess; }
API cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
API cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
