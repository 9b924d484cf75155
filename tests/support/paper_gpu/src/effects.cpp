// The few kernels that do run, because a job cannot go on without their results. They are known by their mangled
// names, and their arguments are read as torch 2.14 lays them out, so look here first when a new torch fails.
#include <cstring>
#include <numeric>

#include "gpu.h"

namespace paper {
using Effect = std::function<void()>;

// A kernel's argument, or an element of it if it is read as an array.
template <class T>
static T argument(void** arguments, int number, int element = 0) {
  return static_cast<T*>(arguments[number])[element];
}

// `cat` of short vectors, with which torch sends Python objects. Its second argument has an array of pointers, and
// then arrays of offsets, sizes and counts.
static Effect concatenation(const char* name, void** arguments, unsigned inputs) {
  unsigned element_bytes, dimensions, slots;
  const char* type = strstr(name, "10OpaqueTypeILj");
  if (!type || sscanf(type, "10OpaqueTypeILj%uEEEjLi%uELi%uE", &element_bytes, &dimensions, &slots) != 3) return {};
  if (dimensions != 1) return {};
  auto sources = static_cast<char**>(arguments[1]);
  auto counts = reinterpret_cast<unsigned*>(sources + slots) + 2 * slots;
  std::vector<std::pair<char*, size_t>> parts;
  for (unsigned i = 0; i < inputs; i++) parts.emplace_back(sources[i], size_t(counts[i]) * element_bytes);
  return [parts, start = argument<char*>(arguments, 0)] {
    char* to = start;
    for (auto [from, bytes] : parts) {
      if (bytes <= DATA_LIMIT) memcpy(to, from, bytes);
      to += bytes;
    }
  };
}

// The sum of a few int64, which is those objects' size. The numbers are the places of `ReduceOp`'s fields.
static Effect sum(void** arguments) {
  int count = argument<int>(arguments, 0, 5);
  int64_t *from = argument<int64_t*>(arguments, 0, 124), *to = argument<int64_t*>(arguments, 0, 125);
  if (!is_allocated(from) || !is_allocated(to) || count < 1 || count > 64) return {};
  return [=] { *to = std::accumulate(from, from + count, int64_t(0)); };
}

// One int64 plus another, or plus a constant, which is their offsets.
static Effect addition(void** arguments, bool is_of_tensors) {
  if (argument<int>(arguments, 0) != 1) return {};
  int64_t *to = argument<int64_t*>(arguments, 2, 0), *from = argument<int64_t*>(arguments, 2, 1);
  if (is_of_tensors) return [=, other = argument<int64_t*>(arguments, 2, 2)] { *to = *from + *other; };
  return [=, constant = argument<int64_t>(arguments, 1)] { *to = *from + constant; };
}

// A short mask selects everything.
static Effect count_of_nonzeros(void** arguments) {
  return [to = argument<int*>(arguments, 1), count = argument<int>(arguments, 2)] { *to = count; };
}

// `fill_`, so that flags such as GradScaler's start at their value. The letter is the type's mangled name.
static Effect fill(char letter, void** arguments) {
  size_t size = strchr("dlm", letter) ? 8 : strchr("fij", letter) ? 4 : strchr("bha", letter) ? 1 : 2;
  size_t count = argument<int>(arguments, 0);
  if (count * size > DATA_LIMIT) return {};
  return [=, to = argument<char*>(arguments, 2), value = std::string(static_cast<char*>(arguments[1]), size)] {
    for (size_t i = 0; i < count; i++) memcpy(to + i * size, value.data(), size);
  };
}

Effect effect_of(const char* name, void** arguments, unsigned grid_height) {
  auto has = [name](const char* part) { return strstr(name, part); };
  if (has("reduce_kernel") && has("sum_functorIlll")) return sum(arguments);
  if (has("_elementwise_kernel") && has("CUDAFunctor_addIl")) return addition(arguments, true);
  if (has("_elementwise_kernel") && has("CUDAFunctorOnSelf_addIl")) return addition(arguments, false);
  if (has("CatArrayBatchedCopy")) return concatenation(name, arguments, grid_height);
  if (has("DeviceReduceSingleTileKernel") && has("NonZeroOp")) return count_of_nonzeros(arguments);
  if (const char* functor = has("11FillFunctorI"); functor && has("vectorized_elementwise_kernel"))
    return fill(functor[strlen("11FillFunctorI")], arguments);
  return {};
}
}  // namespace paper
