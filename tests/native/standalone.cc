// The kernels against plain loops, with no JAX, so that a cross-compiled build
// can be tested: `make test-arm`.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "kernels.h"

using namespace sdjax;

namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Bytes = std::vector<u8>;

std::mt19937 generator(0);
int checks = 0, failures = 0;
const Pool pool{3, [](void*, void (*function)()) { std::thread(function).detach(); }, nullptr};

i64 pick(std::initializer_list<i64> options) { return options.begin()[generator() % options.size()]; }

Floats floats(i64 size, float scale = 1) {
  Floats x(size);
  for (float& each : x) each = std::normal_distribution<float>(0, scale)(generator);
  return x;
}

Bytes bytes(i64 size) {
  Bytes x(size);
  for (u8& each : x) each = generator() % 4 ? generator() : 255;
  return x;
}

template <class T>
void expect(const char* name, const std::vector<T>& found, const Doubles& expected, double tolerance = 2e-5) {
  ++checks;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::abs(found[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i]))) continue;
    std::printf("%s, check %d: element %zu is %g, not %g\n", name, checks, i, double(found[i]), expected[i]);
    return void(++failures);
  }
}

// The sum over k of term(row, k, column).
template <class F>
Doubles contraction(i64 rows, i64 depth, i64 columns, F term) {
  Doubles out(rows * columns);
  for (i64 i = 0; i < rows * columns; ++i) {
    for (i64 k = 0; k < depth; ++k) out[i] += term(i / columns, k, i % columns);
  }
  return out;
}

Floats packed(WeightShape s, const Floats& w, bool winograd = false) {
  Floats out(kHeaderSize + (winograd ? kWinogradTaps : s.taps) * s.depth * s.groups * round_up(s.columns, kVectorSize));
  pack(s, {w.data(), s.groups * s.columns, 1}, s.depth * s.groups * s.columns, winograd, out.data());
  return out;
}

Matmul product_of(const Floats& a, i64 rows, i64 depth, i64 columns, Floats& out) {
  Matmul m{};
  m.outer = m.inner = 1, m.rows = rows, m.depth = depth, m.columns = columns;
  m.a.first = {a.data(), depth, 1}, m.out = out.data();
  return m;
}

void test_matmul(int trial) {
  const i64 rows = pick({1, 7, 50}), depth = pick({1, 33, 600}), columns = pick({1, 16, 45});
  const Floats a = floats(rows * depth), b = floats(depth * columns, 1 / std::sqrt(depth)), bias = floats(columns);
  const Floats panels = packed({1, depth, 1, columns}, b);
  Floats out(rows * columns);
  Matmul m = product_of(a, rows, depth, columns, out);
  m.b.first = trial % 3 == 1 ? Matrix{b.data(), 1, depth} : Matrix{b.data(), columns, 1};
  m.packed_b = trial % 3 == 2 ? panels.data() : nullptr;
  const Activation activations[] = {Activation::kNone, Activation::kTanh, Activation::kSigmoid, Activation::kGelu};
  m.epilogue = {bias.data(), nullptr, activations[trial % 4]};
  matmul(pool, m);
  Doubles y = contraction(rows, depth, columns,
                          [&](i64 i, i64 k, i64 j) { return a[i * depth + k] * *m.b.first.at(k, j).data; });
  for (size_t i = 0; i < y.size(); ++i) {
    const double x = y[i] + bias[i % columns];
    const double values[] = {x, std::tanh(x), 1 / (1 + std::exp(-x)), x * std::erfc(-x / std::sqrt(2)) / 2};
    y[i] = values[trial % 4];
  }
  expect("matmul", out, y);
}

