// The inner loops of every product. Each output is summed in order of depth, whichever tile it falls in.
#include "gemm.h"

namespace sdjax {
namespace {

constexpr i64 kLine = 64, kPanelRowBytes = kPanelWidth * sizeof(float);
// The steps of depth in one iteration. Narrow tiles take several, or the loop's own instructions would hold them up.
constexpr int kSteps = min(4, 4 * kLine / kPanelRowBytes);
constexpr int repeats_for(int vectors) { return kSteps > 1 ? 1 : vectors == 1 ? 4 : vectors == 2 ? 2 : 1; }

constexpr i64 kTilesToFinish = 2;  // at once, while they are in the L1 cache

// Memory to fetch into the cache while a tile is computed.
struct Prefetch {
  std::uintptr_t address;
  i64 step;  // in bytes, for each iteration
};

// Rows x Vectors outputs, from `row` on. The bias, the residual and a clip are applied in registers.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const PanelProduct& p, i64 row, Prefetch ahead, bool clips) {
  const i64 depth = p.depth, b_stride = p.b_stride, out_stride = p.out_stride;
  float* out = p.out + row * out_stride;
  const float* residual = p.epilogue.residual ? p.epilogue.residual + row * out_stride : nullptr;
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec{}; }
  if (p.streams_out) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int line = 0; line < Vectors * kLanes; line += 16) {
        const i64 next_tile = (r + kTileRows) * out_stride + line;
        prefetch(address_of(out, next_tile));
        if (residual) prefetch(address_of(residual, next_tile));
      }
    }
  }

  const float* b = p.b;
  for (i64 tap = 0; tap < p.taps; ++tap) {
    const float* a[Rows];
    if (p.table) {
      const float* const* runs = p.table + row * p.taps + tap * kTileRows;
      if (!runs[0]) {
        b += depth * b_stride;
        continue;
      }
      UNROLL for (int r = 0; r < Rows; ++r) a[r] = runs[r];
    } else {
      UNROLL for (int r = 0; r < Rows; ++r) a[r] = p.a + (row + r) * p.a_stride;
    }
    const auto step = [&](i64 k) __attribute__((always_inline)) {
      Vec weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load(b + v * kLanes);
      b += b_stride;
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(a[r][k]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += x * weights[v];
      }
    };
    i64 k = 0;
    constexpr int kRepeats = repeats_for(Vectors), kCount = kSteps * kRepeats;
    for (; k + kCount <= depth; k += kCount, ahead.address += kRepeats * ahead.step) {
      prefetch(ahead.address);
      if (kRepeats > 1 && ahead.step * kRepeats > kLine) prefetch(ahead.address + kRepeats / 2 * ahead.step);
      UNROLL for (int i = 0; i < kCount; ++i) step(k + i);
    }
    for (; kCount > 1 && k < depth; ++k) step(k);
  }

  const i64 last = p.columns - (Vectors - 1) * kLanes;
  const auto lanes = [last](int v) { return v == Vectors - 1 ? last : kLanes; };
  if (const float* bias = p.epilogue.bias) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec shift = load(bias + v * kLanes, lanes(v));
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] += shift;
    }
  }
  if (residual) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += load(residual + r * out_stride + v * kLanes, lanes(v));
    }
  }
  if (clips) {
    const Vec low = splat(p.epilogue.alpha), high = splat(p.epilogue.beta);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = at_most(at_least(sums[r][v], low), high);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v], lanes(v));
  }
}

template <int Rows = kTileRows, int Vectors = kTileVectors>
ALWAYS_INLINE void multiply_smallest_tile(const PanelProduct& p, i64 row, Prefetch ahead, bool clips) {
  if constexpr (Vectors > 1) {
    if (p.columns <= (Vectors - 1) * kLanes) return multiply_smallest_tile<Rows, Vectors - 1>(p, row, ahead, clips);
  }
  if constexpr (Rows > 1) {
    if (p.rows - row < Rows) return multiply_smallest_tile<Rows - 1, Vectors>(p, row, ahead, clips);
  }
  multiply_tile<Rows, Vectors>(p, row, ahead, clips);
}

// Spreads the fetching of the next panel over all tiles, so that it overlaps with their arithmetic.
Prefetch prefetch_for(const PanelProduct& p, i64 tile, i64 tiles) {
  const Prefetch nothing{address_of(p.b), 0};
  const i64 depth = p.taps * p.depth;
  if (p.streams_a)
    return {address_of(p.a, (tile + 1) * kTileRows * p.a_stride), min(kLine, kSteps * kTileRows * sizeof(float))};
  if (!p.next_b) return nothing;
  if (p.next_b_stride != kPanelWidth) {
    // Each of the first few tiles fetches one of the lines that an iteration reads.
    constexpr i64 kRowLines = ceil_div(kPanelRowBytes, kLine), kLines = kSteps * kRowLines;
    const i64 stride = p.next_b_stride * sizeof(float);
    const Prefetch share{p.next_b + tile / kRowLines * stride + tile % kRowLines * kLine, kSteps * stride};
    if (tiles >= kLines) return tile < kLines ? share : nothing;
    for (i64 k = depth * tile / tiles; k < depth * (tile + 1) / tiles; ++k) {
      UNROLL for (i64 at = 0; at < kPanelRowBytes; at += kLine)
          prefetch(p.next_b + k * p.next_b_stride * sizeof(float) + at);
    }
    return nothing;
  }
  const i64 step = min(kLine, ceil_div(kSteps * kPanelRowBytes, tiles));
  return tile * step < kSteps * kPanelRowBytes ? Prefetch{p.next_b + tile * step * (depth / kSteps), step} : nothing;
}

template <int Columns>
void dot_tile(const float* a, const float* b, i64 b_stride, i64 depth, float* out) {
  Vec sums[Columns] = {};
  for (i64 k = 0; k < depth; k += kLanes) {
    const Vec x = load(a + k, depth - k);
    UNROLL for (int n = 0; n < Columns; ++n) sums[n] += x * load(b + n * b_stride + k, depth - k);
  }
  UNROLL for (int n = 0; n < Columns; ++n) out[n] = sum_lanes(sums[n]);
}

}  // namespace

void multiply_panel(const PanelProduct& p) {
  const bool simple = p.epilogue.is_simple(), clips = p.epilogue.clips();
  const i64 tiles = ceil_div(p.rows, kTileRows);
  for (i64 tile = 0, row = 0; tile < tiles; ++tile, row += kTileRows) {
    multiply_smallest_tile(p, row, prefetch_for(p, tile, tiles), clips);
    if (!simple && (tile % kTilesToFinish == kTilesToFinish - 1 || tile == tiles - 1)) {
      const i64 first = tile / kTilesToFinish * kTilesToFinish * kTileRows, offset = first * p.out_stride;
      finish(p.epilogue.rest().at(offset, 0), p.out + offset, p.out_stride, min(row + kTileRows, p.rows) - first,
             p.columns);
    }
  }
}

void dot_products(const float* a, const float* b, i64 b_stride, i64 depth, i64 columns, float* out) {
  i64 n = 0;
  for (; n + 4 <= columns; n += 4) dot_tile<4>(a, b + n * b_stride, b_stride, depth, out + n);
  for (; n < columns; ++n) dot_tile<1>(a, b + n * b_stride, b_stride, depth, out + n);
}

}  // namespace sdjax
