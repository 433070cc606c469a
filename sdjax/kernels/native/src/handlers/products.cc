// Matmul, attention, recurrent cells, and the rows around them.
#include "call.h"

namespace sdjax {
namespace {

void run_pack(const Call& call) {
  const auto [taps, depth, groups, columns] = call.integers<4>("sizes");
  const bool winograd = call.attribute<bool>("winograd");
  require(!winograd || taps == 9, "Winograd", "needs 3x3 filters");
  const float* weights = call.input(0, "the weights", product({taps, depth, groups, columns}));
  float* out = call.output(packed_size({winograd ? kWinogradTaps : taps, depth, groups, columns}));
  pack({taps, depth, groups, columns}, {weights, groups * columns, 1}, depth * groups * columns, winograd, out);
}

void run_matmul(const Call& call) {
  const auto [outer, inner, rows, depth, columns] = call.integers<5>("sizes");
  Matmul m{outer,
           inner,
           rows,
           depth,
           columns,
           call.view(0, "a", {outer, inner, rows, depth}),
           {},
           nullptr,
           call.scaling_epilogue(2, columns),
           call.output(product({outer, inner, rows, columns}))};
  if (call.attribute<bool>("packed")) {
    m.packed_b = call.input(1, "b", packed_size({1, depth, 1, columns}));
  } else {
    m.b = call.view(1, "b", {outer, inner, depth, columns});
  }
  if (!call.is_empty()) matmul(call.pool, m);
}

void run_attention(const Call& call) {
  const auto [batch, heads, key_heads, queries, keys, depth, value_depth] = call.integers<7>("sizes");
  call.output(product({batch, heads, queries, value_depth}));
  if (call.is_empty()) return;
  require(key_heads > 0 && heads % key_heads == 0, "the key heads", "must divide the query heads");
  const std::array<i64, 4> scores{batch, heads, queries, keys};
  Attention p{batch,
              heads,
              key_heads,
              queries,
              keys,
              depth,
              value_depth,
              call.view(0, "q", {batch, heads, queries, depth}),
              call.view(1, "k", {batch, key_heads, keys, depth}),
              call.view(2, "v", {batch, key_heads, keys, value_depth}),
              call.has(3) ? call.view(3, "mask", scores) : Batch<const float>{},
              call.has(4) ? call.view<const bool>(4, "keep", scores) : Batch<const bool>{},
              call.attribute<float>("scale"),
              call.attribute<float>("fill"),
              call.attribute<bool>("guarded"),
              call.view<float>(call.result, "out", {batch, heads, queries, value_depth})};
  require(p.q.first.column_stride == 1 && p.out.first.column_stride == 1 &&
              (!call.has(3) || p.mask.first.column_stride == 1) && (!call.has(4) || p.keep.first.column_stride == 1),
          "the queries, the masks and the result", "need contiguous rows");
  p.zeroes_nan = call.attribute<bool>("zeroes_nan");
  if (call.has(5)) p.keys = min(max(*call.input<std::int32_t>(5, "the length", 1), 1), keys);
  attention(call.pool, p);
}

template <auto kernel>
void run_softmax(const Call& call) {
  const auto [rows, columns] = call.integers<2>("sizes");
  const i64 size = product({rows, columns});
  kernel(call.pool, rows, columns, call.input(0, "x", size), call.output(size));
}

void run_normalize(const Call& call) {
  const auto [rows, columns] = call.integers<2>("sizes");
  const i64 size = product({rows, columns});
  normalize(call.pool, {rows, columns, call.input(0, "x", size), call.optional(1, "the gain", columns),
                        call.optional(2, "the bias", columns), call.attribute<float>("epsilon"),
                        call.attribute<bool>("centered"), call.output(size)});
}

void run_group_norm(const Call& call) {
  const auto [batch, rows, columns, groups] = call.integers<4>("sizes");
  require(groups > 0 && columns % groups == 0, "groups", "must divide the channels");
  const i64 size = product({batch, rows, columns});
  const GroupNorm p{batch,
                    rows,
                    columns,
                    groups,
                    call.input(0, "x", size),
                    call.input(1, "the gain", groups),
                    call.input(2, "the bias", groups),
                    call.attribute<float>("epsilon"),
                    call.scaling_epilogue(3, columns),
                    call.output(size)};
  if (!call.is_empty()) group_norm(call.pool, p);
}

void run_gate(const Call& call) {
  const auto [rows, columns] = call.integers<2>("sizes");
  const Matrix a = call.view(0, "a", {1, 1, rows, columns}).first, b = call.view(1, "b", {1, 1, rows, columns}).first;
  require(a.column_stride == 1 && b.column_stride == 1, "a gate", "needs contiguous rows");
  const Epilogue second{nullptr, nullptr, call.choice<Activation>("activation"), call.attribute<float>("alpha"),
                        call.attribute<float>("beta")};
  const Gate p{rows, columns, a, b, call.first_activation(), second, call.output(product({rows, columns}))};
  if (!call.is_empty()) gate(call.pool, p);
}

void run_look_up(const Call& call) {
  const auto [rows, columns, count] = call.integers<3>("sizes");
  const Lookup p{rows,
                 columns,
                 count,
                 call.input(0, "the table", product({rows, columns})),
                 call.input<std::int32_t>(1, "the places", count),
                 call.attribute<float>("fill"),
                 call.output(product({count, columns}))};
  if (!call.is_empty()) look_up(call.pool, p);
}

void run_top_k(const Call& call) {
  const auto [rows, columns, k] = call.integers<3>("sizes");
  require(k > 0 && k <= columns && columns <= INT32_MAX, "k", "is out of range");
  require(call.more_results.size() == 1, "a result", "is missing");
  const i64 size = product({rows, k});
  top_k(call.pool, rows, columns, k, call.input(0, "x", product({rows, columns})), call.output(size),
        Call::dense<std::int32_t>(**call.more_results.get<ffi::AnyBuffer>(0), "the positions", size));
}

void run_l1_norm(const Call& call) {
  const auto [size] = call.integers<1>("sizes");
  *call.output(1) = l1_norm(call.pool, size, call.input(0, "x", size));
}

void run_recurrence(const Call& call, bool backward) {
  const auto [steps, batch, units] = call.integers<3>("sizes");
  const auto order = call.integers<4>("order");
  const bool is_lstm = call.has(4), resets_first = call.has(1);
  require(!is_lstm || !resets_first, "an LSTM", "has one matrix of weights");
  int places = 0;
  for (i64 place : order) places |= place >= 0 && place < 4 ? 1 << place : 0;
  require(places == 15 && (is_lstm || order[0] + order[1] == 1), "the order", "must name each gate once");
  const i64 gates = is_lstm ? 4 : 3, state = product({batch, units}), sequence = product({steps, state});
  const i64 all_gates = product({sequence, gates}), saved = product({sequence, gates + 1});
  const auto packed = [&, units = units](i64 runs) {
    const i64 width = product({runs, units});
    return packed_size({1, backward ? width : units, 1, backward ? units : width});
  };
  // The forward pass may have the operands and results of a second layer, which reads in the other direction.
  const i64 count = !backward && call.has(7) ? 2 : 1;
  Recurrence layers[2];
  RecurrentForward arrays[2];
  for (i64 n = 0, in = 0, out = 0; n < count; ++n, in += 7, out += 4 + is_lstm) {
    layers[n] = {steps,
                 batch,
                 units,
                 {order[0], order[1], order[2], order[3]},
                 call.attribute<bool>("reverse") != n,
                 call.attribute<float>("clip"),
                 call.input(in, "the weights", packed(gates - resets_first)),
                 resets_first ? call.input(in + 1, "the candidate's weights", packed(1)) : nullptr,
                 call.input<bool>(in + 2, "the mask", product({steps, batch})),
                 call.input(in + 3, "h", state),
                 is_lstm ? call.input(in + 4, "c", state) : nullptr};
    float *h = call.output(out + 3 - backward, state), *c = is_lstm ? call.output(out + 4 - backward, state) : nullptr;
    if (backward) {
      const RecurrentBackward b{call.input(5, "the old h", sequence),
                                call.input(6, "the gates", saved),
                                call.input(7, "the cotangent", sequence),
                                call.output(0, all_gates),
                                call.output(1, all_gates, !is_lstm),
                                h,
                                c};
      return state ? recur_backward(call.pool, layers[0], b) : void();
    }
    float* kept = call.output(out + 2, saved, false);
    arrays[n] = {call.input(in + 5, "the inputs", all_gates),
                 call.input(in + 6, "the bias", product({gates, units})),
                 call.output(out, sequence, false),
                 call.output(out + 1, sequence, kept),
                 kept,
                 h,
                 c};
  }
  if (state) recur(call.pool, count, layers, arrays);
}

}  // namespace

const Handlers kProductHandlers = {
    {"pack", run_pack},
    {"matmul", run_matmul},
    {"attention", run_attention},
    {"softmax", run_softmax<softmax>},
    {"log_softmax", run_softmax<log_softmax>},
    {"normalize", run_normalize},
    {"group_norm", run_group_norm},
    {"gate", run_gate},
    {"look_up", run_look_up},
    {"top_k", run_top_k},
    {"l1_norm", run_l1_norm},
    {"recur", [](const Call& call) { run_recurrence(call, false); }},
    {"recur_backward", [](const Call& call) { run_recurrence(call, true); }},
};

}  // namespace sdjax
