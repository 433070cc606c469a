// Products of quantized operands.
#include "call.h"

namespace sdjax {
namespace {

u8* bytes(ffi::AnyBuffer buffer, const char* name, i64 size, bool is_signed) {
  require(buffer.element_type() == (is_signed ? ffi::DataType::S8 : ffi::DataType::U8), name, "has the wrong dtype");
  require(static_cast<i64>(buffer.element_count()) == size, name, "has the wrong size");
  return static_cast<u8*>(buffer.untyped_data());
}

const u8* bytes(const Call& call, size_t index, const char* name, i64 size, bool is_signed) {
  if (!is_signed) return call.input<u8>(index, name, size);
  return reinterpret_cast<const u8*>(call.input<std::int8_t>(index, name, size));
}

// The zero point, which is operand `index`, as `Codes` with no data. There is one, or one for each column.
Codes zero_point(const Call& call, size_t index, i64 columns, bool is_signed) {
  const u8 flip = is_signed ? 128 : 0;
  if (!call.has(index)) return {nullptr, nullptr, 0, flip};
  const bool is_one = call.operand(index, "a zero point").element_count() == 1;  // a single one is never bundled
  const u8* zeros = bytes(call, index, "a zero point", is_one ? 1 : columns, is_signed);
  return {nullptr, is_one ? nullptr : zeros, is_one ? *zeros : u8{}, flip};
}

i64 packed_codes_size(WeightShape shape) {
  require(product({shape.depth}) <= INT32_MAX && product({shape.columns}) <= INT32_MAX, "a size", "is out of range");
  return product({ceil_div(shape.depth, 4) + 1, shape.groups, round_up(shape.columns, kVectorSize)});
}

void run_quantized_matmul(const Call& call) {
  const auto [rows, depth, columns, bits, block_size] = call.integers<5>("sizes");
  require(bits == 2 || bits == 4 || bits == 8, "codes", "must have 2, 4 or 8 bits");
  require(block_size > 0 && block_size <= INT32_MAX && block_size % 16 == 0, "the block size",
          "must be a multiple of 16");
  const bool by_rows = call.attribute<bool>("by_rows");
  require(depth > 0 && depth <= INT32_MAX && columns >= 0 && columns <= INT32_MAX, "a size", "is out of range");
  const i64 blocks = ceil_div(by_rows ? columns : depth, block_size);
  const i64 count = product({by_rows ? depth : columns, blocks});
  const BlockWeights weights{call.input<std::uint8_t>(1, "the codes", product({count, block_size * bits / 8})),
                             call.input(2, "the scales", count),
                             call.optional(3, "the zero points", count),
                             bits,
                             block_size,
                             blocks,
                             by_rows};
  const Matmul m{1,
                 1,
                 rows,
                 depth,
                 columns,
                 call.view(0, "a", {1, 1, rows, depth}),
                 {},
                 nullptr,
                 call.epilogue(4, columns),
                 call.output(product({rows, columns})),
                 weights};
  if (call.is_empty()) return;
  if (!call.attribute<bool>("rounds")) return matmul(call.pool, m);
  require(!by_rows && bits >= 4 && __builtin_popcountll(block_size) == 1 && block_size <= 1 << 15 &&
              m.a.first.column_stride == 1,
          "rounding", "does not suit this layout");
  rounded_matmul(call.pool, m, call.vnni());
}

void run_pack_codes(const Call& call) {
  const auto [depth, groups, columns] = call.integers<3>("sizes");
  const bool is_signed = call.operand(0, "the weights").element_type() == ffi::DataType::S8;
  Codes weights = zero_point(call, 1, product({groups, columns}), is_signed);
  weights.data = bytes(call, 0, "the weights", product({depth, groups, columns}), is_signed);
  const WeightShape shape{1, depth, groups, columns};
  pack_codes(weights, shape,
             reinterpret_cast<u32*>(Call::dense<int>(call.result, "the result", packed_codes_size(shape))));
}

void run_integer_product(const Call& call) {
  const auto [batch, channels, columns, groups] = call.integers<4>("sizes");
  const Axis y = call.axis("y"), x = call.axis("x");
  const i64 matrices = call.attribute<i64>("matrices"), size = product({batch, y.out, x.out, columns});
  require(groups > 0 && channels % groups == 0 && columns % groups == 0, "groups", "must divide the channels");
  require(matrices > 0 && batch % matrices == 0, "the matrices", "must divide the batch");
  require(x.input_dilation * y.input_dilation == 1, "codes", "take no input dilation");
  product({256, y.kernel, (x.out + 4) * x.stride / 2 + x.kernel * x.dilation / 2 + 1});  // bytes of padded lines
  const ffi::AnyBuffer images = call.operand(0, "the images"), weights = call.operand(1, "the weights");
  const auto type = call.result.element_type();
  const bool signed_x = images.element_type() == ffi::DataType::S8, signed_w = call.attribute<bool>("signed");
  const bool signed_out = type == ffi::DataType::S8;
  const auto scalar = [&](size_t index) { return call.has(index) ? *call.input(index, "a scale", 1) : 1; };
  const bool one_scale = !call.has(5) || call.operand(5, "the scales").element_count() == 1;
  const auto grid = [&](size_t index, bool is_signed) {
    const u8 zero = zero_point(call, index + 1, 1, is_signed).zero;
    return Grid{scalar(index), is_signed ? static_cast<std::int8_t>(zero) : zero, is_signed ? -128 : 0};
  };
  Rescaling rescaling{type == ffi::DataType::S32   ? Rescaling::kSums
                      : type == ffi::DataType::F32 ? Rescaling::kFloats
                                                   : Rescaling::kCodes,
                      call.has(4) ? call.input<int>(4, "the offsets", columns) : nullptr,
                      one_scale ? nullptr : call.input(5, "the scales", columns),
                      scalar(6) * (one_scale ? scalar(5) : 1),
                      scalar(7),
                      grid(10, signed_out),
                      {}};
  if (call.has(12)) {
    const bool is_signed = call.operand(12, "the shortcut").element_type() == ffi::DataType::S8;
    rescaling.shortcut = {zero_point(call, 13, 1, is_signed), scalar(14), scalar(15), grid(16, is_signed)};
    rescaling.shortcut.codes.data = bytes(call, 12, "the shortcut", size, is_signed);
  }
  IntegerProduct p{{batch, channels, columns, groups, y, x, nullptr, {}, nullptr, call.epilogue(8, columns), nullptr},
                   matrices,
                   zero_point(call, 2, 1, signed_x),
                   zero_point(call, 3, columns, signed_w),
                   nullptr,
                   rescaling,
                   call.result.untyped_data()};
  require(static_cast<i64>(call.result.element_count()) == size, "the result", "has the wrong size");
  if (p.rescaling.output == Rescaling::kCodes) bytes(call.result, "the result", size, signed_out);
  p.images.data = bytes(images, "the images", product({batch, y.in, x.in, channels}), signed_x);
  const WeightShape shape{1, product({y.kernel, x.kernel, channels / groups}), groups, columns / groups};
  if (weights.element_type() == ffi::DataType::S32 && matrices == 1) {
    p.packed = reinterpret_cast<const u32*>(call.input<int>(1, "the weights", packed_codes_size(shape)));
  } else {
    p.weights.data = bytes(call, 1, "the weights", product({matrices, shape.depth, columns}), signed_w);
  }
  if (size) integer_product(call.pool, p, call.vnni());
}

void run_quantize_dynamically(const Call& call) {
  const i64 size = call.result.element_count();
  require(call.more_results.size() == 2, "the scale and the zero point", "are missing");
  const auto more = [&](size_t index) { return **call.more_results.get<ffi::AnyBuffer>(index); };
  quantize_dynamically(call.pool, call.input(0, "x", size), size, bytes(call.result, "the codes", size, false),
                       *Call::dense<float>(more(0), "the scale", 1), *bytes(more(1), "the zero point", 1, false));
}

}  // namespace

const Handlers kQuantizedHandlers = {
    {"quantized_matmul", run_quantized_matmul},
    {"pack_codes", run_pack_codes},
    {"integer_product", run_integer_product},
    {"quantize_dynamically", run_quantize_dynamically},
};

}  // namespace sdjax
