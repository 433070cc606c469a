// Exact products and convolutions of 8-bit codes, and the quantiser that makes such codes.
//
// Activations are made unsigned and weights signed, by flipping top bits. Zero points are taken off the sums, which
// wrap around as lax's do: sum((a - a0) * (w - w0)) = sum(a * w) - w0 * sum(a) - a0 * sum(w - w0).
#include "bytes.h"

namespace sdjax {
namespace {

constexpr i64 kBlockRows = 18 * kTileRows, kBlockBytes = 1 << 17, kFinishedRows = 9 * kTileRows;
constexpr int kPixels = 4, kDepthwisePixels = 128;  // that are computed side by side, and that make a block
constexpr u32 kEachByte = 0x01010101;
#define EACH_ROW UNROLL for (int i = 0; i < kRows; ++i)

// Codes and zero points as unsigned numbers.
ALWAYS_INLINE Bits unsigned_codes(const Codes& c, i64 at, i64 count) { return load_bytes(c.data + at, count) ^ c.flip; }
ALWAYS_INLINE Bits unsigned_zeros(const Codes& c, i64 at, i64 count) {
  return (c.zeros ? load_bytes(c.zeros + at, count) : Bits{} + c.zero) ^ c.flip;
}

bool is_symmetric(const Codes& w, i64 columns) {  // so that, as signed numbers, the weights have no zero point
  return unsigned_zeros(w, 0, 1)[0] == 128 && !(w.zeros && std::memcmp(w.zeros, w.zeros + 1, columns - 1));
}

// x / divisor, clipped to the steps that the codes have from their zero point. NaN becomes the code 0.
struct Quantizer {
  Grid grid;
  Vec low = splat(grid.lowest - grid.zero), high = low + 255, origin = splat(-grid.zero);

