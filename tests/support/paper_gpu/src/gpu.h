// A GPU that keeps time and accounts for memory, but computes nothing. See ../README.md.
#pragma once
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// A function of NVIDIA's that this library replaces. Where no header declares it, trailing arguments that are not
// needed are left out.
#define API extern "C" __attribute__((visibility("default")))

namespace paper {
constexpr int MAX_CARDS = 16;
constexpr int64_t MIB = 1 << 20;
constexpr const char* NAME = "Paper GPU (simulated)";
// Larger copies and messages move no data, so that a card's memory is never touched.
constexpr size_t DATA_LIMIT = 256 << 10;
constexpr double MEMORY_BYTES_PER_NS = 1500, PCIE_BYTES_PER_NS = 20;
// What a thread of an elementwise kernel reads and writes.
constexpr double BYTES_PER_THREAD = 48;

// Guards all of a process's state. Times are nanoseconds of the wall clock, which all ranks share.
extern std::recursive_mutex lock;
int64_t now();
void nap();

// cards.cpp: the host's cards, whose memory all processes share. Devices are the cards of CUDA_VISIBLE_DEVICES.

struct Process {
  int pid;
  int64_t bytes;
};
std::vector<std::string> listed_in(const char* variable);
double setting(const char* variable, int card, double otherwise);  // A comma list has a value for each card.
bool has_quirk(const char* name);                                  // Whether PAPER_GPU_QUIRKS lists it.
void* map_shared(const std::string& name, size_t bytes);
int card_count();
int64_t capacity(int card);
std::vector<Process> processes(int card);
int64_t used(int card);
void card_uuid(int card, char* sixteen_bytes);
bool is_mig(int card);
void instance_uuid(int card, char* sixteen_bytes);  // CUDA's name for a card, which differs from NVML's under MIG.
const std::vector<int>& devices();                  // The first call initialises CUDA, and fixes them.
extern bool is_initialised;
extern thread_local int device;
extern thread_local bool has_current_context;
bool has_context(int device);
void need_context(int device);
bool take_memory(int device, int64_t bytes);  // Negative bytes give memory back.

// network.cpp: the hosts, and NCCL's choice of transport.

// Where a rank is, and which transports its process can use.
struct Endpoint {
  int host, card;
  bool has_infiniband, has_fast_interface, has_p2p, has_shared_memory;
};
int host();
Endpoint own_endpoint();
double bytes_per_ns(const Endpoint&, const Endpoint&);
void nccl_info(const char* format, ...);  // Writes a line of NCCL_DEBUG=INFO.
void log_connection(const std::vector<Endpoint>& ranks, int from, int to, bool is_sender);

// memory.cpp

bool is_allocated(const void* pointer);

// timeline.cpp: streams, whose work ends at a computed time.

// A point in a stream. Its time is -1 until that of all work before it is known.
struct Mark {
  int64_t at = -1;
};
struct Work {
  enum Kind { NONE, KERNEL, COPY, FILL } kind = NONE;
  int64_t duration = 0, issued = 0;
  const char* name = nullptr;
  size_t bytes = 0;
  bool from_card = true, to_card = true, pinned = false;
  uint32_t correlation = 0;
  std::shared_ptr<Mark> after;                           // It waits for this.
  std::shared_ptr<Mark> mark;                            // It sets this.
  std::function<void()> effect;                          // What it does to memory.
  std::function<int64_t(int64_t start)> end_with_peers;  // -1 until they have all arrived.
};
struct Graph {
  std::vector<Work> work;
};
struct Stream {
  int id, device;
  double slowdown;
  int64_t busy_until = 0;
  std::deque<Work> waiting;  // Work whose end is not known yet.
  std::deque<int64_t> ends;  // Of the work that is known, and fills the launch queue.
  std::shared_ptr<Graph> capture;
};
Stream* new_stream();
Stream* stream_of(void* handle);
void enqueue(Stream*, Work);
std::shared_ptr<Mark> mark(Stream*);
bool is_reached(const Mark&);
void wait_for(const Mark&);
void wait_for_device();
void launch(void* stream, const char* name, double nanoseconds, std::function<void()> effect = {});

// effects.cpp

// What a kernel of torch does to memory, for the few whose results steer a job. For the others it is empty.
std::function<void()> effect_of(const char* name, void** arguments, unsigned grid_height);

// cupti.cpp

// One call of the runtime or the driver, which CUPTI reports when it goes out of scope.
struct Call {
  explicit Call(int id, bool is_driver = false);
  ~Call();
  int id;
  bool is_driver;
  uint64_t start;  // On the profiler's clock.
};
#define TRACE(name) paper::Call call(CUPTI_RUNTIME_TRACE_CBID_##name)
extern thread_local uint32_t correlation;
void report(const Stream&, const Work&, int64_t start, int64_t end);

// device.cpp

// Keeps an error of the runtime for `cudaGetLastError`, and returns it.
extern thread_local int last_error;
template <class Error>
Error fail(Error error) {
  last_error = error;
  return error;
}
}  // namespace paper
