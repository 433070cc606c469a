// A handler checks every size and stride of a call against its buffers, and then calls a kernel.
// This folder is compiled once, for the baseline instruction set.
#pragma once

#include <array>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "../kernels.h"
#include "xla/ffi/api/ffi.h"

namespace sdjax {

namespace ffi = xla::ffi;

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + problem);
}

inline i64 product(std::initializer_list<i64> sizes) {
  i64 result = 1;
  for (i64 size : sizes)
    require(size >= 0 && !__builtin_mul_overflow(result, size, &result), "a size", "is out of range");
  return result;
}

inline i64 packed_size(WeightShape shape) {
  require(shape.columns >= 0 && shape.columns <= INT32_MAX, "the number of columns", "is out of range");
  return kHeaderSize + product({shape.taps, shape.depth, shape.groups, round_up(shape.columns, kVectorSize)});
}

// One call's operands and attributes.
struct Call {
  Pool pool;
  ffi::RemainingArgs operands;
  ffi::AnyBuffer result;
  ffi::RemainingRets more_results;
  ffi::Dictionary attributes;
  std::uint64_t given = 0;    // a bit for each of the kernel's operands that is not left out
  std::uint64_t bundled = 0;  // a bit for each buffer of which an operand is only a part, from `start_<position>` on

  template <class T>
  T attribute(const char* name) const {
    auto value = attributes.get<T>(name);
    require(value.has_value(), name, "is missing, or has the wrong type");
    return *value;
  }

  template <size_t N>
  std::array<i64, N> integers(const char* name) const {
    const auto given = attribute<ffi::Span<const i64>>(name);
    require(given.size() == N, name, "has the wrong length");
    std::array<i64, N> values;
    for (size_t i = 0; i < N; ++i) values[i] = given[i];
    return values;
  }

  template <class Enum>
  Enum choice(const char* name) const {
    const i64 value = attribute<i64>(name);
    require(value >= 0 && value < static_cast<i64>(Enum::kCount), name, "is out of range");
    return static_cast<Enum>(value);
  }

  int position(size_t index) const { return __builtin_popcountll(given & ((1u << index) - 1)); }

  ffi::AnyBuffer operand(size_t index, const char* name) const {
    auto buffer = operands.get<ffi::AnyBuffer>(position(index));
    require(has(index) && buffer.has_value(), name, "is missing");
    return *buffer;
  }

  bool has(size_t index) const { return given >> index & 1; }

  template <class T>
  static T* data(ffi::AnyBuffer buffer, const char* name) {
    using Element = std::remove_const_t<T>;
    const auto type = std::is_same_v<Element, bool>           ? ffi::DataType::PRED
                      : std::is_same_v<Element, std::uint8_t> ? ffi::DataType::U8
                      : std::is_same_v<Element, std::int8_t>  ? ffi::DataType::S8
                      : std::is_same_v<Element, std::int32_t> ? ffi::DataType::S32
                                                              : ffi::DataType::F32;
    require(buffer.element_type() == type, name, "has the wrong dtype");
    return static_cast<T*>(buffer.untyped_data());
  }

  template <class T>
  static T* dense(ffi::AnyBuffer buffer, const char* name, i64 size) {
    require(static_cast<i64>(buffer.element_count()) == size, name, "has the wrong size");
    return data<T>(buffer, name);
  }

  template <class T = float>
  const T* input(size_t index, const char* name, i64 size) const {
    const ffi::AnyBuffer buffer = operand(index, name);
    if (!(bundled >> position(index) & 1)) return dense<const T>(buffer, name, size);
    const i64 start = attribute<i64>(("start_" + std::to_string(position(index))).c_str());
    require(start >= 0 && size >= 0 && size <= static_cast<i64>(buffer.element_count()) - start, name,
            "reaches beyond its buffer");
    return data<const T>(buffer, name) + start;
  }
  const float* optional(size_t index, const char* name, i64 size) const {
    return has(index) ? input(index, name, size) : nullptr;
  }
  float* output(i64 size) const { return dense<float>(result, "the result", size); }