  template <int kRows>
  ALWAYS_INLINE Vec* to_steps(Vec* x) const {
    if (grid.divisor != 1) EACH_ROW x[i] /= grid.divisor;
    if (grid.lowest) EACH_ROW x[i] = x[i] == x[i] ? x[i] : origin;  // otherwise the code 0 is the lowest
    EACH_ROW x[i] = at_most(x[i] > low ? x[i] : low, high);
    return x;
  }
  ALWAYS_INLINE Bits codes(Vec x) const { return nearest(*to_steps<1>(&x)) + grid.zero; }
};

// Turns a block of sums into results. `totals` are the columns' sums of w - w0, and `row_sums` may be null if w0 is 0.
template <Rescaling::Output Output, bool Plain>
void finish_sums(const IntegerProduct& p, u32* sums, i64 stride, Range rows, Range columns, const u32* totals,
                 const u32* row_sums) {
  const Rescaling s = p.rescaling;
  const Quantizer last{s.grid}, inner{s.shortcut.grid};
  const i64 out_stride = p.windows.out_channels, first = rows.begin * out_stride + columns.begin;
  const Epilogue e = p.windows.epilogue;
  const bool activates = !Plain && !e.is_simple(), clips = !Plain && e.clips();
  const u32 a_zero = p.images.zero ^ p.images.flip, flip = s.shortcut.codes.flip, zero = flip ^ s.shortcut.codes.zero;
  u8* const codes = static_cast<u8*>(p.out);
  float *const floats = static_cast<float*>(p.out), *const kept = reinterpret_cast<float*>(sums);
  for (i64 n = 0; n < columns.size(); n += kLanes) {
    const i64 lanes = columns.size() - n, column = columns.begin + n;
    const Bits w_zero = row_sums ? unsigned_zeros(p.weights, column, lanes) - 128 : Bits{};
    const Bits shift = (s.offsets ? load_words(s.offsets + column, lanes) : Bits{}) - a_zero * load_words(totals + n);
    const Vec factor = (s.scales ? load(s.scales + column, lanes) : splat(1)) * s.scale / s.scale_divisor;
    const Vec bias = e.bias ? load(e.bias + column, lanes) : -Vec{};
    const auto finish_rows = [&](auto tall, i64 row, i64 count) __attribute__((always_inline)) {
      constexpr int kRows = decltype(tall)::value;
      const i64 at = first + row * out_stride + n;
      Bits sum[kRows];
      Vec x[kRows];
      EACH_ROW sum[i] = load_words(sums + (row + i) * stride + n) + shift;
      if (row_sums) EACH_ROW sum[i] -= w_zero * row_sums[row + i];
      EACH_ROW x[i] = Output == Rescaling::kSums ? Vec(sum[i]) : as_floats(sum[i]) * factor + bias;
      if (!Plain && e.residual) EACH_ROW x[i] += load(e.residual + at + i * out_stride, count);
      if (!Plain && s.shortcut.codes.data) {
        EACH_ROW sum[i] = (load_bytes(s.shortcut.codes.data + at + i * out_stride, count) ^ flip) - zero;
        inner.to_steps<kRows>(x);
        EACH_ROW x[i] = (Vec(nearest(x[i])) - 0x1.8p23f) * s.shortcut.step + as_floats(sum[i]) * s.shortcut.scale;
      }
      if (clips) EACH_ROW x[i] = at_most(at_least(x[i], splat(e.alpha)), splat(e.beta));
      if (activates) {
        EACH_ROW store(kept + (row + i) * stride + n, x[i]);
      } else if (Output == Rescaling::kCodes) {
        last.to_steps<kRows>(x);
        EACH_ROW store_bytes(codes + at + i * out_stride, nearest(x[i]) + s.grid.zero, count);
      } else {
        EACH_ROW store(floats + at + i * out_stride, x[i], count);
      }
    };
    i64 row = 0;
    for (; lanes >= kLanes && row + kPixels <= rows.size(); row += kPixels)
      finish_rows(std::integral_constant<int, kPixels>{}, row, kLanes);
    for (; row < rows.size(); ++row) finish_rows(std::integral_constant<int, 1>{}, row, lanes);
  }
  if (!activates) return;
  finish(e.rest(), kept, stride, rows.size(), round_up(columns.size(), kLanes));
  for (i64 row = 0; row < rows.size(); ++row) {
    for (i64 n = 0, at = first + row * out_stride, rest = columns.size(); rest > 0; n += kLanes, rest -= kLanes) {
      const Vec x = load(kept + row * stride + n);
      Output == Rescaling::kCodes ? store_bytes(codes + at + n, last.codes(x), rest) : store(floats + at + n, x, rest);
    }
  }
}

auto finisher(const IntegerProduct& p) {
  using R = Rescaling;
  const Epilogue& e = p.windows.epilogue;
  const bool plain = e.activation == Activation::kNone && !e.residual && !p.rescaling.shortcut.codes.data;
  if (p.rescaling.output == R::kCodes) return plain ? finish_sums<R::kCodes, true> : finish_sums<R::kCodes, false>;
  return p.rescaling.output == R::kSums ? finish_sums<R::kSums, true> : finish_sums<R::kFloats, false>;
}

// A panel is [steps, width] words of four steps of depth, and then the sum of each column less its zero point.
void pack_panel(const Codes& w, i64 first, i64 depth, i64 stride, Range columns, u32* out) {
  const i64 width = round_up(columns.size(), kLanes);
  Bits sums[kTileVectors] = {};
  for (i64 k = 0; k < depth; k += 4, out += width) {
    for (i64 n = 0, at = first + k * stride + columns.begin; n < width; n += kLanes, at += kLanes) {
      Bits word{};
      prefetch(address_of(w.data, at + n / kLanes * (stride - kLanes) + 64));
      UNROLL for (int i = 0; i < 4; ++i) {
        const Bits codes = k + i < depth ? unsigned_codes(w, at + i * stride, columns.size() - n) : Bits{};
        word |= (k + i < depth ? codes ^ 128 : codes) << 8 * i, sums[n / kLanes] += codes;
      }
      store_words(out + n, word);
    }
  }
  for (i64 n = 0; n < width; n += kLanes)
    store_words(out + n, sums[n / kLanes] - u32(depth) * unsigned_zeros(w, columns.begin + n, columns.size() - n));
}

// Copies one line of a window, with the zero point for padding. It may write a vector too far.
void copy_pixels(const IntegerProduct& p, i64 image, i64 y, i64 x, i64 group, u8* to) {
  const Convolution& c = p.windows;
  const i64 size = c.channels / c.groups, last = c.batch * c.y.in * c.x.in * c.channels - kVectorBytes;
  const Bits flip = Bits{} + p.images.flip * kEachByte, zero = Bits{} + p.images.zero * kEachByte;
  for (i64 count = c.x.kernel, run, i; count > 0; count -= run, x += run * c.x.dilation, to += run * size) {
    const bool inside = y >= 0 && y < c.y.in && x >= 0 && x < c.x.in;
    const i64 start = inside ? ((image * c.y.in + y) * c.x.in + x) * c.channels + group * size : 0;
    run = inside && c.x.dilation == 1 && c.groups == 1 ? min(count, c.x.in - x) : 1;
    for (i = 0; i < run * size && (!inside || start + i <= last); i += kVectorBytes)
      store_words(to + i, (inside ? load_words(p.images.data + start + i) : zero) ^ flip);
    for (; i < run * size; ++i) to[i] = p.images.data[start + i] ^ p.images.flip;
  }
}

// Writes each pixel's window as a row.
void gather_rows(const IntegerProduct& p, i64 group, Range pixels, u8* rows, i64 stride) {
  const Convolution& c = p.windows;
  const Axis across = c.x, down = c.y;  // copies, which a store of bytes cannot change
  const i64 channels = c.channels, run = across.kernel * channels / c.groups, line = across.in * channels;
  const bool contiguous = c.groups == 1 && across.dilation == 1;
  // Windows up to this one in a line end inside it. Those that start up to `last` can be read in whole vectors.
  const i64 room = across.in + across.padding - across.kernel, rightmost = room < 0 ? -1 : room / across.stride;
  const i64 last = c.batch * down.in * line - (down.kernel - 1) * down.dilation * line - run - kVectorBytes;
  const Bits flip = Bits{} + p.images.flip * kEachByte;
  i64 x = pixels.begin % across.out, y = pixels.begin / across.out % down.out,
      image = pixels.begin / across.out / down.out;
  for (i64 row = 0, count; row < pixels.size(); row += count, rows += count * stride) {
    const i64 top = y * down.stride - down.padding, left = x * across.stride - across.padding;
    const i64 start = (image * down.in + top) * line + left * channels;
    const bool inside = contiguous && top >= 0 && top + (down.kernel - 1) * down.dilation < down.in && left >= 0 &&
                        x <= rightmost && start <= last;
    count = inside ? min(pixels.size() - row, min(across.out, rightmost + 1) - x) : 1;
    if (start + (count - 1) * across.stride * channels > last) count = 1;
    for (i64 tap = 0; tap < down.kernel; ++tap) {
      if (!inside) copy_pixels(p, image, top + tap * down.dilation, left, group, rows + tap * run);
      for (i64 i = 0; inside && i < run; i += kVectorBytes) {
        const u8* from = p.images.data + start + tap * down.dilation * line + i;
        for (i64 n = 0, step = across.stride * channels; n < count; ++n)
          store_words(rows + n * stride + tap * run + i, load_words(from + n * step) ^ flip);
      }
    }
    if ((x += count) == across.out && (x = 0, ++y == down.out)) y = 0, ++image;
  }
}

template <Method M, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const u8* a, i64 stride, const u32* b, i64 width, i64 steps, u32* out,
                                             std::uintptr_t ahead) {
  Bits sums[Rows][Vectors] = {};
  accumulate<M, true, true>(sums, a, stride, reinterpret_cast<const u8*>(b), width, steps, ahead);
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store_words(out + r * kPanelWidth + v * kLanes, sums[r][v]);
  }
}

