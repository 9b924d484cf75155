// NCCL over shared files. A kernel ends once every rank has started the same call, plus a ring's transfer time.
// Calls that differ in kind or size never end, and torch's own watchdog then times out.
#include <cupti_runtime_cbid.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "gpu.h"
using namespace paper;

constexpr int64_t BUFFERS_BYTES = 192 * MIB, HOP_NS = 5000;
// NCCL's own numbers.
enum { SUCCESS = 0, CUDA_ERROR = 1, INVALID_USAGE = 5 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, SCALED_SUM };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64 };
constexpr size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr const char* TYPE_NAMES[] = {"u8", "u8", "u32", "u32", "u64", "u64", "f16", "f32", "f64", "bf16", "f8", "f8"};

// Those that reduce come first, and those without a ring last.
enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECEIVE, SETUP };
constexpr const char* KIND_NAMES[] = {"AllReduce", "Reduce",   "ReduceScatter", "Broadcast",
                                      "AllGather", "SendRecv", "SendRecv"};
struct UniqueId {
  char text[128];
};
// What a rank shows the others of the call that it has reached. It has two, as it may be one call ahead of them.
struct Post {
  std::atomic<int64_t> number;
  int64_t ready;
  size_t bytes;
  int kind;
  char data[DATA_LIMIT];
};
// Calls on a channel are numbered from 1, and end in that order.
struct Channel {
  int64_t issued = 0, done = 0, end = 0;
};

// After these, each direction between two ranks has a channel.
enum { COLLECTIVES, SETTING_UP, FIRST_PAIR };

struct Comm {
  std::string id;
  int rank, size, device;
  Post* posts;
  std::map<int, Channel> channels;
  std::vector<Endpoint> ranks;
  bool aborted = false;
  int channel_between(int from, int to) const { return FIRST_PAIR + from * size + to; }
  Post& post(int channel, int who, int64_t number) { return posts[(channel * size + who) * 2 + number % 2]; }
};

// One rank's part in a call. The peer is the root, where there is one.
struct Message {
  Comm* comm;
  Kind kind;
  const char* from;
  char* to;
  size_t count;
  int type, op, peer;
  void* stream;
  int channel = COLLECTIVES;
  int64_t number = 0, end = -1;
  size_t bytes() const { return count * TYPE_BYTES[type]; }
  size_t sent() const { return kind == REDUCE_SCATTER ? bytes() * comm->size : bytes(); }
  Post& of(int rank) const { return comm->post(channel, rank, number); }
};

template <class T>
static T combined(int op, T one, T other) {
  if (op == MAXIMUM) return std::max(one, other);
  if (op == MINIMUM) return std::min(one, other);
  return op == PRODUCT ? one * other : one + other;
}

template <class T>
static void reduce(const Message& m, size_t offset) {
  for (size_t i = 0; i < m.count; i++) {
    T total = reinterpret_cast<T*>(m.of(0).data + offset)[i];
    for (int rank = 1; rank < m.comm->size; rank++) {
      T value = reinterpret_cast<T*>(m.of(rank).data + offset)[i];
      total = combined(m.op, total, value);
    }
    reinterpret_cast<T*>(m.to)[i] = m.op == AVERAGE ? total / m.comm->size : total;
  }
}

static void deliver(const Message& m) {
  size_t offset = m.kind == REDUCE_SCATTER ? m.bytes() * m.comm->rank : 0;
  if (!m.to || m.sent() > DATA_LIMIT || (m.kind == REDUCE && m.peer != m.comm->rank)) return;
  if (m.kind == BROADCAST || m.kind == RECEIVE)
    memcpy(m.to, m.of(m.peer).data, m.bytes());
  else if (m.kind > REDUCE_SCATTER)
    for (int rank = 0; rank < m.comm->size; rank++) memcpy(m.to + rank * m.bytes(), m.of(rank).data, m.bytes());
  else if (m.type <= UINT8)
    reduce<uint8_t>(m, offset);
  else if (m.type <= UINT32)
    reduce<int32_t>(m, offset);
  else if (m.type <= UINT64)
    reduce<int64_t>(m, offset);
  else if (m.type == FLOAT32)
    reduce<float>(m, offset);
  else if (m.type == FLOAT64)
    reduce<double>(m, offset);
}

static int64_t transfer_ns(const Message& m) {
  if (m.kind == SETUP) return 0;
  // A ring is as slow as its slowest link.
  const auto& ends = m.comm->ranks;
  double speed = m.kind >= SEND ? bytes_per_ns(ends[m.comm->rank], ends[m.peer]) : INFINITY;
  for (size_t rank = 0; m.kind < SEND && rank < ends.size(); rank++)
    speed = std::min(speed, bytes_per_ns(ends[rank], ends[(rank + 1) % ends.size()]));
  double ranks = m.comm->size, hops = m.kind >= SEND ? 1 : ranks - 1;
  double on_link = 1;  // In multiples of the call's bytes, as nccl-tests counts them.
  if (m.kind == ALL_GATHER || m.kind == REDUCE_SCATTER) on_link = hops;
  if (m.kind == ALL_REDUCE) {
    hops *= 2;
    on_link = hops / ranks;
  }
  return hops * HOP_NS + on_link * m.bytes() / speed;
}

