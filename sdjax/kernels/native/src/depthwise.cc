// Windows whose results fill the vectors with channels: depthwise convolutions, those with small groups, and pools.
#include "gemm.h"

namespace sdjax {
namespace {

constexpr int kPixels = 8;  // in a tile

enum Kind { kDepthwise, kGrouped, kSum, kMaximum };

// Some neighbouring tiles in one line of the result.
struct Run {
  const float* const* columns;  // the pixels that the first tile reads, in each row of the window
  i64 offset, pixels;
  float divisor;
};

// Computes a tile for one vector of channels, which lies `at` elements after each of the `columns`.
// With a Width and a Stride, neighbouring windows share those pixels. Without, each tap has kPixels of its own.
template <Kind kind, int Width, int Stride>
ALWAYS_INLINE void reduce_tile(const Convolution& c, const float* const* columns, i64 at, const float* weights,
                               i64 depth, i64 lanes, Vec (&results)[kPixels]) {
  constexpr int kTaps = Width ? Width : 1, kSpan = Width ? (kPixels - 1) * Stride + Width : kPixels;
  UNROLL for (Vec& result : results) result = splat(kind == kMaximum ? -kInfinity : 0);
  // A group's channels lie in one vector. Each in turn is spread over its group's lanes.
  Ints member = lane_numbers() & -static_cast<std::int32_t>(depth);
  for (i64 k = 0; k < depth; ++k, member += 1) {
    for (i64 row = 0, rows = c.y.kernel * (Width ? 1 : c.x.kernel); row < rows; ++row) {
      Vec w[kTaps] = {};
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        if (kind <= kGrouped) w[tap] = load(weights + ((row * kTaps + tap) * depth + k) * c.channels, lanes);
      }
      UNROLL for (int j = 0; j < kSpan; ++j) {
        Vec x = load(columns[row * kSpan + j] + at, lanes);
        if (kind == kGrouped) x = PICK_LANES(x, member);
        UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          const int i = (j - tap) / Stride;
          if (j < tap || (j - tap) % Stride || i >= kPixels) continue;
          if (kind == kMaximum) {
            results[i] = x == x ? at_least(results[i], x) : x;
          } else {
            results[i] += kind == kSum ? x : x * w[tap];
          }
        }
      }
    }
  }
}

template <Kind kind, int Width = 0, int Stride = 1>
void reduce_run(const Convolution& c, Run run) {
  const i64 channels = c.channels, depth = kind == kGrouped ? channels / c.groups : 1, step = c.x.stride * channels;
  const float *weights = c.weights.matrix.data, *biases = c.epilogue.bias, *residual = c.epilogue.residual;
  const bool simple = c.epilogue.is_simple(), clips = c.epilogue.clips();
  const Vec low = splat(clips ? c.epilogue.alpha : -kInfinity), high = splat(clips ? c.epilogue.beta : kInfinity);
  float* const out = c.out;
  for (i64 first = 0; first < run.pixels; first += kPixels) {
    const i64 offset = run.offset + first * channels, pixels = min(kPixels, run.pixels - first);
    const auto vector = [&](i64 n, i64 lanes) __attribute__((always_inline)) {
      Vec results[kPixels];
      const float* own = kind <= kGrouped ? weights + n : nullptr;
      reduce_tile<kind, Width, Stride>(c, run.columns, first * step + n, own, depth, lanes, results);
      const Vec bias = biases ? load(biases + n, lanes) : -Vec{};
      UNROLL for (int i = 0; i < kPixels; ++i) {
        if (i >= pixels) break;
        Vec y = kind == kSum ? results[i] / run.divisor : results[i];
        if (biases) y += bias;
        if (residual) y += load(residual + offset + i * channels + n, lanes);
        store(out + offset + i * channels + n, clips ? at_most(at_least(y, low), high) : y, lanes);
      }
    };
    i64 n = 0;
    for (; n + kLanes <= channels; n += kLanes) vector(n, kLanes);
    if (n < channels) vector(n, channels - n);
    if (!simple) finish(c.epilogue.rest().at(offset, 0), out + offset, channels, pixels, channels);
  }
}

using Reducer = void (*)(const Convolution&, Run);

