// The parts of a matrix product that matmul, convolution and attention share.
#pragma once

#include "simd.h"

namespace sdjax {

// out[rows, columns] = epilogue(a @ b), for at most one panel of columns. The sum runs over `taps` runs of `depth`.
struct PanelProduct {
  i64 rows = 0, columns = 0, taps = 1, depth = 0;
  // The left operand is either a matrix, or a table of [tiles, taps, kTileRows] pointers to runs.
  // A tile skips each tap whose first pointer is null.
  const float* a = nullptr;
  i64 a_stride = 0;
  const float* const* table = nullptr;
  const float* b = nullptr;  // its rows are read in whole vectors
  i64 b_stride = 0;
  // The panel that will be needed next, which is fetched into the cache meanwhile.
  std::uintptr_t next_b = 0;
  i64 next_b_stride = kPanelWidth;
  bool streams_a = false;   // fetch the next rows of a instead, which must be contiguous
  bool streams_out = true;  // fetch the next rows of the result and the residual, which may not be in the cache
  Epilogue epilogue;
  float* out = nullptr;
  i64 out_stride = 0;
};
void multiply_panel(const PanelProduct& product);

// out[n] = sum(a[k] * b[n * b_stride + k]). With a single row this is quicker than transposing b.
void dot_products(const float* a, const float* b, i64 b_stride, i64 depth, i64 columns, float* out);

constexpr i64 kCachedBlock = 2048;  // elements that go through several steps while they are in the L1 cache

// Applies the epilogue in place, or on the way from a matrix with contiguous rows.
void finish(const Epilogue& epilogue, float* out, i64 stride, i64 rows, i64 columns, Matrix from = {});

// Copies a matrix into rows that are `stride` apart, and pads each with zeros to whole vectors.
void copy_padded(Matrix from, i64 rows, i64 columns, float* to, i64 stride);

// The row stride of the packed panel that starts at `column`.
constexpr i64 panel_width(i64 columns, i64 column) { return min(kPanelWidth, round_up(columns - column, kLanes)); }

// Writes a packed panel of weights. The range of depth starts at a multiple of 16.
void dequantize_panel(const BlockWeights& weights, Range depth, Range columns, float* out);

// The first row of a times some columns of the weights, which are written to out[column].
bool suits_dot_products(const BlockWeights& weights, i64 depth);
void quantized_dot_products(Matrix a, const BlockWeights& weights, Range columns, float* out);

// Computes some output pixels and channels of one group directly. The channels start at a panel.
// If it `merges` taps, the order of its sums depends on whether the problem has padding.
void convolve_block(const Convolution& problem, i64 group, Range pixels, Range columns, bool merges = true);

// For a 3x3 filter with one group and no stride or dilation.
void winograd(const Pool& pool, const Convolution& problem);

// Transforms a packed panel of [9, count] into [kWinogradTaps, count], and says whether the filters are safe to use so.
bool transform_filters(const float* panel, i64 depth, i64 width, float* out);

// It ignores NaN, which reaches a softmax's sum through its own exponential. For minus infinity it gives zero.
float row_maximum(const float* row, i64 size);

// Writes exp(row - maximum), and returns its sum.
float exponentiate_row(const float* row, i64 size, float maximum, float* out);

void scale_row(float* row, i64 size, float scale);

}  // namespace sdjax
