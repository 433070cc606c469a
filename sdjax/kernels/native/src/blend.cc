// Linear and cubic resizing, one axis at a time. XLA fuses the axes, and so interpolates each neighbour again.
#include "simd.h"

namespace sdjax {
namespace {

// The sum for one new position, where read(place) gives a float or a vector.
template <class Read>
ALWAYS_INLINE auto weighted_sum(const Blend& p, i64 position, Read read) {
  auto sum = -decltype(read(0)){};
  for (i64 at = position; at < p.taps * p.new_size; at += p.new_size) {
    if (p.places[at] >= 0 && p.places[at] < p.old_size) sum += read(p.places[at]) * p.weights[at];
  }
  return sum;
}

}  // namespace

void blend(const Pool& pool, const Blend& problem) {
  const i64 cost = (4 * problem.taps + 4) * ceil_div(problem.inner, kLanes);
  pool.run_ranges(problem.outer * problem.new_size, cost, [&](i64 begin, i64 end) {
    const Blend p = problem;  // a copy, which no store can change
    const float* x = p.x + begin / p.new_size * p.old_size * p.inner;
    for (i64 row = begin, position = begin % p.new_size; row < end; ++row) {
      if (p.inner == 1) p.out[row] = weighted_sum(p, position, [=](i64 place) { return x[place]; });
      for (i64 n = 0; p.inner > 1 && n < p.inner; n += kLanes) {
        const auto read = [&](i64 place) { return load(x + place * p.inner + n, p.inner - n); };
        store(p.out + row * p.inner + n, weighted_sum(p, position, read), p.inner - n);
      }
      if (++position == p.new_size) position = 0, x += p.old_size * p.inner;
    }
  });
}

}  // namespace sdjax
