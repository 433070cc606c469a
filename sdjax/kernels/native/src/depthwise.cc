// Windows whose results fill the vectors with channels: depthwise convolutions, those with small groups, and pools.
#include "gemm.h"

namespace sdjax {
namespace {

constexpr int kPixels = 8;  // in a tile

enum Kind { kDepthwise, kGrouped, kSum, kMaximum };

// Some neighbouring tiles, along one line of the result or two.
struct Run {
  const float* const* columns;  // the pixels that the first tile reads, in each row of its windows
  i64 offset, pixels, lines;
  float divisor;
};

// Computes a tile for one vector of channels, which lies `at` elements after each of the `columns`.
// With a Width and a Stride, neighbouring windows share those pixels. Without, each tap has kPixels of its own.
// With two Lines, the windows are square and share rows too. That spares reads, which take longer than the arithmetic.
template <Kind kind, int Width, int Stride, int Lines>
ALWAYS_INLINE void reduce_tile(const Convolution& c, const float* const* columns, i64 at, const float* weights,
                               i64 depth, i64 lanes, Vec (&results)[Lines][kPixels]) {
  constexpr int kTaps = Width ? Width : 1, kSpan = Width ? (kPixels - 1) * Stride + Width : kPixels;
  UNROLL for (auto& line : results) { UNROLL for (Vec& y : line) y = splat(kind == kMaximum ? -kInfinity : 0); }
  // A group's channels lie in one vector. Each in turn is spread over its group's lanes.
  Ints member = lane_numbers() & -static_cast<std::int32_t>(depth);
  for (i64 k = 0; k < depth; ++k, member += 1) {
    const auto add_row = [&](i64 row) __attribute__((always_inline)) {
      const auto is_read = [row](int line) {
        return Lines == 1 || (row >= line * Stride && row < line * Stride + Width);
      };
      Vec w[Lines][kTaps] = {};
      UNROLL for (int line = 0; line < Lines; ++line) {
        UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          const i64 place = ((row - line * Stride) * kTaps + tap) * depth + k;
          if (kind <= kGrouped && is_read(line)) w[line][tap] = load(weights + place * c.channels, lanes);
        }
      }
      UNROLL for (int j = 0; j < kSpan; ++j) {
        Vec x = load(columns[row * kSpan + j] + at, lanes);
        if (kind == kGrouped) x = PICK_LANES(x, member);
        UNROLL for (int n = 0; n < Lines * kTaps; ++n) {
          const int line = n / kTaps, tap = n % kTaps, i = (j - tap) / Stride;
          if (j < tap || (j - tap) % Stride || i >= kPixels || !is_read(line)) continue;
          Vec& y = results[line][i];
          y = kind == kMaximum ? (x == x ? at_least(y, x) : x) : kind == kSum ? y + x : y + x * w[line][tap];
        }
      }
    };
    if constexpr (Lines > 1) {
      UNROLL for (int row = 0; row < Width + (Lines - 1) * Stride; ++row) add_row(row);
    } else {
      for (i64 row = 0, rows = c.y.kernel * (Width ? 1 : c.x.kernel); row < rows; ++row) add_row(row);
    }
  }
}

template <Kind kind, int Width, int Stride, int Lines>
void reduce_run(const Convolution& c, Run run) {
  const i64 channels = c.channels, depth = kind == kGrouped ? channels / c.groups : 1, step = c.x.stride * channels;
  const float *weights = c.weights.matrix.data, *biases = c.epilogue.bias, *residual = c.epilogue.residual;
  const bool simple = c.epilogue.is_simple(), clips = c.epilogue.clips();
  const Vec low = splat(clips ? c.epilogue.alpha : -kInfinity), high = splat(clips ? c.epilogue.beta : kInfinity);
  const i64 line_size = c.x.out * channels;
  float* const out = c.out;
  for (i64 first = 0; first < run.pixels; first += kPixels) {
    const i64 offset = run.offset + first * channels, pixels = min(kPixels, run.pixels - first);
    const auto vector = [&](i64 n, i64 lanes) __attribute__((always_inline)) {
      Vec results[Lines][kPixels];
      const float* own = kind <= kGrouped ? weights + n : nullptr;
      reduce_tile<kind, Width, Stride>(c, run.columns, first * step + n, own, depth, lanes, results);
      const Vec bias = biases ? load(biases + n, lanes) : -Vec{};
      UNROLL for (int line = 0; line < Lines; ++line) {
        if (line && line == run.lines) break;
        const i64 at = offset + line * line_size + n;
        UNROLL for (Vec& y : results[line]) y = (kind == kSum ? y / run.divisor : y) + bias;
        if (residual) {
          UNROLL for (int i = 0; i < kPixels; ++i) {
            if (i < pixels) results[line][i] += load(residual + at + i * channels, lanes);
          }
        }
        float* to = out + at;
        UNROLL for (int i = 0; i < kPixels; ++i) {
          if (i < pixels) store(to, at_most(at_least(results[line][i], low), high), lanes), to += channels;
        }
      }
    };
    i64 n = 0;
    for (; n + kLanes <= channels; n += kLanes) vector(n, kLanes);
    if (n < channels) vector(n, channels - n);
    for (i64 line = 0, at = offset; !simple && line < run.lines; ++line, at += line_size)
      finish(c.epilogue.rest().at(at, 0), out + at, channels, pixels, channels);
  }
}

struct Reducer {
  void (*run)(const Convolution&, Run);
  bool shared;  // it has a Width
  i64 lines;
};

template <Kind kind, int Width = 0, int Stride = 1, int Lines = 1>
constexpr Reducer kReducer{reduce_run<kind, Width, Stride, Lines>, Width > 0, Lines};

bool is_plain(const Axis& axis, i64 kernel, i64 stride) {
  return axis.kernel == kernel && axis.stride == stride && axis.dilation == 1;
}

template <int Width, int Stride>
Reducer tallest_reducer(const Axis& y) {
  constexpr int kLines = kTileRows * kTileVectors >= 2 * kPixels ? 2 : 1;  // whose sums fit in the registers
  return is_plain(y, Width, Stride) ? kReducer<kDepthwise, Width, Stride, kLines> : kReducer<kDepthwise, Width, Stride>;
}

void reduce_lines(const Pool& pool, const Convolution& c, Reducer reducer, float fill, float divisor) {
  const i64 lines = reducer.lines;
  const Axis across = c.x;
  Axis down = c.y;  // of tiles, each of which has one tall window
  down.out = ceil_div(down.out, lines), down.kernel += (lines - 1) * down.stride, down.stride *= lines;
  const i64 tiles = ceil_div(across.out, kPixels), channels = c.channels;
  const i64 span = reducer.shared ? (kPixels - 1) * across.stride + across.kernel : kPixels * across.kernel;
  const i64 cost =
      lines * kPixels * (c.y.kernel * across.kernel * channels / c.groups + 8) * ceil_div(channels, kLanes);
  const auto is_inside = [&](i64 tile) {
    return across.is_inside(tile * kPixels) && across.is_inside(tile * kPixels + kPixels - 1);
  };
  pool.run_ranges(c.batch * down.out * tiles, cost, [&](i64 begin, i64 end) {
    float* padding = scratch(Scratch::kRight, channels);
    i64* offsets = scratch<i64>(Scratch::kLeft, span);  // of a tile's pixels within a line, or negative
    const float** columns = scratch<const float*>(Scratch::kTable, down.kernel * span);
    for (i64 n = 0; n < channels; n += kLanes) store(padding + n, splat(fill), channels - n);
    for (i64 line = begin / tiles, image = line / down.out, y = line % down.out; line * tiles < end; ++line) {
      const i64 top = y * lines, height = min(lines, c.y.out - top);
      for (i64 tile = max(begin - line * tiles, 0), last = min(end - line * tiles, tiles); tile < last;) {
        const i64 x = tile * kPixels, offset = ((image * c.y.out + top) * across.out + x) * channels;
        for (i64 j = 0; j < span; ++j) {
          offsets[j] = (reducer.shared ? across.source(x, j) : across.source(x + j % kPixels, j / kPixels)) * channels;
        }
        for (i64 tap = 0; tap < down.kernel; ++tap) {
          const i64 from = down.source(y, tap);
          const float* row = from < 0 ? nullptr : c.images + (image * c.y.in + from) * across.in * channels;
          for (i64 j = 0; j < span; ++j) columns[tap * span + j] = row && offsets[j] >= 0 ? row + offsets[j] : padding;
        }
        // Tiles that read no padding share the first one's table.
        for (const bool inside = down.is_inside(y) && is_inside(tile); ++tile < last && inside && is_inside(tile);) {
        }
        reducer.run(c, {columns, offset, min(tile * kPixels, across.out) - x, height, divisor});
      }
      if (++y == down.out) y = 0, ++image;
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
  const i64 step = round_up(max(kBandSize / max(size, 1) - reach, 0) / y.stride + 1, 2);  // as tiles have two lines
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
  const Reducer reducer = c.groups < c.channels ? (is_plain(c.x, 3, 1) ? kReducer<kGrouped, 3> : kReducer<kGrouped>)
                          : is_plain(c.x, 3, 1) ? tallest_reducer<3, 1>(c.y)
                          : is_plain(c.x, 3, 2) ? tallest_reducer<3, 2>(c.y)
                          : is_plain(c.x, 5, 1) ? tallest_reducer<5, 1>(c.y)
                          : is_plain(c.x, 5, 2) ? kReducer<kDepthwise, 5, 2>
                          : is_plain(c.x, 7, 1) ? kReducer<kDepthwise, 7>
                                                : kReducer<kDepthwise>;
  reduce_lines(pool, c, reducer, 0, 1);
}

void reduce_windows(const Pool& pool, const Convolution& c, bool maximum, float divisor) {
  reduce_lines(pool, c, maximum ? kReducer<kMaximum> : kReducer<kSum>, maximum ? -kInfinity : 0, divisor);
}

}  // namespace sdjax
