// Convolutions, pools, resizing and copies.
#include "call.h"

namespace sdjax {
namespace {

void run_convolution(const Call& call) {
  Convolution c = call.windows();
  const WeightShape shape{c.y.kernel * c.x.kernel, c.channels / c.groups, c.groups, c.out_channels / c.groups};
  if (call.attribute<bool>("packed")) {
    c.weights.packed = call.input(1, "the weights", packed_size(shape));
  } else {
    c.weights.matrix = {call.input(1, "the weights", product({shape.taps, shape.depth, c.out_channels})),
                        c.out_channels, 1};
  }
  c.winograd = call.optional(2, "the transformed weights", packed_size({kWinogradTaps, c.channels, 1, c.out_channels}));
  for (const Axis& axis : {c.y, c.x}) {
    const bool plain = axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.input_dilation == 1;
    require(!c.winograd || (plain && c.groups == 1), "Winograd",
            "needs 3x3 filters with no stride, dilation or groups");
  }
  c.epilogue = call.scaling_epilogue(3, c.out_channels);
  if (!call.is_empty()) convolve(call.pool, c);
}

void run_signals(const Call& call) {
  Convolution c = call.windows();
  require(c.y.in == 1 && c.y.out == 1 && c.y.kernel == 1 && c.y.padding == 0, "signals", "have one line");
  require(c.groups == 1 && c.x.input_dilation == 1, "signals", "allow no groups or input dilation");
  c.weights.packed = call.input(1, "the weights", packed_size({c.x.kernel, c.channels, 1, c.out_channels}));
  c.epilogue = call.scaling_epilogue(3, c.out_channels);
  const i64 length = call.has(2) ? clamp(*call.input<std::int32_t>(2, "the length", 1), 0, c.x.in) : c.x.in;
  if (!call.is_empty()) convolve_signals(call.pool, c, call.first_activation(), length);
}

void run_depthwise(const Call& call) {
  Convolution c = call.windows();
  require(c.out_channels == c.channels, "a depthwise convolution", "keeps the number of channels");
  const i64 depth = c.channels / c.groups;
  require(depth == 0 || kVectorSize % depth == 0, "a group", "must divide a vector");
  c.weights.matrix = {call.input(1, "the weights", product({c.y.kernel, c.x.kernel, depth, c.channels})), c.channels,
                      1};
  c.epilogue = call.scaling_epilogue(2, c.channels);
  if (!call.is_empty()) depthwise(call.pool, c);
}

void run_pool(const Call& call) {
  Convolution c = call.windows();
  require(c.out_channels == c.channels, "a pool", "keeps the number of channels");
  c.epilogue = call.scaling_epilogue(1, c.channels);
  if (!call.is_empty()) reduce_windows(call.pool, c, call.attribute<bool>("maximum"), call.attribute<float>("divisor"));
}

void run_banded(const Call& call) {
  const auto [batch, channels, middle, groups] = call.integers<4>("sizes");
  const Axis y = call.axis("y"), x = call.axis("x"), down = call.axis("second_y"), across = call.axis("second_x");
  require(down.in == y.out && across.in == x.out && product({batch, y.out, x.out, middle}) >= 0, "the second windows",
          "must read the first result");
  require(groups == 1 && y.input_dilation == 1 && down.input_dilation == 1 && !call.has(3), "bands",
          "allow no groups, input dilation or first residual");
  const auto row = [&, size = middle](size_t index) { return call.optional(index, "the first tail", size); };
  Epilogue tail = call.first_activation();
  tail.bias = row(2), tail.center = row(4), tail.scale = row(5), tail.shift = row(6);
  const float* images = call.input(0, "the images", product({batch, y.in, x.in, channels}));
  const Weights packed{call.input(1, "the weights", packed_size({y.kernel * x.kernel, channels, 1, middle})), {}};
  const Weights plain{
      nullptr, {call.optional(7, "the second weights", product({down.kernel, across.kernel, middle})), middle, 1}};
  const Convolution first{batch, channels, middle, 1, y, x, images, packed, nullptr, tail, nullptr};
  Convolution second{batch, middle, middle, middle, down, across, nullptr, plain, nullptr, {}, nullptr};
  second.epilogue = call.scaling_epilogue(8, middle),
  second.out = call.output(product({batch, down.out, across.out, middle}));
  if (!call.is_empty())
    banded(call.pool, first, second, call.attribute<bool>("maximum"), call.attribute<float>("divisor"));
}

void run_column_means(const Call& call) {
  const auto [batch, rows, columns] = call.integers<3>("sizes");
  require(rows > 0, "a mean", "needs rows");
  const ColumnMeans p{batch,
                      rows,
                      columns,
                      call.input(0, "x", product({batch, rows, columns})),
                      call.attribute<float>("divisor"),
                      call.output(product({batch, columns}))};
  if (!call.is_empty()) column_means(call.pool, p);
}

// The pieces follow the epilogue's five operands. Each is described by two offsets, its sizes and two sets of strides.
void run_assemble(const Call& call) {
  constexpr size_t kRank = Piece::kRank, kFields = 2 + 3 * kRank;
  const auto [rows, columns] = call.integers<2>("sizes");
  const auto fields = call.attribute<ffi::Span<const i64>>("pieces");
  const size_t first = __builtin_popcountll(call.given & 31);
  require(fields.size() == (call.operands.size() - first) * kFields, "pieces", "has the wrong length");
  float* out = call.output(product({rows, columns}));
  std::vector<Piece> pieces;
  for (size_t i = 0; i * kFields < fields.size(); ++i) {
    const i64* field = fields.begin() + i * kFields;
    const auto source = call.operands.get<ffi::AnyBuffer>(first + i);
    require(source.has_value(), "a piece", "is missing");
    Piece p{Call::data<const float>(*source, "a piece"), field[1], {}, {}, {}};
    i64 room = static_cast<i64>(source->element_count()) - product({field[0]});
    i64 out_room = rows * columns - product({p.offset});
    for (size_t axis = 0; axis < kRank && room > 0 && out_room > 0; ++axis) {
      const i64 size = p.sizes[axis] = field[2 + axis];
      room -= product({size - 1, p.strides[axis] = field[2 + kRank + axis]});
      const i64 step = p.out_strides[axis] = field[2 + 2 * kRank + axis];
      out_room -= product({size - 1, step});
      const bool in_rows =
          axis + 1 < kRank ? step % columns == 0 || rows == 1 : step == 1 && size <= columns - p.offset % columns;
      require(in_rows, "a piece", "must be made of parts of rows");
    }
    require(room > 0 && out_room > 0, "a piece", "reaches beyond its buffer");
    p.from += field[0];
    pieces.push_back(p);
  }
  const Epilogue epilogue = call.scaling_epilogue(0, columns);
  assemble(call.pool, pieces.data(), pieces.size(), epilogue, columns, out);
}

void run_roi_align(const Call& call) {
  const auto [batch, channels, height, width, count, rows, columns, samples] = call.integers<8>("sizes");
  require(product({batch, height, width}) > 0 && samples >= 0, "RoiAlign", "needs cells and samples");
  const RoiAlign p{batch,
                   channels,
                   height,
                   width,
                   count,
                   rows,
                   columns,
                   samples,
                   call.attribute<float>("scale"),
                   call.attribute<bool>("aligned"),
                   call.input(0, "the images", product({batch, channels, height, width})),
                   call.input(1, "the boxes", product({count, 4})),
                   call.input<std::int32_t>(2, "the batch indices", count),
                   call.output(product({count, channels, rows, columns}))};
  if (!call.is_empty()) roi_align(call.pool, p);
}

void run_blend(const Call& call) {
  const auto [outer, old_size, new_size, inner, taps] = call.integers<5>("sizes");
  const Blend p{outer,
                old_size,
                new_size,
                inner,
                taps,
                call.input(0, "x", product({outer, old_size, inner})),
                call.input<std::int32_t>(1, "the places", product({taps, new_size})),
                call.input(2, "the weights", product({taps, new_size})),
                call.output(product({outer, new_size, inner}))};
  if (!call.is_empty()) blend(call.pool, p);
}

}  // namespace

const Handlers kImageHandlers = {
    {"convolution", run_convolution},
    {"signals", run_signals},
    {"depthwise", run_depthwise},
    {"pool", run_pool},
    {"banded", run_banded},
    {"column_means", run_column_means},
    {"assemble", run_assemble},
    {"roi_align", run_roi_align},
    {"blend", run_blend},
};

}  // namespace sdjax
