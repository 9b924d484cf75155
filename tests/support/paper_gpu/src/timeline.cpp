// Streams. Work is settled, which gives it a start and an end, as soon as all that it waits for is settled. That is
// usually at once, and long before the end; only a host that waits for the GPU sleeps until then.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>

#include "gpu.h"

namespace paper {
constexpr int64_t LAUNCH_LATENCY_NS = 4000, SHORTEST_KERNEL_NS = 2000, GAP_NS = 1000;
constexpr double JITTER = 0.01;
// The host blocks when a stream has this much work to do.
constexpr size_t LAUNCH_QUEUE = 1024;
// Traces of real GPUs show the default stream under this number.
constexpr int FIRST_STREAM_ID = 7;
// The handles up to this one name the default stream.
constexpr uintptr_t LAST_SPECIAL_STREAM = 2;

std::recursive_mutex lock;
static auto& streams = *new std::vector<Stream*>;
static Stream* default_streams[MAX_CARDS];
static size_t unsettled = 0;

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

void nap() { usleep(200); }

static void sleep_until(int64_t time) {
  timespec until{time / 1'000'000'000, time % 1'000'000'000};
  while (now() < time) clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, nullptr);
}

static bool settle_first(Stream& stream) {
  Work& work = stream.waiting.front();
  if (work.after && work.after->at < 0) return false;
  int64_t start = std::max({stream.busy_until, work.issued, work.after ? work.after->at : 0});
  int64_t end = work.end_with_peers ? work.end_with_peers(start) : start + work.duration;
  if (end < 0) return false;
  if (work.effect) work.effect();
  if (work.mark) work.mark->at = end;
  stream.busy_until = end;
  if (work.kind) {
    report(stream, work, start, end);
    stream.ends.push_back(end);
    stream.busy_until += GAP_NS;
  }
  stream.waiting.pop_front();
  unsettled--;
  return true;
}

static void settle() {
  for (bool moved = true; moved && unsettled;) {
    moved = false;
    for (Stream* stream : streams)
      while (!stream->waiting.empty() && settle_first(*stream)) moved = true;
  }
}

// Other ranks wait for this one's collectives, even while its host makes no call.
static void settle_in_the_background() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (;; usleep(unsettled ? 500 : 2000)) {
    std::lock_guard guard(lock);
    settle();
  }
}

Stream* new_stream() {
  need_context(device);
  std::lock_guard guard(lock);
  if (streams.empty()) {
    std::thread(settle_in_the_background).detach();
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { new (&lock) std::recursive_mutex; });
  }
  double slowdown = setting("PAPER_GPU_SLOWDOWN", devices()[device], 1);
  return streams.emplace_back(new Stream{FIRST_STREAM_ID + int(streams.size()), device, slowdown});
}

Stream* stream_of(void* handle) {
  if (reinterpret_cast<uintptr_t>(handle) > LAST_SPECIAL_STREAM) return static_cast<Stream*>(handle);
  std::lock_guard guard(lock);
  if (!default_streams[device]) default_streams[device] = new_stream();
  return default_streams[device];
}

void enqueue(Stream* stream, Work work) {
  for (;; nap()) {
    std::lock_guard guard(lock);
    if (stream->capture) return stream->capture->work.push_back(std::move(work));
    int64_t time = now();
    while (!stream->ends.empty() && stream->ends.front() <= time) stream->ends.pop_front();
    if (work.kind && stream->ends.size() + stream->waiting.size() > LAUNCH_QUEUE) continue;
    work.issued = time + (work.kind ? LAUNCH_LATENCY_NS : 0);
    work.correlation = correlation;
    stream->waiting.push_back(std::move(work));
    unsettled++;
    return settle();
  }
}

std::shared_ptr<Mark> mark(Stream* stream) {
  auto made = std::make_shared<Mark>();
  enqueue(stream, {.mark = made});
  return made;
}

static int64_t time_of(const Mark& mark) {
  std::lock_guard guard(lock);
  settle();
  return mark.at;
}

bool is_reached(const Mark& mark) {
  int64_t time = time_of(mark);
  return time >= 0 && time <= now();
}

void wait_for(const Mark& mark) {
  while (time_of(mark) < 0) nap();
  sleep_until(mark.at);
}

void wait_for_device() {
  need_context(device);
  std::vector<std::shared_ptr<Mark>> marks;
  {
    std::lock_guard guard(lock);
    for (Stream* stream : streams)
      if (stream->device == device && !stream->capture && (stream->busy_until > now() || !stream->waiting.empty()))
        marks.push_back(mark(stream));
  }
  for (auto& one : marks) wait_for(*one);
}

void launch(void* handle, const char* name, double nanoseconds, std::function<void()> effect) {
  static thread_local std::minstd_rand generator(getpid());
  Stream* stream = stream_of(handle);
  double factor = std::uniform_real_distribution(1 - JITTER, 1 + JITTER)(generator);
  int64_t duration = (SHORTEST_KERNEL_NS + nanoseconds * stream->slowdown) * factor;
  enqueue(stream, {.kind = Work::KERNEL, .duration = duration, .name = name, .effect = std::move(effect)});
}
}  // namespace paper

// For tests: another process takes its turn on the card, which delays a stream and leaves no event.
API void paperGpuLendCard(int64_t nanoseconds, void* stream) {
  paper::enqueue(paper::stream_of(stream), {.duration = nanoseconds});
}
