// Activations. Each follows its lax definition at NaN and infinity: silu(-inf) is -inf * 0, which is NaN.
#if !defined(__clang__)
#pragma GCC optimize("schedule-insns", "no-sched-pressure")  // or it leaves the chains of `activate` one after another
#endif
#include "gemm.h"

namespace sdjax {
namespace {

// The standard normal distribution function, to within 5e-8. The polynomial is a fit to the logarithm of its tail.
ALWAYS_INLINE Vec normal_cdf(Vec x) {
  constexpr float kCoefficients[] = {1.2266164e-05f, -5.90993914e-05f, -0.000255934487f, 0.00508990185f,
                                     -0.0365062058f, -0.318266273f,    -0.79788816f};
  const Vec a = abs(x);
  Vec logarithm = splat(-7.13488646e-07f);
  UNROLL for (float coefficient : kCoefficients) logarithm = logarithm * a + coefficient;
  const Exponential e(logarithm * a);
  const Vec tail = a > 5.7f ? Vec{} : e.power * (0.5f * e.fraction + 0.5f);
  return x > 0 ? 1 - tail : tail;
}

ALWAYS_INLINE Vec unit_clip(Vec x) { return at_most(at_least(x, Vec{}), splat(1)); }

// Each activation is one long chain of dependent operations, so several vectors go through it side by side.
template <class Function>
void activate(float* out, i64 stride, i64 rows, i64 columns, Function function) {
  constexpr int kChains = kTileRows;
  if (columns == stride) columns *= rows, rows = 1;
  const auto side_by_side = [=](float* at, i64 step, i64 lanes) __attribute__((always_inline)) {
    Vec x[kChains];
    UNROLL for (int i = 0; i < kChains; ++i) x[i] = load(at + i * step, lanes);
    UNROLL for (int i = 0; i < kChains; ++i) x[i] = function(x[i]);
    UNROLL for (int i = 0; i < kChains; ++i) store(at + i * step, x[i], lanes);
  };
  for (; rows >= kChains; rows -= kChains, out += kChains * stride) {
    for (i64 n = 0; n < columns; n += kLanes) side_by_side(out + n, stride, columns - n);
  }
  for (; rows > 0; --rows, out += stride) {
    i64 n = 0;
    for (; n + kChains * kLanes <= columns; n += kChains * kLanes) side_by_side(out + n, kLanes, kLanes);
    for (; n < columns; n += kLanes) store(out + n, function(load(out + n, columns - n)), columns - n);
  }
}

void activate(const Epilogue& epilogue, float* out, i64 stride, i64 rows, i64 columns) {
  const Vec alpha = splat(epilogue.alpha), beta = splat(epilogue.beta);
  const auto apply = [=](auto function) { activate(out, stride, rows, columns, function); };
  switch (epilogue.activation) {
    case Activation::kLeakyRelu:
      return apply([=](Vec x) { return x < 0 ? alpha * x : x; });
    case Activation::kSigmoid:
      return apply([](Vec x) { return sigmoid(x); });
    case Activation::kTanh:
      return apply([](Vec x) { return tanh(x); });
    case Activation::kSilu:
      return apply([=](Vec x) { return x * sigmoid(alpha * x); });
    case Activation::kHardSigmoid:
      return apply([=](Vec x) { return unit_clip(alpha * x + beta); });
    case Activation::kHardSwish:
      return apply([=](Vec x) { return x * unit_clip(alpha * x + beta); });
    case Activation::kGelu:
      return apply([](Vec x) { return x * normal_cdf(x); });
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u)
      return apply([](Vec x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); });
    default:
      return;
  }
}

// All of the epilogue up to a clip. An absent term is minus zero, which changes no sum.
void shift_and_clip(const Epilogue e, Matrix from, float* out, i64 stride, i64 rows, i64 columns) {
  const bool clips = e.activation == Activation::kClip;
  const Vec low = splat(clips ? e.alpha : -kInfinity), high = splat(clips ? e.beta : kInfinity);
  for (i64 n = 0; n < columns; n += kLanes) {
    const i64 lanes = columns - n;
    const auto entries = [=](const float* row, float absent) { return row ? load(row + n, lanes) : splat(absent); };
    const Vec bias = entries(e.bias, -0.0f), center = entries(e.center, 0), scale = entries(e.scale, 1);
    const Vec shift = entries(e.shift, -0.0f);
    for (i64 row = 0, at = n; row < rows; ++row, at += stride) {
      Vec x = load(from.data + row * from.row_stride + n, lanes) + bias;
      if (e.residual) x += load(e.residual + at, lanes);
      x = (x - center) * scale + shift;
      if (e.before) x += load(e.before + at, lanes);
      store(out + at, at_most(at_least(x, low), high), lanes);
    }
  }
}

}  // namespace

void finish(const Epilogue& e, float* out, i64 stride, i64 rows, i64 columns, Matrix from) {
  if (e.bias || e.residual || e.center || e.scale || e.shift || e.before || e.activation == Activation::kClip) {
    shift_and_clip(e, from.data ? from : Matrix{out, stride, 1}, out, stride, rows, columns);
  } else if (from.data) {  // with no arithmetic, which would flush subnormal numbers
    for (i64 row = 0; row < rows; ++row) {
      const float* source = from.at(row, 0).data;
      for (i64 n = 0; n < columns; n += kLanes)
        store(out + row * stride + n, load(source + n, columns - n), columns - n);
    }
  }
  activate(e, out, stride, rows, columns);
  if (e.after) shift_and_clip({nullptr, e.after}, {out, stride, 1}, out, stride, rows, columns);
}

void gate(const Pool& pool, const Gate& p) {
  const i64 columns = p.columns, block = ceil_div(kCachedBlock, columns);
  pool.run_ranges(ceil_div(p.rows, block), 24 * ceil_div(block * columns, kLanes), [&](i64 begin, i64 end) {
    float* second = scratch(Scratch::kRight, block * columns);
    for (i64 row = begin * block; row < end * block; row += block) {
      const i64 rows = min(block, p.rows - row), size = rows * columns;
      float* out = p.out + row * columns;
      finish(p.first, out, columns, rows, columns, p.a.at(row, 0));
      finish(p.second, second, columns, rows, columns, p.b.at(row, 0));
      for (i64 n = 0; n < size; n += kLanes)
        store(out + n, load(out + n, size - n) * load(second + n, size - n), size - n);
    }
  });
}

}  // namespace sdjax
