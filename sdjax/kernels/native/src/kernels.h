// The kernels' interface. They trust their arguments, which their handlers check. All strides are in elements.
#pragma once

#include <initializer_list>

#include "threads.h"

namespace sdjax {

using u8 = std::uint8_t;
using u32 = std::uint32_t;

// In the order of `Activation` in calls.py, which has the formulas.
enum class Activation {
  kNone,
  kClip,
  kLeakyRelu,
  kSigmoid,
  kTanh,
  kSilu,
  kHardSigmoid,
  kHardSwish,
  kGelu,
  kGeluTanh,
  kCount
};

// out = activation((out + bias + residual - center) * scale + shift + before) + after. Any operand may be null.
// The residual, `before` and `after` are laid out like out, and the others have one entry per column.
struct Epilogue {
  const float* bias = nullptr;
  const float* residual = nullptr;
  Activation activation = Activation::kNone;
  float alpha = 0, beta = 0;
  const float *center = nullptr, *scale = nullptr, *shift = nullptr, *before = nullptr, *after = nullptr;

  // For the part of the output that starts at this offset, which is in this column.
  Epilogue at(i64 offset, i64 column) const {
    Epilogue part = *this;
    for (const float** row : {&part.bias, &part.center, &part.scale, &part.shift})
      *row = *row ? *row + column : nullptr;
    for (const float** all : {&part.residual, &part.before, &part.after}) *all = *all ? *all + offset : nullptr;
    return part;
  }

  // Kernels apply the bias and the residual in registers, and a clip too if that is all. They leave the rest to
  // finish().
  bool is_simple() const { return activation <= Activation::kClip && !center && !scale && !shift && !before && !after; }
  bool clips() const { return activation == Activation::kClip && is_simple(); }
  Epilogue rest() const { return {nullptr, nullptr, activation, alpha, beta, center, scale, shift, before, after}; }
};

template <class T>
struct Strided {
  T* data = nullptr;
  i64 row_stride = 0, column_stride = 0;

  Strided at(i64 row, i64 column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
};
using Matrix = Strided<const float>;

// Matrices along two batch axes.
template <class T>
struct Batch {
  Strided<T> first;
  i64 outer_stride = 0, inner_stride = 0;

  Strided<T> at(i64 outer, i64 inner) const {
    return {first.data + outer * outer_stride + inner * inner_stride, first.row_stride, first.column_stride};
  }
};

// Weights of [taps, depth, groups * columns]. Packed, they are a header and then, for each group, panels of a few
// vectors' width, each [taps * depth, width]. The columns are padded with zeros to whole vectors.
struct WeightShape {
  i64 taps, depth, groups, columns;
};
constexpr i64 kHeaderSize = 16;
enum Header { kAllFinite, kSuitsWinograd };
constexpr i64 kWinogradTaps = 16;

extern const i64 kVectorSize;

// With `winograd`, the 9 taps of a 3x3 filter are transformed into kWinogradTaps.
void pack(WeightShape shape, Matrix first_tap, i64 tap_stride, bool winograd, float* out);

// The right operand of a product. `packed` points to the header, and is null if `matrix` is to be read.
struct Weights {
  const float* packed = nullptr;
  Matrix matrix;
};

// A matrix of (code - zero) * scale, whose columns are each stored as `blocks` runs of packed codes, low bits first.
struct BlockWeights {
  const std::uint8_t* codes = nullptr;
  const float *scales = nullptr, *zeros = nullptr;  // [columns, blocks]. Without zeros, each is 2 ** (bits - 1).
  i64 bits = 0, block_size = 0, blocks = 0;
  bool by_rows = false;  // its rows are stored so instead, as the gradient of a product reads them
};

struct Matmul {
  i64 outer, inner, rows, depth, columns;
  Batch<const float> a, b;
  const float* packed_b;  // if not null, it takes the place of b
  Epilogue epilogue;
  float* out;
  BlockWeights quantized_b = {};  // if it has codes, it takes the place of b
};
void matmul(const Pool& pool, const Matmul& problem);

// Rounds each block of a's rows, which are contiguous, to int8. For 4 or 8 bits, and a power of two as the block size.
void rounded_matmul(const Pool& pool, const Matmul& problem, bool vnni);
bool has_vnni();  // whether the CPU has those instructions for this build's vectors

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// One spatial axis of a convolution.
struct Axis {
  i64 in, out, kernel, stride, dilation, padding, input_dilation;

  // The input position that a tap reads for an output position, or -1 if it reads padding.
  i64 source(i64 position, i64 tap) const {
    i64 at = position * stride + tap * dilation - padding;
    if (input_dilation > 1) at = at % input_dilation ? -1 : at / input_dilation;
    return at >= 0 && at < in ? at : -1;
  }