template <Method M>
void multiply(const Pool& pool, const IntegerProduct& p) {
  const Convolution& c = p.windows;
  const i64 depth = c.y.kernel * c.x.kernel * c.channels / c.groups, steps = ceil_div(depth, 4);
  const i64 rows = c.batch * c.y.out * c.x.out / p.matrices, columns = c.out_channels / c.groups;
  const i64 pitch = (round_up(depth, 64) * kWordsPerStep<M> + 64) | 64, panels = ceil_div(columns, kPanelWidth);
  const i64 height = even_piece(rows, clamp(kBlockBytes / pitch, 4 * kTileRows, kBlockRows), kTileRows);
  const i64 row_blocks = ceil_div(rows, height), blocks = p.matrices * c.groups * row_blocks;
  // Each task gathers its own rows, so the columns are cut only if there are too few blocks of rows.
  const i64 parts = blocks >= 4 * pool.threads || blocks % pool.threads == 0 ? 1 : min(panels, pool.threads);
  const i64 cost = (height + 2) * ceil_div(columns, kLanes) * (steps + 16) / parts;
  const auto is_whole = [](Axis a) { return a.kernel == 1 && a.stride == 1 && !a.padding && a.in == a.out; };
  const bool symmetric = is_symmetric(p.weights, c.out_channels), pointwise = is_whole(c.y) && is_whole(c.x);
  const bool are_rows = M == kVnni && symmetric && pointwise && !p.images.flip && c.groups == 1 && depth % 4 == 0;
  const u8* shortcut = p.rescaling.shortcut.codes.data ? p.rescaling.shortcut.codes.data : static_cast<u8*>(p.out);
  pool.run_ranges(blocks * parts, cost, [&](i64 begin, i64 end) {
    u8* gathered = scratch<u8>(Scratch::kLeft, height * pitch);
    u32 *sums = scratch<u32>(Scratch::kResults, kFinishedRows * kPanelWidth), row_sums[kBlockRows];
    for (i64 index = begin; index < end; ++index) {
      const i64 part = index / blocks, matrix = index % blocks / row_blocks / c.groups;
      const i64 group = index / row_blocks % c.groups, block = index % row_blocks;
      const auto edge = [&](i64 i) { return min(rows, ceil_div(rows, kTileRows) * i / row_blocks * kTileRows); };
      const Range pixels{matrix * rows + edge(block), matrix * rows + edge(block + 1)};
      const bool in_place = are_rows && pixels.size() % 2 == 0;  // tiles read rows in pairs
      const u8* a = in_place ? p.images.data + pixels.begin * depth : gathered;
      if (!in_place) gather_rows(p, group, pixels, gathered, pitch);
      for (i64 row = 0; (!symmetric || M == kWide) && row < pixels.size(); ++row) {
        u8* own = gathered + row * pitch;
        Bits sum{};
        store_words(own + depth, sum);
        for (i64 k = 0; k < depth; k += kVectorBytes) sum = add_words<M>(sum, load_words(own + k), Bits{} + kEachByte);
        UNROLL for (int n = kLanes / 2; n > 0; n /= 2) sum += Bits(permuted(Vec(sum), lane_numbers() ^ n));
        row_sums[row] = sum[0];
        if (M == kWide) widen_row(own, depth, false);
      }
      for (i64 panel = panels * part / parts; panel < panels * (part + 1) / parts; ++panel) {
        const i64 n = panel * kPanelWidth, width = panel_width(columns, n);
        const Range range{group * columns + n, group * columns + min(columns, n + kPanelWidth)};
        u32* copy = p.packed ? nullptr : scratch<u32>(Scratch::kRight, (steps + 1) * width);
        if (copy) pack_panel(p.weights, matrix * depth * c.out_channels, depth, c.out_channels, range, copy);
        const u32* b = copy ? copy : p.packed + (group * round_up(columns, kLanes) + n) * (steps + 1);
        for (i64 top = 0; top < pixels.size(); top += kFinishedRows) {
          const i64 count = min(kFinishedRows, pixels.size() - top), stride = in_place ? depth : pitch;
          for_each_tile(count, width, [&](auto tall, auto vectors, i64 row, i64 column) {
            for (i64 i = 0; p.rescaling.output == Rescaling::kCodes && i < tall; ++i) {
              const i64 at = (pixels.begin + top + row + i) * c.out_channels + range.begin;
              prefetch(address_of(static_cast<u8*>(p.out), at)), prefetch(address_of(shortcut, at));
            }
            // The first tiles fetch the next panel, a line for each step.
            const i64 next = copy || top ? 0 : (steps + 1) * width * 4 + row / kTileRows * steps * 64;
            multiply_tile<M, tall, vectors>(a + (top + row) * stride, stride, b + column, width, steps,
                                            sums + row * kPanelWidth + column,
                                            reinterpret_cast<std::uintptr_t>(b) + next);
          });
          finisher(p)(p, sums, kPanelWidth, {pixels.begin + top, pixels.begin + top + count}, range, b + steps * width,
                      symmetric ? nullptr : row_sums + top);
        }
      }
    }
  });
}

