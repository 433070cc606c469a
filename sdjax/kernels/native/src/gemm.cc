// Matmul and direct convolution: cutting a product into tasks and cache blocks.
//
// A convolution is a product whose left operand is a table of pointers into the image, so nothing is copied.
// Depth is cut by the shapes alone. Rows and columns are cut by the number of threads too, which changes no sum.
#include "gemm.h"

namespace sdjax {
namespace {

constexpr i64 kBlockRows = 40 * kTileRows;
constexpr i64 kBlockDepth = 512;
constexpr i64 kStreamingDepth = 32;   // rows of a large unpacked matrix that are read side by side,
constexpr i64 kCopyingDepth = 128;    // and that are copied at once
constexpr i64 kCachedSize = 1 << 17;  // elements that stay in the L2 cache

alignas(64) const float kZeros[kBlockDepth] = {};

// Some whole taps, or a part of one.
struct DepthBlock {
  Range taps, depth;
};

// One product of a batch, or one group of a convolution.
struct Product {
  i64 rows, columns, taps, depth;
  const float* panels;  // null if b is to be read
  Matrix b;
  Epilogue epilogue;
  float* out;
  i64 out_stride;
  const BlockWeights* quantized = nullptr;  // takes the place of b
  bool streams_out = true;
};

// Computes a block of the output. `set_left` points a PanelProduct at the block's rows, for a range of depth.
void multiply_block(const Product& p, Range rows, Range columns, FunctionRef<DepthBlock, PanelProduct&> set_left) {
  const i64 total_depth = p.taps * p.depth, offset = rows.begin * p.out_stride;
  const bool by_rows = !p.panels && p.b.column_stride == 1, large = total_depth * p.columns > kCachedSize;
  // Copying b only pays if several tiles read it, and more of them if reading it is what takes the time.
  const bool in_place = by_rows && p.rows <= (large ? 8 : 2) * kTileRows;
  const bool weights_stay = !large && p.rows > 2 * kBlockRows;
  const i64 limit = !(by_rows && large) ? kBlockDepth : in_place ? kStreamingDepth : kCopyingDepth;
  const i64 depth_step = even_piece(p.depth, limit, 16), tap_step = even_piece(p.taps, max(1, limit / max(p.depth, 1)));
  const auto source = [&](i64 k, i64 n) {
    return p.panels ? address_of(p.panels, n * total_depth + k * panel_width(p.columns, n))
                    : address_of(p.b.data, k * p.b.row_stride + n * p.b.column_stride);
  };

  PanelProduct panel;
  panel.rows = rows.size();
  panel.out_stride = p.out_stride;
  panel.streams_out = p.streams_out;
  if (!p.panels) panel.next_b_stride = p.b.row_stride;
  for (i64 tap = 0; tap < p.taps; tap += tap_step) {
    for (i64 start = 0; start < max(p.depth, 1); start += depth_step) {
      const DepthBlock block{{tap, min(tap + tap_step, p.taps)}, {start, min(start + depth_step, p.depth)}};
      panel.taps = block.taps.size();
      panel.depth = block.depth.size();
      set_left(block, panel);
      const i64 k = tap * p.depth + start, count = panel.taps * panel.depth;
      const bool last = k + count == total_depth;
      for (i64 n = columns.begin; n < columns.end; n += kPanelWidth) {
        panel.columns = min(kPanelWidth, columns.end - n);
        panel.b_stride = panel_width(p.columns, n);
        if (p.panels) {
          panel.b = p.panels + n * total_depth + k * panel.b_stride;
        } else if (in_place && panel.columns == panel.b_stride) {
          panel.b = p.b.at(k, n).data;
          panel.b_stride = p.b.row_stride;
        } else {
          float* copy = scratch(Scratch::kRight, count * kPanelWidth);
          if (p.quantized) {
            dequantize_panel(*p.quantized, block.depth, {n, n + panel.columns}, copy);
          } else {
            copy_padded(p.b.at(k, n), count, panel.columns, copy, panel.b_stride);
          }
          panel.b = copy;
        }
        if (p.panels || p.b.column_stride == 1) {
          panel.next_b = n + kPanelWidth < columns.end ? source(k, n + kPanelWidth)
                         : last                        ? source(0, columns.end < p.columns ? columns.end : 0)
                                                       : source(k + count, columns.begin);
        }
        if (!p.panels && p.b.row_stride == 1 && p.b.column_stride == count && n + kPanelWidth < p.columns) {
          panel.next_b = source(k, n + kPanelWidth), panel.next_b_stride = kPanelWidth;  // its columns are adjacent
        }
        panel.streams_a = weights_stay && n == columns.begin && panel.a && panel.a_stride == panel.depth;
        panel.out = p.out + offset + n;
        panel.epilogue = p.epilogue.at(offset + n, n);
        if (k > 0) panel.epilogue.bias = nullptr, panel.epilogue.residual = panel.out;
        if (!last) panel.epilogue = {panel.epilogue.bias, panel.epilogue.residual};
        multiply_panel(panel);
      }
    }
  }
}

// Runs task(product, rows, columns) on blocks that cover a batch of products.
void for_each_block(const Pool& pool, i64 products, i64 rows, i64 columns, i64 depth, bool copies,
                    FunctionRef<i64, Range, Range> task) {
  const i64 panels = ceil_div(columns, kPanelWidth), tiles = ceil_div(rows, kTileRows);
  // Reading the weights takes as long as multiplying a few rows by them.
  i64 tasks = pool.tasks_for(products * (rows + 2) * ceil_div(columns, kLanes) * (depth + 4));
  if (copies) tasks = min(tasks, 2 * pool.threads);  // each task copies its operands
  const i64 wanted = ceil_div(tasks, products);
  // Threads share the smaller operand, and divide the larger. But where packed weights stay in the cache,
  // each keeps the rows that it wrote in the layer before, which are in its own cache.
  const bool keeps_rows =
      !copies && products == 1 && depth * columns <= kCachedSize && rows >= 8 * kTileRows * pool.threads;
  const bool by_columns = columns >= rows && !keeps_rows;
  i64 row_blocks = ceil_div(rows, kBlockRows), column_blocks;
  if (by_columns) {
    column_blocks = min(panels, ceil_div(wanted, row_blocks));
    if (column_blocks % pool.threads && products * column_blocks < 4 * pool.threads) {
      row_blocks = max(row_blocks, min(ceil_div(wanted, column_blocks), min(pool.threads, tiles / 4)));
    }
  } else {
    row_blocks = max(row_blocks, min(wanted, tiles / 8));
    if (keeps_rows && tasks >= pool.threads) row_blocks = round_up(row_blocks, pool.threads);
    column_blocks = min(panels, ceil_div(wanted, row_blocks));
  }
  const i64 blocks = row_blocks * column_blocks;
  pool.run_ranges(products * blocks, rows * panels * kTileVectors * (depth + 4) / blocks + 1, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      const i64 block = index % blocks;
      const i64 i = by_columns ? block % row_blocks : block / column_blocks;
      const i64 j = by_columns ? block / row_blocks : block % column_blocks;
      task(index / blocks, {tiles * i / row_blocks * kTileRows, min(rows, tiles * (i + 1) / row_blocks * kTileRows)},
           {panels * j / column_blocks * kPanelWidth, min(columns, panels * (j + 1) / column_blocks * kPanelWidth)});
    }
  });
}