void test_weights_in_blocks(int trial) {
  const bool rounds = trial % 3 == 0, by_rows = trial % 3 == 1;
  const i64 rows = pick({1, 3, 11}), depth = pick({20, 96, 576}), columns = pick({4, 21, 64}), size = pick({16, 32});
  const i64 bits = pick({rounds ? 4 : 2, 4, 8}), blocks = ceil_div(by_rows ? columns : depth, size);
  const i64 count = (by_rows ? depth : columns) * blocks;
  const Bytes codes = bytes(count * size * bits / 8);
  const Floats scales = floats(count, 0.1f / (1 << bits)), zeros = floats(count, 4);
  Floats a(rows * depth), out(rows * columns);
  for (size_t i = 0; i < a.size(); ++i)  // which rounding to int8 leaves as they are
    a[i] = (i % depth % size ? int(generator() % 255) - 127 : 127) / 64.0f;
  Matmul m = product_of(a, rows, depth, columns, out);
  m.quantized_b = {codes.data(), scales.data(), trial % 2 ? zeros.data() : nullptr, bits, size, blocks, by_rows};
  rounds ? rounded_matmul(pool, m, has_vnni()) : matmul(pool, m);
  expect("weights in blocks", out, contraction(rows, depth, columns, [&](i64 i, i64 k, i64 j) {
           const i64 at = by_rows ? k * blocks * size + j : j * blocks * size + k;
           const int code = codes[at * bits / 8] >> at * bits % 8 & ((1 << bits) - 1);
           return a[i * depth + k] * (code - (trial % 2 ? zeros[at / size] : 1 << (bits - 1))) * scales[at / size];
         }));
}

Convolution windows(i64 groups, i64 depth, i64 width, bool plain) {
  Convolution c{};
  c.batch = 2, c.groups = groups, c.channels = groups * depth, c.out_channels = groups * width;
  for (Axis* a : {&c.y, &c.x}) {
    *a = plain ? Axis{9, 0, 3, 1, 1, 1, 1}
               : Axis{pick({5, 9}), 0, pick({1, 3}), pick({1, 2}), pick({1, 2}), pick({0, 2}), 1};
    a->out = (a->in + 2 * a->padding - (a->kernel - 1) * a->dilation - 1) / a->stride + 1;
  }
  return c;
}

// term(place in the images, place in the weights, output channel), summed over
// each window.
template <class F>
Doubles convolution(const Convolution& c, F term) {
  const i64 depth = c.channels / c.groups, pixels = c.batch * c.y.out * c.x.out;
  return contraction(pixels, c.y.kernel * c.x.kernel * depth, c.out_channels, [&](i64 pixel, i64 k, i64 n) -> double {
    const i64 y = pixel / c.x.out % c.y.out * c.y.stride + k / depth / c.x.kernel * c.y.dilation - c.y.padding;
    const i64 x = pixel % c.x.out * c.x.stride + k / depth % c.x.kernel * c.x.dilation - c.x.padding;
    if (y < 0 || y >= c.y.in || x < 0 || x >= c.x.in) return 0;
    const i64 channel = n / (c.out_channels / c.groups) * depth + k % depth;
    return term(((pixel / c.x.out / c.y.out * c.y.in + y) * c.x.in + x) * c.channels + channel, k * c.out_channels + n,
                n);
  });
}

void test_convolution(int trial) {
  const bool is_depthwise = trial % 4 == 0, winograd = trial % 12 == 1;
  Convolution c = is_depthwise ? windows(19, 1, 1, false)
                  : winograd   ? windows(1, 32, 36, true)
                               : windows(pick({1, 2}), pick({3, 17}), pick({5, 20}), false);
  const WeightShape shape{c.y.kernel * c.x.kernel, c.channels / c.groups, c.groups, c.out_channels / c.groups};
  const Floats x = floats(c.batch * c.y.in * c.x.in * c.channels),
               w = floats(shape.taps * shape.depth * c.out_channels, 0.1f);
  const Floats panels = packed(shape, w), transformed = winograd ? packed(shape, w, true) : Floats{};
  Floats out(c.batch * c.y.out * c.x.out * c.out_channels);
  c.images = x.data(), c.out = out.data(), c.winograd = winograd ? transformed.data() : nullptr;
  c.weights = {trial % 2 ? panels.data() : nullptr, {w.data(), c.out_channels, 1}};
  is_depthwise ? depthwise(pool, c) : convolve(pool, c);
  expect("convolution", out, convolution(c, [&](i64 i, i64 j, i64) { return x[i] * w[j]; }));
}