  // Whether the window of an output position reads no padding.
  bool is_inside(i64 position) const {
    const i64 first = position * stride - padding;
    return input_dilation == 1 && first >= 0 && first + (kernel - 1) * dilation < in;
  }

  // The input positions below `limit` that some output positions read. The axis has no input dilation.
  Range read_by(Range positions, i64 limit) const {
    const i64 end = (positions.end - 1) * stride + (kernel - 1) * dilation + 1 - padding;
    return {clamp(positions.begin * stride - padding, 0, limit), clamp(end, 0, limit)};
  }

  // The axis of those output positions alone, whose input is what they `read`.
  Axis part(Range positions, Range read) const {
    return {
        read.size(), positions.size(), kernel, stride, dilation, padding + read.begin - positions.begin * stride, 1};
  }
};

// Images are [batch, height, width, channels].
struct Convolution {
  i64 batch, channels, out_channels, groups;
  Axis y, x;
  const float* images;
  Weights weights;        // [y.kernel * x.kernel, channels / groups, out_channels]
  const float* winograd;  // optional: the same weights, packed for winograd()
  Epilogue epilogue;
  float* out;
  bool is_band = false;  // the result is in this thread's cache already
};
void convolve(const Pool& pool, const Convolution& problem);
// Along x alone, with one group, of signals that have the `prologue` applied, and are then zero from `length` on.
void convolve_signals(const Pool& pool, const Convolution& problem, const Epilogue& prologue, i64 length);
// For weights that are not packed. Each group keeps its number of channels, which divides kVectorSize.
void depthwise(const Pool& pool, const Convolution& problem);
// Each window's maximum, or its sum over the divisor. It has no weights.
void reduce_windows(const Pool& pool, const Convolution& problem, bool maximum, float divisor);

// `first`, and then depthwise() or, with no weights, reduce_windows(). What lies between them is never stored whole.
void banded(const Pool& pool, const Convolution& first, const Convolution& second, bool maximum, float divisor);

// Sums [batch, rows, columns] over its rows, and divides.
struct ColumnMeans {
  i64 batch, rows, columns;
  const float* x;
  float divisor;
  float* out;
};
void column_means(const Pool& pool, const ColumnMeans& problem);

// Resizes the middle axis of [outer, old_size, inner]. Each new position is a weighted sum of some old ones.
struct Blend {
  i64 outer, old_size, new_size, inner, taps;
  const float* x;
  const std::int32_t* places;  // [taps, new_size], like the weights. One outside the axis adds nothing.
  const float* weights;
  float* out;
};
void blend(const Pool& pool, const Blend& problem);

// A strided array, and its place in a result. There, its last axis is contiguous and stays within one row.
struct Piece {
  static constexpr int kRank = 6;
  const float* from;
  i64 offset, sizes[kRank], strides[kRank], out_strides[kRank];
};
// Copies the pieces into out, whose rows have that many columns, and applies the epilogue.
void assemble(const Pool& pool, const Piece* pieces, i64 count, const Epilogue& epilogue, i64 columns, float* out);

// Bytes that stand for code - zero. `flip` is 128 if they are signed. Weights may have `zeros` for their columns.
struct Codes {
  const u8 *data, *zeros;
  u8 zero, flip;
};

// Floats become the codes clip(rint(x / divisor) + zero, lowest, lowest + 255).
struct Grid {
  float divisor;
  int zero, lowest;
};

// A residual connection between codes: x is rounded to a grid of `step`, and then gains `codes` times `scale`.
struct Shortcut {
  Codes codes;
  float scale, step;
  Grid grid;
};

// The floats are epilogue((sums + offsets) * (scales * scale / scale_divisor)), with a shortcut as their residual.
struct Rescaling {
  enum Output { kSums, kFloats, kCodes } output;
  const std::int32_t* offsets;  // for each column, or null
  const float* scales;          // likewise
  float scale, scale_divisor;
  Grid grid;
  Shortcut shortcut;
};

// A convolution of codes, with no input dilation. A matmul is one of single pixels.
struct IntegerProduct {
  Convolution windows;  // for its sizes and its epilogue
  i64 matrices;         // the batch is cut into so many parts, each with its own weights
  Codes images, weights;
  const u32* packed;  // if not null, it takes the place of the weights' codes
  Rescaling rescaling;
  void* out;
};
void integer_product(const Pool& pool, const IntegerProduct& problem, bool vnni);

// Packed, each group has (ceil(depth / 4) + 1) words for each of its columns, which are padded to whole vectors.
void pack_codes(const Codes& weights, WeightShape shape, u32* out);

// As the op of this name.
void quantize_dynamically(const Pool& pool, const float* x, i64 size, u8* codes, float& scale, u8& zero);

// softmax(where(keep, scale * q @ k.T + mask, fill)) @ v. Each key head serves heads / key_heads query heads.
struct Attention {
  i64 batch, heads, key_heads, queries, keys, depth, value_depth;
  Batch<const float> q, k, v, mask;
  Batch<const bool> keep;
  float scale, fill;
  bool guarded;  // a query whose scores are all minus infinity gives zeros, and not NaN
  Batch<float> out;
  bool zeroes_nan = false;  // weights that are NaN count as zero, as in PyTorch's exports
};
void attention(const Pool& pool, const Attention& problem);

void softmax(const Pool& pool, i64 rows, i64 columns, const float* x, float* out);
void log_softmax(const Pool& pool, i64 rows, i64 columns, const float* x, float* out);

float l1_norm(const Pool& pool, i64 size, const float* x);

// Layer norm of each row, or RMS norm if it is not `centered`. The gain and the bias may be null.
struct Normalization {
  i64 rows, columns;
  const float *x, *gain, *bias;
  float epsilon;
  bool centered;
  float* out;
};
void normalize(const Pool& pool, const Normalization& problem);

// Standardizes each group of neighbouring columns in [batch, rows, columns], over all the rows.
struct GroupNorm {
  i64 batch, rows, columns, groups;
  const float *x, *gain, *bias;  // the last two have an entry for each group
  float epsilon;
  Epilogue epilogue;
  float* out;
};
void group_norm(const Pool& pool, const GroupNorm& problem);

// out = first(a) * second(b), element by element. The rows of a and b are contiguous.
struct Gate {
  i64 rows, columns;
  Matrix a, b;
  Epilogue first, second;  // only their activations
  float* out;
};
void gate(const Pool& pool, const Gate& problem);

// Copies the rows of a table at some places. One outside the table gives `fill`.
struct Lookup {
  i64 rows, columns, count;
  const float* table;
  const std::int32_t* places;
  float fill;
  float* out;
};
void look_up(const Pool& pool, const Lookup& problem);

// The k largest of each row, in the total order of floats, and their positions. Of ties, the first comes first.
void top_k(const Pool& pool, i64 rows, i64 columns, i64 k, const float* x, float* values, std::int32_t* positions);

// An LSTM or a GRU, as `scan_cell` in recurrence.py defines them. Sequences are [steps, batch, some runs of units].
struct Recurrence {
  i64 steps, batch, units;
  i64 order[4];  // as in `Cell`
  bool reverse;
  float clip;
  // Packed, and transposed for the backward pass. Only a GRU that resets first has the candidate's weights apart.
  const float *weights, *candidate_weights;
  const bool* live;
  const float *h, *c;  // the first states, or the gradients of the last. A GRU has no c.
};
struct RecurrentForward {
  const float *inputs, *bias;
  float *outputs, *old_h, *saved, *h, *c;  // the outputs may be null, and so may the next two together
};
struct RecurrentBackward {  // from `outputs` on, these are gradients
  const float *old_h, *saved, *outputs;
  float *inputs, *products, *h, *c;  // an LSTM's recurrent products have the gradient of its inputs
};
void recur(const Pool& pool, i64 count, const Recurrence* layers, const RecurrentForward* arrays);  // of equal sizes
void recur_backward(const Pool& pool, const Recurrence& layer, const RecurrentBackward& arrays);

// Finds the leaves, [trees, rows], that rows of features reach. The op `tree_leaves` describes the tables.
struct Forest {
  i64 rows, features, trees, node_count;
  const float *x, *thresholds;
  const std::int32_t *nodes, *roots;
  std::int32_t* leaves;
};
void tree_leaves(const Pool& pool, const Forest& problem);

// Sums the scores, [leaf_count, targets], of each row's leaves, in the order of the trees.
struct LeafSum {
  i64 rows, trees, leaf_count, targets;
  const std::int32_t* leaves;
  const float* scores;
  float* out;
};
void sum_leaves(const Pool& pool, const LeafSum& problem);

// The op `roi_align` with means, from images [batch, channels, height, width] to [count, channels, rows, columns].
struct RoiAlign {
  i64 batch, channels, height, width, count, rows, columns, samples;
  float scale;
  bool aligned;
  const float *images, *boxes;
  const std::int32_t* owners;
  float* out;
};
void roi_align(const Pool& pool, const RoiAlign& problem);

// Keeps up to `limit` boxes, in order, that overlap no kept one above the threshold, or at it if `strict`.
struct Suppression {
  i64 count, limit;
  const float* corners;  // [count, 4]: the low corner, and then the high one
  float threshold;
  bool strict;
  i64* positions;
};
i64 suppress(const Suppression& problem);  // returns how many it kept

}  // namespace sdjax
