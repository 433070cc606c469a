// Picking rows of a table, and the largest elements of a row.
#include "simd.h"

namespace sdjax {

void look_up(const Pool& pool, const Lookup& problem) {
  constexpr i64 kAhead = 4;
  pool.run_ranges(problem.count, 16 * ceil_div(problem.columns, kLanes), [&](i64 begin, i64 end) {
    const Lookup p = problem;  // a copy, which no store can change
    for (i64 row = begin; row < end; ++row) {
      const i64 place = p.places[row], later = p.places[min(row + kAhead, end - 1)];
      for (i64 n = 0; n < p.columns; n += kLanes) {
        prefetch(address_of(p.table, later * p.columns + n));
        const bool inside = place >= 0 && place < p.rows;
        store(p.out + row * p.columns + n,
              inside ? load(p.table + place * p.columns + n, p.columns - n) : splat(p.fill), p.columns - n);
      }
    }
  });
}

void top_k(const Pool& pool, i64 rows, i64 columns, i64 k, const float* x, float* values, std::int32_t* positions) {
  pool.run_ranges(rows, columns + 100 * k, [=](i64 begin, i64 end) {
    // In falling order. Each is a key, and then the position's complement.
    i64* best = scratch<i64>(Scratch::kLeft, k);
    for (i64 row = begin; row < end; ++row) {
      const float* from = x + row * columns;
      for (i64 i = 0; i < k; ++i) best[i] = INT64_MIN;
      for (i64 n = 0; n < columns; n += kLanes) {
        const Ints bits = Ints(load(from + n, columns - n)), keys = bits < 0 ? bits ^ INT32_MAX : bits;
        if (sum_lanes(keys >= static_cast<std::int32_t>(best[k - 1] >> 32) ? splat(1) : Vec{}) == 0) continue;
        for (i64 lane = 0; lane < min(kLanes, columns - n); ++lane) {
          const i64 entry = keys[lane] * (i64{1} << 32) + (INT32_MAX - n - lane);
          if (entry < best[k - 1]) continue;
          i64 i = k - 1;
          for (; i > 0 && best[i - 1] < entry; --i) best[i] = best[i - 1];
          best[i] = entry;
        }
      }
      for (i64 i = 0, at = row * k; i < k; ++i, ++at) {
        positions[at] = INT32_MAX - (best[i] & INT32_MAX), values[at] = from[positions[at]];
      }
    }
  });
}

}  // namespace sdjax