void test_signals(int trial) {
  Convolution c = windows(1, pick({3, 17}), pick({5, 20}), false);
  c.y = {1, 1, 1, 1, 1, 0, 1};
  const i64 length = pick({0, 3, c.x.in});
  const Floats x = floats(c.batch * c.x.in * c.channels), w = floats(c.x.kernel * c.channels * c.out_channels);
  const Floats panels = packed({c.x.kernel, c.channels, 1, c.out_channels}, w);
  Floats out(c.batch * c.x.out * c.out_channels);
  c.images = x.data(), c.out = out.data(), c.weights.packed = panels.data();
  convolve_signals(pool, c, {nullptr, nullptr, trial % 2 ? Activation::kLeakyRelu : Activation::kNone, 0.25f}, length);
  expect("signals", out, convolution(c, [&](i64 i, i64 j, i64) {
           return i / c.channels % c.x.in < length ? x[i] * (trial % 2 && x[i] < 0 ? 0.25 : 1) * w[j] : 0;
         }));
}

void test_blend(int) {
  const i64 old_size = pick({1, 9}), new_size = pick({1, 20}), inner = pick({1, 3, 37}), taps = pick({1, 4});
  const Floats x = floats(2 * old_size * inner), weights = floats(taps * new_size);
  std::vector<std::int32_t> places(weights.size());
  for (std::int32_t& place : places) place = pick({-1, 0, old_size / 2, old_size - 1, old_size});
  Floats out(2 * new_size * inner);
  blend(pool, {2, old_size, new_size, inner, taps, x.data(), places.data(), weights.data(), out.data()});
  expect("blend", out, contraction(2 * new_size, taps, inner, [&](i64 row, i64 tap, i64 n) -> double {
           const i64 at = tap * new_size + row % new_size, place = places[at];
           return place < 0 || place >= old_size ? 0 : x[(row / new_size * old_size + place) * inner + n] * weights[at];
         }));
}

void test_integer_product(int trial) {
  IntegerProduct p{};
  const Convolution c = p.windows =
      trial % 4 == 0 ? windows(19, 1, 1, false) : windows(pick({1, 2}), pick({3, 33}), pick({5, 20}), false);
  const WeightShape shape{1, c.y.kernel * c.x.kernel * c.channels / c.groups, c.groups, c.out_channels / c.groups};
  const Bytes x = bytes(c.batch * c.y.in * c.x.in * c.channels), w = bytes(shape.depth * c.out_channels),
              zeros = bytes(c.out_channels);
  p.matrices = 1, p.images = {x.data(), nullptr, 77, u8(pick({0, 128}))},
  p.weights = {w.data(), zeros.data(), 0, u8(pick({0, 128}))};
  std::vector<u32> panels((ceil_div(shape.depth, 4) + 1) * c.groups * round_up(shape.columns, kVectorSize));
  if (trial % 2) pack_codes(p.weights, shape, panels.data()), p.packed = panels.data();
  const auto number = [](u8 byte, const Codes& codes) { return codes.flip ? int(std::int8_t(byte)) : int(byte); };
  Doubles expected = convolution(c, [&](i64 i, i64 j, i64 n) {
    return (number(x[i], p.images) - 77) * (number(w[j], p.weights) - number(zeros[n], p.weights));
  });
  std::vector<std::int32_t> sums(expected.size());
  p.rescaling.output = Rescaling::kSums, p.rescaling.scale = p.rescaling.scale_divisor = 1, p.out = sums.data();
  integer_product(pool, p, has_vnni());
  expect("integer sums", sums, expected, 0);
  std::vector<std::int8_t> codes(sums.size());
  p.rescaling.output = Rescaling::kCodes, p.rescaling.grid = {2048, -5, -128}, p.out = codes.data();
  integer_product(pool, p, has_vnni());
  for (double& each : expected) each = std::clamp(std::rint(each / 2048) - 5, -128.0, 127.0);
  expect("requantised codes", codes, expected, 0);
}