void multiply_matrices(const Product& p, Matrix a, Range rows, Range columns) {
  if (p.quantized && p.rows <= 3 && suits_dot_products(*p.quantized, p.depth)) {
    for (i64 row = rows.begin; row < rows.end; ++row) {
      const i64 offset = row * p.out_stride + columns.begin;
      quantized_dot_products(a.at(row, 0), *p.quantized, columns, p.out + row * p.out_stride);
      finish(p.epilogue.at(offset, columns.begin), p.out + offset, 0, 1, columns.size());
    }
    return;
  }
  if (!p.panels && p.rows <= 2 && p.b.row_stride == 1 && a.column_stride == 1) {
    for (i64 n = columns.begin; n < columns.end; n += kPanelWidth) {
      const i64 count = min(kPanelWidth, columns.end - n), offset = rows.begin * p.out_stride + n;
      for (i64 row = rows.begin; row < rows.end; ++row) {
        dot_products(a.at(row, 0).data, p.b.at(0, n).data, p.b.column_stride, p.depth, count,
                     p.out + row * p.out_stride + n);
      }
      finish(p.epilogue.at(offset, n), p.out + offset, p.out_stride, rows.size(), count);
    }
    return;
  }
  multiply_block(p, rows, columns, [&](DepthBlock block, PanelProduct& panel) {
    const Matrix part = a.at(rows.begin, block.depth.begin);
    panel.a = part.data;
    panel.a_stride = part.row_stride;
    if (a.column_stride != 1) {
      panel.a_stride = round_up(panel.depth, kLanes) + kLanes;  // a power of two would crowd into few cache sets
      float* copy = scratch(Scratch::kLeft, panel.rows * panel.a_stride);
      copy_padded(part, panel.rows, panel.depth, copy, panel.a_stride);
      panel.a = copy;
    }
  });
}