  // One of several results. It is null if it is empty and not `needed`.
  float* output(size_t index, i64 size, bool needed = true) const {
    require(index <= more_results.size(), "a result", "is missing");
    const ffi::AnyBuffer buffer = index ? **more_results.get<ffi::AnyBuffer>(index - 1) : result;
    return needed || buffer.element_count() ? dense<float>(buffer, "a result", size) : nullptr;
  }

  // The attribute `name` holds an offset into the buffer and four strides.
  template <class T>
  Batch<T> view(ffi::AnyBuffer buffer, const char* name, std::array<i64, 4> shape) const {
    const auto [offset, outer, inner, row, column] = integers<5>(name);
    T* first = data<T>(buffer, name);
    if (product({shape[0], shape[1], shape[2], shape[3]}) == 0) return {{first, 0, 1}, 0, 0};
    const i64 strides[] = {outer, inner, row, column};
    i64 room = static_cast<i64>(buffer.element_count()) - product({offset});
    for (int axis = 0; axis < 4 && room > 0; ++axis) room -= product({shape[axis] - 1, strides[axis]});
    require(room > 0, name, "reaches beyond its buffer");
    return {{first + offset, row, shape[3] == 1 ? 1 : column}, outer, inner};
  }

  template <class T = const float>
  Batch<T> view(size_t index, const char* name, std::array<i64, 4> shape) const {
    return view<T>(operand(index, name), name, shape);
  }

  // The bias and the residual are the operands from `index` on.
  Epilogue epilogue(size_t index, i64 columns) const {
    return {optional(index, "the bias", columns), optional(index + 1, "the residual", result.element_count()),
            choice<Activation>("activation"), attribute<float>("alpha"), attribute<float>("beta")};
  }

  // The same, where the center, the scale and the shift follow them. The residual is then added after those.
  Epilogue scaling_epilogue(size_t index, i64 columns) const {
    Epilogue e = epilogue(index, columns);
    e.center = optional(index + 2, "the center", columns), e.scale = optional(index + 3, "the scale", columns);
    e.shift = optional(index + 4, "the shift", columns);
    if (attribute<bool>("residual_last")) std::swap(e.residual, e.after);
    if (e.center || e.scale || e.shift) std::swap(e.residual, e.before);
    return e;
  }

  // For a kernel that has another activation before its last.
  Epilogue first_activation() const {
    return {nullptr, nullptr, choice<Activation>("first_activation"), attribute<float>("first_alpha"),
            attribute<float>("first_beta")};
  }

  Axis axis(const char* name) const {
    const auto values = integers<7>(name);
    for (i64 value : values) require(value >= -INT32_MAX && value <= INT32_MAX, name, "is out of range");
    const auto [in, out, kernel, stride, dilation, padding, input_dilation] = values;
    require(kernel > 0 && stride > 0 && dilation > 0 && input_dilation > 0, name, "needs a positive window and steps");
    return {in, out, kernel, stride, dilation, padding, input_dilation};
  }

  // All of a convolution but its weights and its epilogue.
  Convolution windows() const {
    const auto [batch, channels, out_channels, groups] = integers<4>("sizes");
    require(groups > 0 && channels % groups == 0 && out_channels % groups == 0, "groups", "must divide the channels");
    const Axis y = axis("y"), x = axis("x");
    const float* images = input(0, "the images", product({batch, y.in, x.in, channels}));
    return {batch,
            channels,
            out_channels,
            groups,
            y,
            x,
            images,
            {},
            nullptr,
            {},
            output(product({batch, y.out, x.out, out_channels}))};
  }

  bool vnni() const { return has_vnni() && !attributes.contains("without_vnni"); }  // which tests set

  bool is_empty() const { return result.element_count() == 0; }
};

struct Handler {
  const char* kernel;
  void (*run)(const Call&);
};
using Handlers = std::initializer_list<Handler>;
extern const Handlers kProductHandlers, kImageHandlers, kQuantizedHandlers, kTreeHandlers;

}  // namespace sdjax