static bool try_to_end(Message& m, int64_t start) {
  Channel& channel = m.comm->channels[m.channel];
  if (m.comm->aborted) m.end = now();
  if (m.end >= 0 || channel.done != m.number - 1) return m.end >= 0;
  int kind = m.kind == RECEIVE ? SEND : m.kind;
  if (Post& mine = m.of(m.comm->rank); mine.number != m.number) {
    if (m.from && m.sent() <= DATA_LIMIT) memcpy(mine.data, m.from, m.sent());
    mine.ready = std::max(start, channel.end);
    mine.bytes = m.bytes();
    mine.kind = kind;
    mine.number = m.number;  // Last, as it publishes the rest.
  }
  int64_t last = 0;
  for (int rank = 0; rank < m.comm->size; rank++) {
    if (kind == SEND && rank != m.peer && rank != m.comm->rank) continue;
    const Post& post = m.of(rank);
    if (post.number != m.number || post.kind != kind || post.bytes != m.bytes()) return false;
    last = std::max(last, post.ready);
  }
  deliver(m);
  channel.done = m.number;
  channel.end = m.end = last + transfer_ns(m);
  return true;
}

// An all-gather between the hosts, which blocks.
static void exchange(Comm* comm, const void* from, void* to, size_t bytes) {
  Message m{comm,    SETUP,     static_cast<const char*>(from), static_cast<char*>(to), bytes, INT8, SUM, 0,
            nullptr, SETTING_UP};
  for (;; nap()) {
    std::lock_guard guard(lock);
    if (!m.number) m.number = ++comm->channels[SETTING_UP].issued;
    if (try_to_end(m, 0)) return;
  }
}

static thread_local int depth = 0;
static thread_local std::vector<Message> group;

// Launches one kernel for the calls of the group.
static int flush() {
  if (depth || group.empty()) return SUCCESS;
  static auto& names = *new std::set<std::string>;
  TRACE(cudaLaunchKernelExC_v11060);
  const Message first = group[0];
  std::string name = std::string("ncclDevKernel_") + KIND_NAMES[first.kind];
  if (first.kind <= REDUCE_SCATTER) name += std::string("_Sum_") + TYPE_NAMES[first.type];
  name += first.kind < SEND ? "_RING_LL(ncclDevKernelArgsStorage<4096ul>)" : "(ncclDevKernelArgsStorage<4096ul>)";
  Work work{.kind = Work::KERNEL};
  {
    std::lock_guard guard(lock);
    work.name = names.insert(name).first->c_str();
    // Within a captured graph the calls are numbered when it is replayed.
    if (!stream_of(first.stream)->capture)
      for (Message& m : group) m.number = ++m.comm->channels[m.channel].issued;
  }
  work.end_with_peers = [messages = std::exchange(group, {})](int64_t start) mutable {
    int64_t end = 0;
    for (Message& m : messages)
      if (!m.number) m.number = ++m.comm->channels[m.channel].issued;
    for (Message& m : messages) end = try_to_end(m, start) && end >= 0 ? std::max(end, m.end) : -1;
    return end;
  };
  enqueue(stream_of(first.stream), std::move(work));
  return SUCCESS;
}

static int add(Comm* comm, Kind kind, const void* from, void* to, size_t count, int type, int op, int peer,
               void* stream) {
  int channel = COLLECTIVES;
  if (kind == SEND) channel = comm->channel_between(comm->rank, peer);
  if (kind == RECEIVE) channel = comm->channel_between(peer, comm->rank);
  if (comm->size == 1 || (kind >= SEND && peer == comm->rank)) {  // Alone, NCCL launches no kernel.
    if (from && to && count * TYPE_BYTES[type] <= DATA_LIMIT)
      enqueue(stream_of(stream), {.effect = [=] { memmove(to, from, count * TYPE_BYTES[type]); }});
    return SUCCESS;
  }
  group.push_back(
      {comm, kind, static_cast<const char*>(from), static_cast<char*>(to), count, type, op, peer, stream, channel});
  return flush();
}

static bool has_no_room, shares_a_card;