// out = a @ b for some rows of b, which are read a few at a time, from left to right.
void add_scaled_rows(Matrix a, Matrix b, Range depth, i64 columns, float* out) {
  constexpr i64 kRows = 4;
  std::memset(out, 0, columns * sizeof(float));
  i64 k = depth.begin;
  for (; k + kRows <= depth.end; k += kRows) {
    Vec x[kRows];
    UNROLL for (int i = 0; i < kRows; ++i) x[i] = splat(*a.at(0, k + i).data);
    const float* row = b.at(k, 0).data;
    for (i64 n = 0; n < columns; n += kLanes) {
      Vec sum = load(out + n, columns - n);
      UNROLL for (int i = 0; i < kRows; ++i) {
        prefetch(address_of(row, (i + kRows) * b.row_stride + n));
        sum += x[i] * load(row + i * b.row_stride + n, columns - n);
      }
      store(out + n, sum, columns - n);
    }
  }
  for (; k < depth.end; ++k) {
    for (i64 n = 0; n < columns; n += kLanes) {
      store(out + n, load(out + n, columns - n) + *a.at(0, k).data * load(b.at(k, n).data, columns - n), columns - n);
    }
  }
}

// One row times a matrix that comes from memory, as in decoding. That is quickest in long runs, so tasks divide the
// depth.
void multiply_row(const Pool& pool, const Matmul& m) {
  constexpr i64 kMostColumns = 2048, kMostPieces = 8;
  const i64 step = even_piece(m.depth, max(32, ceil_div(m.depth, m.columns > 8 * kMostColumns ? 1 : kMostPieces)), 4);
  const i64 pieces = ceil_div(m.depth, step), stride = round_up(m.columns, 16);
  const i64 width = even_piece(m.columns, clamp(m.columns * pieces / pool.threads, 64, kMostColumns), 16);
  float* sums = scratch(Scratch::kResults, pieces * stride);
  pool.run(pieces * ceil_div(m.columns, width), [&](i64 index) {
    const i64 piece = index % pieces, n = index / pieces * width;
    add_scaled_rows(m.a.first, m.b.first.at(0, n), {piece * step, min(m.depth, (piece + 1) * step)},
                    min(width, m.columns - n), sums + piece * stride + n);
  });
  for (i64 n = 0; n < m.columns; n += kLanes) {
    Vec total = load(sums + n, m.columns - n);
    for (i64 piece = 1; piece < pieces; ++piece) total += load(sums + piece * stride + n, m.columns - n);
    store(m.out + n, total, m.columns - n);
  }
  finish(m.epilogue, m.out, 0, 1, m.columns);
}