// One vector of channels at a time. The codes of a few lines of the image are stacked in words, with their padding, so
// that one multiplication does a column of the filter: three bytes with VNNI, and otherwise two 16-bit numbers.
template <Method M>
void depthwise(const Pool& pool, const IntegerProduct& p) {
  constexpr int kRows = M == kVnni ? 3 : 2, kBits = M == kVnni ? 8 : 16, kEach = M == kVnni ? 0x10101 : 0x10001;
  const Convolution& c = p.windows;
  const i64 stacks = ceil_div(c.y.kernel, kRows), taps = stacks * c.x.kernel, lines = c.batch * c.y.out;
  const i64 strip = even_piece(c.x.out, kDepthwisePixels), strips = ceil_div(c.x.out, strip);
  const i64 height = strips > 1 ? 1 : even_piece(lines, kDepthwisePixels / strip), slabs = ceil_div(c.channels, 64);
  const i64 reach = (c.x.kernel - 1) * c.x.dilation + 1, pitch = (strip + kPixels) * c.x.stride + reach;
  const i64 cost = height * strip * ceil_div(c.channels, kLanes) / slabs * (4 * taps + 12);
  pool.run_ranges(ceil_div(lines, height) * strips * slabs, cost, [&, channels = c.channels](i64 begin, i64 end) {
    const Axis across = c.x, down = c.y;
    const bool is_usual = stacks == 1 && taps == 3 && reach == 3 && across.stride == 1;
    Bits *words = scratch<Bits>(Scratch::kLeft, stacks * pitch), *weights = scratch<Bits>(Scratch::kRight, taps + 1);
    Bits* sums = scratch<Bits>(Scratch::kResults, height * strip + kPixels);
    const Bytes blank = Bytes{} + p.images.zero;
    const Bits flip = Bits{} + p.images.flip * kEach, padding = flip ^ p.images.zero * kEach;
    for (i64 index = begin; index < end; ++index) {
      const i64 first_line = index / slabs / strips * height, tall = min(height, lines - first_line);
      const i64 first = index / slabs % strips * strip, count = min(strip, across.out - first);
      const i64 left = first * across.stride - across.padding, span = (count - 1) * across.stride + reach;
      const i64 low = clamp(-left, 0, span), high = clamp(across.in - left, low, span);
      const i64 pixel = first_line * across.out + first, slab = index % slabs * 64;
      const auto sum_line = [&](Bits* out, i64 stacks, i64 kernel, i64 step, i64 gap) __attribute__((always_inline)) {
        for (i64 x = 0; x < count; x += kPixels) {
          Bits tile[kPixels] = {};
          for (i64 stack = 0; stack < stacks; ++stack) {
            _Pragma("GCC unroll 3") for (i64 tap = 0; tap < kernel; ++tap) {
              const Bits *from = words + stack * pitch + x * step + tap * gap, w = weights[stack * kernel + tap];
              UNROLL for (int i = 0; i < kPixels; ++i) tile[i] = multiply_add<M>(tile[i], from[i * step], w);
            }
          }
          UNROLL for (int i = 0; i < kPixels; ++i) out[x + i] = tile[i];
        }
      };
      for (i64 at = 0; at < stacks * pitch; at += pitch)
        for (i64 x = low ? 0 : high; x < span; x = x + 1 == low ? high : x + 1) words[at + x] = padding;
      for (i64 n = slab, lanes; (lanes = min(channels, slab + 64) - n) > 0; n += kLanes) {
        Bits total{}, w_zero = unsigned_zeros(p.weights, n, lanes);
        for (i64 y = 0; y < down.kernel; ++y) {
          for (i64 x = 0, at = y / kRows * across.kernel; x < across.kernel; ++x, ++at) {
            const Bits w = unsigned_codes(p.weights, (y * across.kernel + x) * channels + n, lanes) - w_zero;
            weights[at] = (y % kRows ? weights[at] : Bits{}) | (w & ((1 << kBits) - 1)) << y % kRows * kBits;
            total += w;
          }
        }
        weights[taps] = total;
        for (i64 line = 0, image = first_line / down.out, y = first_line % down.out; line < tall; ++line) {
          for (i64 stack = 0; stack < stacks && low < high; ++stack) {
            const u8* from[kRows];
            i64 steps[kRows];
            EACH_ROW {
              const i64 top = y * down.stride - down.padding + (stack * kRows + i) * down.dilation;
              const i64 at = ((image * down.in + top) * across.in + left + low) * channels + n;
              steps[i] = top >= 0 && top < down.in ? channels : 0;
              from[i] = steps[i] ? p.images.data + at : reinterpret_cast<const u8*>(&blank);
            }
            const auto fill = [&](i64 lanes) __attribute__((always_inline)) {
              for (Bits *to = words + stack * pitch + low, *stop = to + (high - low); to < stop; ++to) {
                Bits word = flip;
                EACH_ROW word ^= load_bytes(from[i], lanes) << i * kBits, from[i] += steps[i];
                *to = word;
              }
            };
            lanes >= kLanes ? fill(kLanes) : fill(lanes);
          }
          Bits* out = sums + line * count;
          is_usual ? sum_line(out, 1, 3, 1, 1) : sum_line(out, stacks, across.kernel, across.stride, across.dilation);
          if (++y == down.out) y = 0, ++image;
        }
        finisher(p)(p, reinterpret_cast<u32*>(sums), kLanes, {pixel, pixel + tall * count}, {n, n + min(lanes, kLanes)},
                    reinterpret_cast<u32*>(weights + taps), nullptr);
      }
    }
  });
}

}  // namespace