static Comm* join(const std::string& id, int size, int rank) {
  size_t posts = (FIRST_PAIR + size * size) * size * 2;
  auto* comm = new Comm{id, rank, size, device, static_cast<Post*>(map_shared(id, posts * sizeof(Post)))};
  Endpoint own = own_endpoint();
  comm->ranks.resize(size);
  exchange(comm, &own, comm->ranks.data(), sizeof own);
  std::set<std::pair<int, int>> cards;
  for (const Endpoint& one : comm->ranks)
    if ((shares_a_card = !cards.emplace(one.host, one.card).second)) return nullptr;
  if ((has_no_room = !take_memory(device, BUFFERS_BYTES))) return nullptr;
  nccl_info("%s comm %p rank %d nranks %d cudaDev %d nvmlDev %d busId %x commId 0x%zx - Init COMPLETE",
            "ncclCommInitRankConfig", comm, rank, size, device, own.card, (own.card + 1) << 12,
            std::hash<std::string>()(id));
  if (size > 1) {
    log_connection(comm->ranks, (rank + size - 1) % size, rank, false);
    log_connection(comm->ranks, rank, (rank + 1) % size, true);
  }
  return comm;
}

// Communicators

API int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->text, sizeof id->text, "comm-%d-%ld", getpid(), now());
  return SUCCESS;
}

API int ncclCommInitRank(Comm** out, int size, UniqueId id, int rank) {
  *out = join(id.text, size, rank);
  return *out ? SUCCESS : has_no_room ? CUDA_ERROR : INVALID_USAGE;
}

API int ncclCommInitRankConfig(Comm** out, int size, UniqueId id, int rank) {
  return ncclCommInitRank(out, size, id, rank);
}

API int ncclCommInitRankScalable(Comm** out, int size, int rank, int, UniqueId* ids) {
  return ncclCommInitRank(out, size, ids[0], rank);
}

API int ncclCommSplit(Comm* parent, int color, int key, Comm** out) {
  struct Member {
    int color, key, rank;
  } mine{color, key, parent->rank};
  std::vector<Member> all(parent->size);
  exchange(parent, &mine, all.data(), sizeof mine);
  int size = 0, rank = 0;
  for (Member m : all)
    if (m.color == color) {
      size++;
      rank += std::pair(m.key, m.rank) < std::pair(key, parent->rank);
    }
  auto id = parent->id + "." + std::to_string(parent->channels[SETTING_UP].issued) + "-" + std::to_string(color);
  *out = color < 0 ? nullptr : join(id, size, rank);
  return color >= 0 && has_no_room ? CUDA_ERROR : SUCCESS;
}

API int ncclCommAbort(Comm* comm) {
  std::lock_guard guard(lock);
  if (comm) comm->aborted = true;
  return SUCCESS;
}

API int ncclCommFinalize() { return SUCCESS; }

API int ncclCommDestroy(Comm* comm) {
  take_memory(comm->device, -BUFFERS_BYTES);
  return SUCCESS;
}

API int ncclCommGetAsyncError(Comm*, int* error) {
  *error = SUCCESS;
  return SUCCESS;
}

API int ncclCommCount(Comm* comm, int* size) {
  *size = comm->size;
  return SUCCESS;
}

API int ncclCommUserRank(Comm* comm, int* rank) {
  *rank = comm->rank;
  return SUCCESS;
}

API const char* ncclGetLastError() {
  if (shares_a_card)
    return "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this "
           "configuration.";
  return has_no_room ? "Failed to CUDA calloc 201326592 bytes" : "";
}

API int ncclRedOpCreatePreMulSum(int* op) {
  *op = SCALED_SUM;
  return SUCCESS;
}

API int ncclRedOpDestroy() { return SUCCESS; }

// Calls

API int ncclGroupStart() {
  depth++;
  return SUCCESS;
}

API int ncclGroupEnd() {
  depth--;
  return flush();
}

API int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, Comm* comm, void* stream) {
  return add(comm, ALL_REDUCE, from, to, count, type, op, 0, stream);
}

API int ncclReduce(const void* from, void* to, size_t count, int type, int op, int root, Comm* comm, void* stream) {
  return add(comm, REDUCE, from, to, count, type, op, root, stream);
}

API int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, Comm* comm, void* stream) {
  return add(comm, REDUCE_SCATTER, from, to, count, type, op, 0, stream);
}

API int ncclAllGather(const void* from, void* to, size_t count, int type, Comm* comm, void* stream) {
  return add(comm, ALL_GATHER, from, to, count, type, SUM, 0, stream);
}

API int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Comm* comm, void* stream) {
  return add(comm, BROADCAST, root == comm->rank ? from : nullptr, to, count, type, SUM, root, stream);
}

API int ncclBcast(void* data, size_t count, int type, int root, Comm* comm, void* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

API int ncclSend(const void* from, size_t count, int type, int peer, Comm* comm, void* stream) {
  return add(comm, SEND, from, nullptr, count, type, SUM, peer, stream);
}

API int ncclRecv(void* to, size_t count, int type, int peer, Comm* comm, void* stream) {
  return add(comm, RECEIVE, nullptr, to, count, type, SUM, peer, stream);
}

API int ncclAlltoAll(const char* from, char* to, size_t count, int type, Comm* comm, void* stream) {
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend(from + peer * count * TYPE_BYTES[type], count, type, peer, comm, stream);
    ncclRecv(to + peer * count * TYPE_BYTES[type], count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}