void test_dynamic_quantizer(int) {
  const Floats x = floats(pick({1, 37, 70001}));
  const float low = std::min(0.0f, *std::min_element(x.begin(), x.end()));
  const float step = (std::max(0.0f, *std::max_element(x.begin(), x.end())) - low) / 255;
  Bytes codes(x.size());
  Floats scale(1);
  u8 zero;
  quantize_dynamically(pool, x.data(), x.size(), codes.data(), scale[0], zero);
  Doubles expected;
  for (float each : x) expected.push_back(std::clamp(std::rint(each / step) + std::rint(-low / step), 0.0f, 255.0f));
  expect("dynamic scale", scale, {step}, 0);
  expect("dynamic codes", codes, expected, 0);
}

Doubles softmax_of(Doubles x, i64 columns) {
  const Doubles sums =
      contraction(x.size() / columns, columns, 1, [&](i64 i, i64 k, i64) { return std::exp(x[i * columns + k]); });
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::exp(x[i]) / sums[i / columns];
  return x;
}

void test_rows(int trial) {
  const i64 rows = pick({1, 9}), columns = pick({3, 16, 101});
  const Floats x = floats(rows * columns, 3), gain = floats(columns);
  Floats out(x.size());
  softmax(pool, rows, columns, x.data(), out.data());
  expect("softmax", out, softmax_of({x.begin(), x.end()}, columns));
  const bool centered = trial % 2;
  normalize(pool, {rows, columns, x.data(), gain.data(), nullptr, 1e-3f, centered, out.data()});
  const Doubles mean =
      contraction(rows, columns * centered, 1, [&](i64 i, i64 k, i64) { return x[i * columns + k] / columns; });
  const Doubles square = contraction(
      rows, columns, 1, [&](i64 i, i64 k, i64) { return std::pow(x[i * columns + k] - mean[i], 2) / columns; });
  expect("norm", out, contraction(rows, 1, columns, [&](i64 i, i64, i64 j) {
           return (x[i * columns + j] - mean[i]) / std::sqrt(square[i] + 1e-3) * gain[j];
         }));
}

void test_attention(int) {
  Attention p{};
  p.batch = p.heads = p.key_heads = 1, p.queries = pick({1, 13}), p.keys = pick({1, 70}), p.scale = 0.25f;
  const i64 depth = p.depth = p.value_depth = pick({5, 32});
  const Floats q = floats(p.queries * depth), k = floats(p.keys * depth), v = floats(p.keys * depth);
  Floats out(q.size());
  p.q.first = {q.data(), depth, 1}, p.k.first = {k.data(), depth, 1}, p.v.first = {v.data(), depth, 1};
  p.out.first = {out.data(), depth, 1};
  attention(pool, p);
  const auto score = [&](i64 i, i64 d, i64 j) { return q[i * depth + d] * k[j * depth + d] / 4; };
  const Doubles weights = softmax_of(contraction(p.queries, depth, p.keys, score), p.keys);
  expect("attention", out, contraction(p.queries, p.keys, depth, [&](i64 i, i64 j, i64 d) {
           return weights[i * p.keys + j] * v[j * depth + d];
         }));
}

}  // namespace

int main() {
  for (auto test : {test_matmul, test_weights_in_blocks, test_convolution, test_signals, test_blend,
                    test_integer_product, test_dynamic_quantizer, test_rows, test_attention}) {
    for (int trial = 0; trial < 36; ++trial) test(trial);
  }
  std::printf("%d of %d checks failed\n", failures, checks);
  return failures > 0;
}
