// Softmax and normalization along the last axis, and means and group norms across it.
#include "gemm.h"

namespace sdjax {
namespace {

// The sum of term(offset, lanes) over a row. It is summed in blocks, so that a long row loses little precision.
template <class Term>
ALWAYS_INLINE float sum_row(i64 size, Term term) {
  constexpr i64 kBlock = 64 * kLanes;
  const i64 whole = size / kLanes * kLanes;
  double total = 0;
  for (i64 start = 0; start < whole; start += kBlock) {
    Vec even{}, odd{};
    i64 n = start;
    for (const i64 end = min(whole, start + kBlock); n + kLanes < end; n += 2 * kLanes) {
      even += term(n, kLanes), odd += term(n + kLanes, kLanes);
    }
    if (n < min(whole, start + kBlock)) even += term(n, kLanes);
    total += sum_lanes(even + odd);
  }
  if (whole < size) total += sum_lanes(first_lanes(size - whole) ? term(whole, size - whole) : Vec{});
  return static_cast<float>(total);
}

// Each step runs over a few rows, so that one row's long chain of dependent operations overlaps with the next's.
constexpr i64 kRowsAtOnce = 8;

void normalize_rows(const Normalization& p, const float* rows, i64 count, float* out) {
  const i64 size = p.columns;
  const float *gain = p.gain, *bias = p.bias;
  float means[kRowsAtOnce] = {}, roots[kRowsAtOnce];
  for (i64 i = 0; i < count && p.centered; ++i) {
    means[i] = sum_row(size, [x = rows + i * size](i64 n, i64 lanes) { return load(x + n, lanes); }) / size;
  }
  for (i64 i = 0; i < count; ++i) {
    const float squares = sum_row(size, [x = rows + i * size, mean = means[i]](i64 n, i64 lanes) {
      const Vec deviation = load(x + n, lanes) - mean;
      return deviation * deviation;
    });
    roots[i] = __builtin_sqrtf(squares / size + p.epsilon);
  }
  for (i64 i = 0; i < count; ++i, rows += size, out += size) {
    const Vec mean = splat(means[i]), root = splat(roots[i]);
    for (i64 n = 0; n < size; n += kLanes) {
      Vec y = (load(rows + n, size - n) - mean) / root;  // as lax does: a product with the inverse rounds twice
      if (gain) y *= load(gain + n, size - n);
      if (bias) y += load(bias + n, size - n);
      store(out + n, y, size - n);
    }
  }
}

// Sums each `block` of rows. The result is [batch, blocks, columns].
void sum_blocks(const Pool& pool, const ColumnMeans& p, i64 block) {
  const i64 blocks = ceil_div(p.rows, block), panels = ceil_div(p.columns, kPanelWidth);
  pool.run_ranges(p.batch * blocks * panels, 4 * kTileVectors * block, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      const i64 part = index / panels, n = index % panels * kPanelWidth, first = part % blocks * block;
      const float* x = p.x + (part / blocks * p.rows + first) * p.columns + n;
      const i64 columns = p.columns - n;
      Vec sums[kTileVectors] = {};
      for (i64 row = 0, rows = min(block, p.rows - first); row < rows; ++row) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          if (v * kLanes < columns) sums[v] += load(x + row * p.columns + v * kLanes, columns - v * kLanes);
        }
      }
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        if (v * kLanes < columns)
          store(p.out + part * p.columns + n + v * kLanes, sums[v] / p.divisor, columns - v * kLanes);
      }
    }
  });
}

// The sum of term(row) for some rows, in several chains.
template <class Term>
ALWAYS_INLINE Vec sum_column(i64 rows, Term term) {
  Vec sums[4] = {};
  i64 row = 0;
  for (; row + 4 <= rows; row += 4) {
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += term(row + i);
  }
  for (; row < rows; ++row) sums[0] += term(row);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Each column's mean, and the sum of its squared deviations from that.
void column_moments(const float* x, i64 rows, i64 columns, float* means, float* squares) {
  for (i64 n = 0; n < columns; n += kLanes) {
    const auto read = [=](i64 row) { return load(x + row * columns + n, columns - n); };
    const Vec mean = sum_column(rows, read) / static_cast<float>(rows);
    store(means + n, mean, columns - n);
    store(squares + n, sum_column(rows, [=](i64 row) { return (read(row) - mean) * (read(row) - mean); }), columns - n);
  }
}

}  // namespace