bool reads_no_padding(const Axis& axis) { return axis.is_inside(0) && axis.is_inside(axis.out - 1); }

bool is_pointwise(const Axis& axis) {
  return axis.kernel == 1 && axis.in == axis.out && axis.stride == 1 && reads_no_padding(axis);
}

// Fills the table of PanelProduct. Each row of the filter has `row_taps` taps. If it `skips`, it marks the taps at
// which a whole tile reads padding, which is most of them for a large dilation.
void point_at_windows(const Convolution& c, const float* images, i64 row_taps, Range pixels, DepthBlock block,
                      bool skips, const float** table) {
  const Axis down = c.y, across = c.x;
  const i64 taps = block.taps.size(), channels = c.channels;
  const i64 first_y = block.taps.begin / row_taps, first_x = block.taps.begin % row_taps;
  const auto pixel = [&](i64 image, i64 y, i64 x) {
    return images + ((image * down.in + y) * across.in + x) * channels + block.depth.begin;
  };
  i64 x = pixels.begin % across.out, y = pixels.begin / across.out % down.out;
  i64 image = pixels.begin / across.out / down.out;
  for (i64 row = 0; row < pixels.size(); row += kTileRows) {
    // Most tiles are the one before them, moved along its line.
    if (row && x >= kTileRows && x + kTileRows < across.out && row + kTileRows < pixels.size() && down.is_inside(y) &&
        across.is_inside(x - kTileRows) && across.is_inside(x + kTileRows - 1)) {
      const float* const* before = table - taps * kTileRows;
      const i64 shift = kTileRows * across.stride * channels;
      for (i64 tap = 0; tap < taps; ++tap, table += kTileRows, before += kTileRows) {
        UNROLL for (int i = 0; i < kTileRows; ++i) table[i] = before[i] + shift;
      }
      x += kTileRows;
      continue;
    }
    i64 at[kTileRows][3];
    const float* corners[kTileRows];
    bool inside = true;
    UNROLL for (int i = 0; i < kTileRows; ++i) {  // a short tile repeats its last pixel
      at[i][0] = image, at[i][1] = y, at[i][2] = x;
      inside = inside && down.is_inside(y) && across.is_inside(x);
      if (inside) corners[i] = pixel(image, y * down.stride - down.padding, x * across.stride - across.padding);
      if (row + i + 1 < pixels.size() && ++x == across.out && (x = 0, ++y == down.out)) y = 0, ++image;
    }
    for (i64 tap = 0, tap_y = first_y, tap_x = first_x; tap < taps; ++tap, table += kTileRows) {
      if (inside) {
        const i64 offset = (tap_y * down.dilation * across.in + tap_x * across.dilation) * channels;
        UNROLL for (int i = 0; i < kTileRows; ++i) table[i] = corners[i] + offset;
      } else {
        bool reads = !skips;
        for (int i = 0; i < kTileRows; ++i) {
          const i64 from_y = down.source(at[i][1], tap_y), from_x = across.source(at[i][2], tap_x);
          table[i] = from_y < 0 || from_x < 0 ? kZeros : pixel(at[i][0], from_y, from_x);
          reads |= table[i] != kZeros;
        }
        if (!reads) table[0] = nullptr;
      }
      if (++tap_x == row_taps) tap_x = 0, ++tap_y;
    }
  }
}

}  // namespace