// The reducer is `shared` if it has a Width.
void reduce_lines(const Pool& pool, const Convolution& c, Reducer reduce, bool shared, float fill, float divisor) {
  const Axis across = c.x;
  const i64 tiles = ceil_div(across.out, kPixels), channels = c.channels;
  const i64 span = shared ? (kPixels - 1) * across.stride + across.kernel : kPixels * across.kernel;
  const i64 cost = kPixels * (c.y.kernel * across.kernel * channels / c.groups + 8) * ceil_div(channels, kLanes);
  const auto is_inside = [&](i64 tile) {
    return across.is_inside(tile * kPixels) && across.is_inside(tile * kPixels + kPixels - 1);
  };
  pool.run_ranges(c.batch * c.y.out * tiles, cost, [&](i64 begin, i64 end) {
    float* padding = scratch(Scratch::kRight, channels);
    i64* offsets = scratch<i64>(Scratch::kLeft, span);  // of a tile's pixels within a line, or negative
    const float** columns = scratch<const float*>(Scratch::kTable, c.y.kernel * span);
    for (i64 n = 0; n < channels; n += kLanes) store(padding + n, splat(fill), channels - n);
    for (i64 line = begin / tiles, image = line / c.y.out, y = line % c.y.out; line * tiles < end; ++line) {
      for (i64 tile = max(begin - line * tiles, 0), last = min(end - line * tiles, tiles); tile < last;) {
        const i64 x = tile * kPixels;
        for (i64 j = 0; j < span; ++j) {
          offsets[j] = (shared ? across.source(x, j) : across.source(x + j % kPixels, j / kPixels)) * channels;
        }
        for (i64 tap = 0; tap < c.y.kernel; ++tap) {
          const i64 from = c.y.source(y, tap);
          const float* row = from < 0 ? nullptr : c.images + (image * c.y.in + from) * across.in * channels;
          for (i64 j = 0; j < span; ++j) columns[tap * span + j] = row && offsets[j] >= 0 ? row + offsets[j] : padding;
        }
        // Tiles that read no padding share the first one's table.
        for (const bool inside = c.y.is_inside(y) && is_inside(tile); ++tile < last && inside && is_inside(tile);) {
        }
        reduce(c, {columns, (line * across.out + x) * channels, min(tile * kPixels, across.out) - x, divisor});
      }
      if (++y == c.y.out) y = 0, ++image;
    }
  });
}

Range lines_read(const Axis& y, Range lines) { return y.read_by(lines, y.in); }

// Some lines of one image's result, from the lines that they read.
Convolution band_of(Convolution c, Range lines, const float* images, float* out) {
  c.batch = 1, c.y = c.y.part(lines, lines_read(c.y, lines)), c.images = images, c.out = out, c.is_band = true;
  return c;
}

}  // namespace

void banded(const Pool& pool, const Convolution& first, const Convolution& second, bool maximum, float divisor) {
  constexpr i64 kBandSize = 1 << 16, kLinesInTask = 24;  // neighbouring tasks compute the lines that they share twice
  const Axis y = second.y;
  const i64 size = second.x.in * second.channels, reach = (y.kernel - 1) * y.dilation + 1, total = second.batch * y.out;
  const i64 step = max(kBandSize / max(size, 1) - reach, 0) / y.stride + 1;
  const i64 tasks = min(total, pool.threads * clamp(total / pool.threads / kLinesInTask, 1, 8));
  pool.run(tasks, [&](i64 task) {
    float* band = scratch(Scratch::kOperands, min((step - 1) * y.stride + reach, y.in) * size + 1);
    Range held{0, 0};
    for (i64 at = total * task / tasks, end = total * (task + 1) / tasks; at < end;) {
      const i64 image = at / y.out, top = at % y.out, offset = at * second.x.out * second.channels;
      const Range lines{top, min(top + min(step, end - at), y.out)}, read = lines_read(y, lines);
      const Range fresh{top ? clamp(held.end, read.begin, read.end) : read.begin, read.end};
      const i64 kept = (fresh.begin - read.begin) * size;
      if (kept) std::memmove(band, band + (read.begin - held.begin) * size, kept * sizeof(float));
      const i64 line = image * first.y.in + lines_read(first.y, fresh).begin;
      const float* images = first.images + line * first.x.in * first.channels;
      if (fresh.size() && size) convolve({}, band_of(first, fresh, images, band + kept));
      Convolution part = band_of(second, lines, band, second.out + offset);
      part.epilogue = second.epilogue.at(offset, 0);
      part.weights.matrix.data ? depthwise({}, part) : reduce_windows({}, part, maximum, divisor);
      held = read, at += lines.size();
    }
  });
}

void depthwise(const Pool& pool, const Convolution& c) {
  const auto is = [&](i64 kernel, i64 stride) {
    return c.x.kernel == kernel && c.x.stride == stride && c.x.dilation == 1;
  };
  const bool grouped = c.groups < c.channels;
  const Reducer any = grouped ? reduce_run<kGrouped> : reduce_run<kDepthwise>;
  const Reducer reduce = is(3, 1)   ? (grouped ? reduce_run<kGrouped, 3> : reduce_run<kDepthwise, 3>)
                         : grouped  ? any
                         : is(3, 2) ? reduce_run<kDepthwise, 3, 2>
                         : is(5, 1) ? reduce_run<kDepthwise, 5>
                         : is(5, 2) ? reduce_run<kDepthwise, 5, 2>
                         : is(7, 1) ? reduce_run<kDepthwise, 7>
                                    : any;
  reduce_lines(pool, c, reduce, reduce != any, 0, 1);
}

void reduce_windows(const Pool& pool, const Convolution& c, bool maximum, float divisor) {
  reduce_lines(pool, c, maximum ? reduce_run<kMaximum> : reduce_run<kSum>, false, maximum ? -kInfinity : 0, divisor);
}

}  // namespace sdjax