void pack_codes(const Codes& weights, WeightShape shape, u32* out) {
  for (i64 first = 0; first < shape.groups * shape.columns; first += shape.columns) {
    for (i64 n = 0; n < shape.columns; n += kPanelWidth) {
      const Range columns{first + n, first + min(shape.columns, n + kPanelWidth)};
      pack_panel(weights, 0, shape.depth, shape.groups * shape.columns, columns, out);
      out += (ceil_div(shape.depth, 4) + 1) * panel_width(shape.columns, n);
    }
  }
}

void integer_product(const Pool& pool, const IntegerProduct& p, bool vnni) {
  const Convolution& c = p.windows;
  if (!p.packed && p.matrices == 1 && c.groups == c.channels && c.groups == c.out_channels)
    return with_method(vnni && is_symmetric(p.weights, c.channels), [&](auto method) { depthwise<method>(pool, p); });
  with_method(vnni, [&](auto method) { multiply<method>(pool, p); });
}

void quantize_dynamically(const Pool& pool, const float* x, i64 size, u8* codes, float& scale, u8& zero) {
  const i64 vectors = ceil_div(size, kLanes), tasks = min(pool.tasks_for(4 * vectors), 64);
  const auto range = [&](i64 i) { return Range{vectors * i / tasks * kLanes, vectors * (i + 1) / tasks * kLanes}; };
  // As integers, the largest positive float is the largest signed one, and the lowest the largest unsigned. So is NaN.
  std::int32_t highs[64], high = 0;
  u32 lows[64], low = 1u << 31;
  pool.run(tasks, [&](i64 task) {
    Ints top{};
    Bits bottom{};
    for (auto [at, end] = range(task); at < end; at += kLanes) {
      const Bits v = load_words(x + at, size - at);
      top = top > Ints(v) ? top : Ints(v), bottom = bottom > v ? bottom : v;
    }
    highs[task] = lows[task] = 0;
    for (int i = 0; i < kLanes; ++i) highs[task] = max(highs[task], top[i]), lows[task] = max(lows[task], bottom[i]);
  });
  for (i64 task = 0; task < tasks; ++task) high = max(high, highs[task]), low = max(low, lows[task]);
  const float largest = Vec(Ints{} + high)[0], least = Vec(Bits{} + low)[0];
  const float step = scale = largest == least ? 1 : (largest - least) / 255;
  const int offset = zero = u8(Quantizer{{step, 0, 0}}.codes(splat(-least))[0]);
  pool.run(tasks, [&, x, codes, size, step, offset](i64 task) {
    const Quantizer quantizer{{step, offset, 0}};
    for (auto [at, end] = range(task); at < end; at += kLanes)
      store_bytes(codes + at, quantizer.codes(load(x + at, size - at)), size - at);
  });
}

}  // namespace sdjax