void matmul(const Pool& pool, const Matmul& m) {
  const bool copies = m.a.first.column_stride != 1 || !m.packed_b;
  const float* panels = m.packed_b ? m.packed_b + kHeaderSize : nullptr;
  const BlockWeights* quantized = m.quantized_b.codes ? &m.quantized_b : nullptr;
  const bool streams = !panels && !quantized && m.b.first.column_stride == 1 && m.depth * m.columns > kCachedSize / 2;
  if (streams && m.outer * m.inner * m.rows == 1) return multiply_row(pool, m);
  const auto task = [&](i64 index, Range rows, Range columns) {
    const i64 outer = index / m.inner, inner = index % m.inner, offset = index * m.rows * m.columns;
    const Matrix b = m.b.at(outer, inner);
    const Epilogue epilogue = m.epilogue.at(offset, 0);
    const Product product{m.rows, m.columns, 1, m.depth, panels, b, epilogue, m.out + offset, m.columns, quantized};
    multiply_matrices(product, m.a.at(outer, inner), rows, columns);
  };
  for_each_block(pool, m.outer * m.inner, m.rows, m.columns, m.depth, copies, task);
}

void convolve_block(const Convolution& c, i64 group, Range pixels, Range columns, bool merges) {
  const i64 depth = c.channels / c.groups, width = c.out_channels / c.groups, taps = c.y.kernel * c.x.kernel;
  const float *packed = c.weights.packed, *images = c.images + group * depth;
  // Where a row of the filter reads contiguous memory, it counts as one tap.
  const bool contiguous = merges && c.groups == 1 && c.x.dilation == 1 && reads_no_padding(c.x);
  const i64 merged = contiguous ? c.x.kernel : 1;
  const Product product{c.batch * c.y.out * c.x.out,
                        width,
                        taps / merged,
                        depth * merged,
                        packed ? packed + kHeaderSize + group * taps * depth * round_up(width, kLanes) : nullptr,
                        c.weights.matrix.at(0, group * width),
                        c.epilogue.at(group * width, group * width),
                        c.out + group * width,
                        c.out_channels,
                        nullptr,
                        !c.is_band};
  if (is_pointwise(c.y) && is_pointwise(c.x))
    return multiply_matrices(product, {images, c.channels, 1}, pixels, columns);
  const bool skips = packed && packed[kAllFinite] && depth >= 16;  // zero times infinity is NaN
  multiply_block(product, pixels, columns, [&](DepthBlock block, PanelProduct& panel) {
    const float** table = scratch<const float*>(Scratch::kTable, round_up(panel.rows, kTileRows) * panel.taps);
    point_at_windows(c, images, c.x.kernel / merged, pixels, block, skips, table);
    panel.table = table;
  });
}

void convolve(const Pool& pool, const Convolution& c) {
  if (c.winograd && c.winograd[kSuitsWinograd]) return winograd(pool, c);
  const i64 depth = c.y.kernel * c.x.kernel * c.channels / c.groups;
  for_each_block(pool, c.groups, c.batch * c.y.out * c.x.out, c.out_channels / c.groups, depth, !c.weights.packed,
                 [&](i64 group, Range pixels, Range columns) { convolve_block(c, group, pixels, columns); });
}

// Each block is a convolution of the part of its signal that it reads. The zeros are padding, whose taps are skipped.
void convolve_signals(const Pool& pool, const Convolution& c, const Epilogue& prologue, i64 length) {
  const auto task = [&](i64 signal, Range pixels, Range columns) {
    const Range read = c.x.read_by(pixels, length);
    const i64 offset = (signal * c.x.out + pixels.begin) * c.out_channels;
    Convolution part = c;
    part.batch = 1, part.x = c.x.part(pixels, read), part.out += offset, part.epilogue = c.epilogue.at(offset, 0);
    part.images += (signal * c.x.in + read.begin) * c.channels;
    if (prologue.activation != Activation::kNone && read.size()) {
      float* copy = scratch(Scratch::kOperands, read.size() * c.channels + 1);
      finish(prologue, copy, c.channels, read.size(), c.channels, {part.images, c.channels, 1});
      part.images = copy;
    }
    convolve_block(part, 0, {0, pixels.size()}, columns, false);
  };
  for_each_block(pool, c.batch, c.x.out, c.out_channels, c.x.kernel * c.channels, false, task);
}

}  // namespace sdjax
