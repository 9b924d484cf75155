/* Preloaded, it counts the bytes of torch's CPU tensors on all threads. The profiler misses what gloo's threads free. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>

static atomic_long live, peak;

/* c10::alloc_cpu */
void *_ZN3c109alloc_cpuEm(size_t size) {
  void *block = NULL;
  if (!size || posix_memalign(&block, 64, size)) return NULL;
  long now = live += malloc_usable_size(block), seen = peak;
  while (now > seen && !atomic_compare_exchange_weak(&peak, &seen, now)) {
  }
  return block;
}

/* c10::free_cpu */
void _ZN3c108free_cpuEPv(void *block) {
  live -= malloc_usable_size(block);
  free(block);
}

/* Returns the peak since the last call, and starts a new one. */
long take_peak(void) { return atomic_exchange(&peak, live); }
