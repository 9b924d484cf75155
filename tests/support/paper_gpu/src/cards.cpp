// The host's cards. A file that all processes map says who holds how much on each.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <sstream>

#include "gpu.h"

namespace paper {
constexpr int64_t CONTEXT_BYTES = 414 * MIB;
// The most contexts that a card can have had. Those of processes that ended keep their slots.
constexpr size_t SLOTS = 256;

bool is_initialised = false;
thread_local int device = 0;
thread_local bool has_current_context = false;

std::vector<std::string> listed_in(const char* variable) {
  const char* text = getenv(variable);
  std::stringstream in(text ? text : "");
  std::vector<std::string> parts;
  for (std::string part; std::getline(in, part, ',');) parts.push_back(part);
  return parts;
}

double setting(const char* variable, int card, double otherwise) {
  auto values = listed_in(variable);
  return values.empty() ? otherwise : atof(values[card % values.size()].c_str());
}

bool has_quirk(const char* name) {
  auto quirks = listed_in("PAPER_GPU_QUIRKS");
  return std::find(quirks.begin(), quirks.end(), name) != quirks.end();
}

void* map_shared(const std::string& name, size_t bytes) {
  const char* folder = getenv("PAPER_GPU_DIR");
  int file = folder ? open((folder + ("/" + name)).c_str(), O_RDWR | O_CREAT, 0600) : -1;
  if (file < 0 || ftruncate(file, bytes)) {
    perror("The paper GPU cannot write to PAPER_GPU_DIR");
    abort();
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return memory;
}

struct Slot {
  std::atomic<int> pid;
  std::atomic<int64_t> bytes;
};
// This process's contexts, by device.
static Slot* own[MAX_CARDS];

static Slot* slots(int card) {
  static auto* all = static_cast<Slot*>(map_shared("cards" + std::to_string(host()), sizeof(Slot) * SLOTS * MAX_CARDS));
  return all + card * SLOTS;
}

int card_count() { return setting("PAPER_GPU_COUNT", 0, 2); }
int64_t capacity(int card) { return setting("PAPER_GPU_MIB", card, 40960) * MIB; }
bool is_mig(int card) { return card == card_count() - 1 && has_quirk("mig"); }

void card_uuid(int card, char* bytes) {
  for (int i = 0; i < 16; i++) bytes[i] = 17 * i + card + 1 + i * host();
}

void instance_uuid(int card, char* bytes) { card_uuid(is_mig(card) ? MAX_CARDS + card : card, bytes); }

std::vector<Process> processes(int card) {
  std::vector<Process> found;
  for (Slot* slot = slots(card); slot < slots(card) + SLOTS && slot->pid; slot++)
    if (kill(slot->pid, 0) == 0) found.push_back({slot->pid, slot->bytes});
  return found;
}

int64_t used(int card) {
  int64_t total = 0;
  for (auto process : processes(card)) total += process.bytes;
  return total;
}

static std::vector<int> visible_cards() {
  std::vector<int> cards;
  if (!getenv("CUDA_VISIBLE_DEVICES"))
    for (int card = 0; card < card_count(); card++) cards.push_back(card);
  for (auto& text : listed_in("CUDA_VISIBLE_DEVICES"))
    if (int card = atoi(text.c_str()); card >= 0 && card < card_count()) cards.push_back(card);
  return cards;
}

const std::vector<int>& devices() {
  // Here and elsewhere, state is never destroyed: torch's own destructors still call in at exit.
  static const auto& cards = *new std::vector(visible_cards());
  is_initialised = true;
  return cards;
}

bool has_context(int device) { return own[device] && own[device]->pid == getpid(); }

void need_context(int device) {
  has_current_context = true;
  if (own[device]) return;
  std::lock_guard guard(lock);
  for (Slot* slot = slots(devices()[device]); !own[device]; slot++)
    if (int unused = 0; slot->pid.compare_exchange_strong(unused, getpid())) {
      slot->bytes = CONTEXT_BYTES;
      own[device] = slot;
    }
}

bool take_memory(int device, int64_t bytes) {
  need_context(device);
  int card = devices()[device];
  if (bytes > 0 && used(card) + bytes > capacity(card)) return false;
  own[device]->bytes += bytes;
  return true;
}
}  // namespace paper