// The moments of blocks of rows are merged, so x is read once for both, and a large mean cancels nothing.
void group_norm(const Pool& pool, const GroupNorm& p) {
  const i64 block = even_piece(p.rows, 128), blocks = ceil_div(p.rows, block), columns = p.columns;
  const i64 parts = p.batch * blocks, width = columns / p.groups, cost = 4 * block * ceil_div(columns, kLanes);
  float* means = scratch(Scratch::kResults, (2 * parts + 3 * p.batch) * columns);
  float *squares = means + parts * columns, *centers = squares + parts * columns;
  float *scales = centers + p.batch * columns, *shifts = scales + p.batch * columns;
  const auto first_row = [&](i64 part) { return part / blocks * p.rows + part % blocks * block; };
  const auto rows_in = [&](i64 part) { return min(block, p.rows - part % blocks * block); };
  pool.run_ranges(parts, cost, [&](i64 begin, i64 end) {
    for (i64 part = begin, at = begin * columns; part < end; ++part, at += columns) {
      column_moments(p.x + first_row(part) * columns, rows_in(part), columns, means + at, squares + at);
    }
  });
  pool.run_ranges(p.batch * p.groups, 8 * blocks * width, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      const i64 image = index / p.groups, group = index % p.groups;
      const auto average = [&](auto term) {
        double total = 0;
        for (i64 i = 0, at = image * blocks * columns + group * width; i < blocks; ++i, at += columns) {
          for (i64 n = at; n < at + width; ++n) total += term(n, static_cast<double>(min(block, p.rows - i * block)));
        }
        return total / (p.rows * width);
      };
      const double mean = average([=](i64 n, double rows) { return rows * means[n]; });
      const double variance =
          average([=](i64 n, double rows) { return squares[n] + rows * (means[n] - mean) * (means[n] - mean); });
      for (i64 n = index * width; n < (index + 1) * width; ++n) {
        centers[n] = mean, scales[n] = p.gain[group] / __builtin_sqrt(variance + p.epsilon), shifts[n] = p.bias[group];
      }
    }
  });
  pool.run_ranges(parts, 3 * cost, [&](i64 begin, i64 end) {
    for (i64 part = begin, step = round_up(ceil_div(kCachedBlock, columns), kTileRows); part < end; ++part) {
      Epilogue standardize;
      const i64 own = part / blocks * columns;
      standardize.center = centers + own, standardize.scale = scales + own, standardize.shift = shifts + own;
      for (i64 row = first_row(part), last = row + rows_in(part); row < last; row += step) {
        const i64 at = row * columns, rows = min(step, last - row);
        finish(standardize, p.out + at, columns, rows, columns, {p.x + at, columns, 1});
        finish(p.epilogue.at(at, 0), p.out + at, columns, rows, columns);
      }
    }
  });
}

// Sums of a few rows at a time are summed in turn, so that a long column loses little precision.
void column_means(const Pool& pool, const ColumnMeans& problem) {
  constexpr i64 kBlock = 32;
  ColumnMeans p = problem;
  for (bool even = true; p.rows > kBlock; even = !even) {
    const i64 blocks = ceil_div(p.rows, kBlock);
    float* sums = scratch(even ? Scratch::kOperands : Scratch::kResults, p.batch * blocks * p.columns);
    sum_blocks(pool, {p.batch, p.rows, p.columns, p.x, 1, sums}, even_piece(p.rows, kBlock));
    p.x = sums, p.rows = blocks;
  }
  sum_blocks(pool, p, p.rows);
}

float row_maximum(const float* row, i64 size) {
  Vec maxima = splat(-kInfinity);
  i64 n = 0;
  for (; n + kLanes <= size; n += kLanes) maxima = at_least(maxima, load(row + n));
  if (n < size) maxima = at_least(maxima, first_lanes(size - n) ? load(row + n, size - n) : maxima);
  const float maximum = max_lanes(maxima);
  return maximum == -kInfinity ? 0 : maximum;
}

float exponentiate_row(const float* row, i64 size, float maximum, float* out) {
  return sum_row(size, [=](i64 at, i64 lanes) {
    const Vec e = exp_negative(load(row + at, lanes) - maximum);
    store(out + at, e, lanes);
    return e;
  });
}

void scale_row(float* row, i64 size, float scale) {
  for (i64 n = 0; n < size; n += kLanes) store(row + n, load(row + n, size - n) * scale, size - n);
}

void softmax(const Pool& pool, i64 rows, i64 columns, const float* x, float* out) {
  pool.run_ranges(rows, 20 * ceil_div(columns, kLanes) + 40, [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const float* from = x + row * columns;
      float* to = out + row * columns;
      scale_row(to, columns, 1 / exponentiate_row(from, columns, row_maximum(from, columns), to));
    }
  });
}

// The largest term is kept out of the sum, so that the log of a probability near 1 does not round to 0.
void log_softmax(const Pool& pool, i64 rows, i64 columns, const float* x, float* out) {
  pool.run_ranges(rows, 20 * ceil_div(columns, kLanes) + 80, [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const float *from = x + row * columns, maximum = row_maximum(from, columns);
      const auto shifted = [=](i64 n, i64 lanes) { return load(from + n, lanes) - maximum; };
      const float ties = sum_row(columns, [=](i64 n, i64 lanes) { return shifted(n, lanes) == 0 ? splat(1) : Vec{}; });
      const float rest = sum_row(
          columns, [=](i64 n, i64 lanes) { return shifted(n, lanes) == 0 ? Vec{} : exp_negative(shifted(n, lanes)); });
      const float logarithm = __builtin_log1pf(rest + (ties - 1));
      float* to = out + row * columns;
      for (i64 n = 0; n < columns; n += kLanes) store(to + n, shifted(n, columns - n) - logarithm, columns - n);
    }
  });
}

float l1_norm(const Pool& pool, i64 size, const float* x) {
  constexpr i64 kBlock = 1 << 13;  // cut by the size alone, so that the threads change no sum
  const i64 blocks = ceil_div(size, kBlock);
  float* sums = scratch(Scratch::kResults, blocks);
  pool.run_ranges(blocks, 4 * kBlock / kLanes, [=](i64 begin, i64 end) {
    for (i64 block = begin; block < end; ++block) {
      const float* from = x + block * kBlock;
      sums[block] =
          sum_row(min(kBlock, size - block * kBlock), [=](i64 n, i64 lanes) { return abs(load(from + n, lanes)); });
    }
  });
  return sum_row(blocks, [=](i64 n, i64 lanes) { return load(sums + n, lanes); });
}

void normalize(const Pool& pool, const Normalization& p) {
  pool.run_ranges(p.rows, 10 * ceil_div(p.columns, kLanes) + 80, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; row += kRowsAtOnce) {
      normalize_rows(p, p.x + row * p.columns, min(kRowsAtOnce, end - row), p.out + row * p.columns);
    }
  });
}

}  // namespace sdjax
