// The hosts, and what NCCL sends through between two ranks. The variables and the log's lines are NCCL's own.
#include <dlfcn.h>
#include <netdb.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstring>

#include "gpu.h"
using namespace paper;

constexpr const char *HOST_PREFIX = "paper-host-", *ADAPTER = "mlx5_0", *FAST_INTERFACE = "eth1";
// Shared memory reaches this share of the link's speed, and TCP on each interface that share of InfiniBand's.
constexpr double SHARED_MEMORY_SHARE = 0.5, FAST_INTERFACE_SHARE = 0.3, SLOW_INTERFACE_SHARE = 0.05;

API int gethostname(char* name, size_t size) noexcept {
  static auto real = reinterpret_cast<decltype(&gethostname)>(dlsym(RTLD_NEXT, "gethostname"));
  if (!getenv("PAPER_GPU_HOST")) return real(name, size);
  snprintf(name, size, "%s%d", HOST_PREFIX, host());
  return 0;
}

// Every simulated host is the loopback, so that no name server is asked for it.
API int getaddrinfo(const char* name, const char* service, const addrinfo* hints, addrinfo** found) {
  static auto real = reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  return real(name && std::string(name).starts_with(HOST_PREFIX) ? "127.0.0.1" : name, service, hints, found);
}

namespace paper {
int host() { return setting("PAPER_GPU_HOST", 0, 0); }

static std::string text_of(const char* variable) { return getenv(variable) ? getenv(variable) : ""; }

void nccl_info(const char* format, ...) {
  if (strcasecmp(text_of("NCCL_DEBUG").c_str(), "INFO")) return;
  char name[256], said[256];
  gethostname(name, sizeof name);
  name[strcspn(name, ".")] = 0;
  std::string path = text_of("NCCL_DEBUG_FILE");
  if (size_t at = path.find("%h"); at != path.npos) path.replace(at, 2, name);
  if (size_t at = path.find("%p"); at != path.npos) path.replace(at, 2, std::to_string(getpid()));
  static FILE* file = path.empty() ? nullptr : fopen(path.c_str(), "w");
  va_list values;
  va_start(values, format);
  vsnprintf(said, sizeof said, format, values);
  va_end(values);
  dprintf(file ? fileno(file) : STDOUT_FILENO, "%s:%d:%d [%d] NCCL INFO %s\n", name, getpid(), gettid(), device, said);
}

static bool is_set(const char* variable, const char* full_stop = ".") {
  if (getenv(variable)) nccl_info("%s set by environment to %s%s", variable, getenv(variable), full_stop);
  return setting(variable, 0, 0);
}

// A variable lists the starts of names. After a caret, it lists those to leave out.
static bool allows(const char* variable, const std::string& name) {
  auto starts = listed_in(variable);
  if (starts.empty()) return true;
  bool leaves_out = starts[0].starts_with('^');
  starts[0].erase(0, starts[0].find_first_not_of("^="));
  return leaves_out != std::ranges::any_of(starts, [&](auto& start) { return name.starts_with(start); });
}

static bool finds_infiniband() {
  if (!strcasecmp(text_of("NCCL_NET").c_str(), "Socket")) return false;
  if (is_set("NCCL_IB_DISABLE") || has_quirk("no_verbs")) return false;
  if (getenv("NCCL_IB_HCA")) nccl_info("NCCL_IB_HCA set to %s", getenv("NCCL_IB_HCA"));
  if (has_quirk("no_infiniband") || !allows("NCCL_IB_HCA", ADAPTER)) {
    nccl_info("NET/IB : No device found.");
    return false;
  }
  nccl_info("NET/IB : Using [0]%s:1/IB [RO]; OOB eth0:127.0.0.1<0>", ADAPTER);
  return true;
}

Endpoint own_endpoint() {
  if (const char* names = getenv("NCCL_SOCKET_IFNAME")) nccl_info("NCCL_SOCKET_IFNAME set by environment to %s", names);
  Endpoint own{.host = host(), .card = devices()[device], .has_infiniband = finds_infiniband()};
  own.has_fast_interface = !allows("NCCL_SOCKET_IFNAME", "eth0") && allows("NCCL_SOCKET_IFNAME", FAST_INTERFACE);
  if (!own.has_infiniband)
    nccl_info("NET/Socket : Using [0]%s:127.0.0.1<0>", own.has_fast_interface ? FAST_INTERFACE : "eth0");
  nccl_info("Using network %s", own.has_infiniband ? "IB" : "Socket");
  own.has_p2p = !is_set("NCCL_P2P_DISABLE", "") && !has_quirk("isolated");
  own.has_shared_memory = !is_set("NCCL_SHM_DISABLE") && !has_quirk("isolated");
  return own;
}

enum Transport { P2P, SHARED_MEMORY, INFINIBAND, SOCKETS };

static Transport transport(const Endpoint& one, const Endpoint& other) {
  if (one.host == other.host && one.has_p2p && other.has_p2p) return P2P;
  if (one.host == other.host && one.has_shared_memory && other.has_shared_memory) return SHARED_MEMORY;
  return one.has_infiniband && other.has_infiniband ? INFINIBAND : SOCKETS;
}

double bytes_per_ns(const Endpoint& one, const Endpoint& other) {
  // They are read for each call, so that a job can play other traffic on the link.
  double link = setting("PAPER_GPU_LINK_GBYTES", 0, 20), network = setting("PAPER_GPU_NETWORK_GBYTES", 0, 10);
  double tcp_share = one.has_fast_interface && other.has_fast_interface ? FAST_INTERFACE_SHARE : SLOW_INTERFACE_SHARE;
  const double speeds[] = {link, link * SHARED_MEMORY_SHARE, network, network * tcp_share};
  return speeds[transport(one, other)];
}

void log_connection(const std::vector<Endpoint>& ranks, int from, int to, bool is_sender) {
  const Endpoint &one = ranks[from], &other = ranks[to];
  Transport kind = transport(one, other);
  if (kind >= INFINIBAND)
    nccl_info("Channel 00/0 : %d[%d] -> %d[%d] [%s] via NET/%s/0", from, one.card, to, other.card,
              is_sender ? "send" : "receive", kind == SOCKETS ? "Socket" : "IB");
  else if (is_sender)
    nccl_info("Channel 00%s : %d[%d] -> %d[%d] via %s", kind == P2P ? "/0" : "", from, one.card, to, other.card,
              kind == P2P ? "P2P/CUMEM" : "SHM/direct");
}
}  // namespace paper
