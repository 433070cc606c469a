// Exact sums of products of bytes. Each 32-bit lane holds a word of four. One operand is unsigned, and one signed.
#pragma once

#include <type_traits>

#include "gemm.h"

namespace sdjax {

using Shorts = std::uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedShorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = u8 __attribute__((vector_size(kLanes)));
using Lanes = u8[kLanes];
constexpr std::uint16_t mask_of(i64 count) { return (1u << count) - 1; }
constexpr i64 kVectorBytes = 4 * kLanes;
constexpr i64 kAhead = 8192;  // bytes of weights that a single row fetches before their turn

// kVnni is one instruction. kNibbles is for weights below 16, and sums up to eight words in 16 bits. kWide is for any
// weights, and reads each word of activations as two of 16-bit numbers: its even bytes, and then its odd ones.
enum Method { kVnni, kNibbles, kWide };
template <Method M>
constexpr int kWordsPerStep = M == kWide ? 2 : 1;

// Assembly lets one build serve CPUs with and without VNNI.
#define INSTRUCTION(name, constraint, out, a, b) asm(name " %2, %1, %0" : constraint(out) : "v"(a), "v"(b))
#if defined(__AVX2__)
#define KEEP_IN_REGISTER(x) asm("" : "+v"(x))  // or GCC loads it again for each use
#else
#define KEEP_IN_REGISTER(x)
#endif

// The sum of each lane's two products of signed 16-bit numbers.
ALWAYS_INLINE Bits pair_products(Bits a, Bits b) {
#if defined(__AVX2__)
  INSTRUCTION("vpmaddwd", "=v", a, a, b);
  return a;
#else
  return Bits((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) + Bits((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

ALWAYS_INLINE Bits half_of(Bits x, int odd, bool is_signed) {  // the even or the odd bytes, as 16-bit numbers
  return is_signed ? Bits(SignedShorts(Shorts(x) << 8 * !odd) >> 8) : Bits(odd ? Shorts(x) >> 8 : Shorts(x) & 255);
}

template <Method M>
ALWAYS_INLINE Bits multiply_add(Bits sums, Bits w, Bits x) {  // of bytes, w is the unsigned operand
#if defined(__AVX512F__)
  if constexpr (M == kVnni) INSTRUCTION("vpdpbusd", "+v", sums, w, x);
#elif defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12)  // older assemblers lack this form
  if constexpr (M == kVnni) INSTRUCTION("%{vex%} vpdpbusd", "+v", sums, w, x);
#else
#define WITHOUT_VNNI
#endif
#if defined(__AVX2__)  // in one piece, or GCC forms all the products first, and runs out of registers
  Bits t;
  if constexpr (M == kNibbles) asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(t) : "v"(w), "v"(x));
  if constexpr (M == kWide) asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(t) : "v"(w), "v"(x));
  return sums;
#else
  return sums + pair_products(w, x);
#endif
}

// What `multiply_add` has summed, as 32-bit numbers.
template <Method M>
ALWAYS_INLINE Bits total(Bits sums) {
  return M == kNibbles ? pair_products(sums, Bits{} + 0x10001) : sums;
}

// `multiply_add` for words that are not widened.
template <Method M>
ALWAYS_INLINE Bits add_words(Bits sums, Bits w, Bits x) {
  if constexpr (M != kWide) return multiply_add<M>(sums, w, x);
  UNROLL for (int odd = 0; odd < 2; ++odd) sums += pair_products(half_of(w, odd, false), half_of(x, odd, true));
  return sums;
}

// Calls f with the quickest method as a constant.
template <bool Nibbles = false, class F>
ALWAYS_INLINE void with_method([[maybe_unused]] bool vnni, F f) {
#if !defined(WITHOUT_VNNI)
  if (vnni) return f(std::integral_constant<Method, kVnni>{});
#endif
  f(std::integral_constant<Method, (Nibbles && kLanes > 4 ? kNibbles : kWide)>{});
}

// With a count, as `load`.
ALWAYS_INLINE Bits load_words(const void* from, i64 count = kLanes) {
  return Bits(load(static_cast<const float*>(from), count));
}
ALWAYS_INLINE void store_words(void* to, Bits v, i64 count = kLanes) { store(static_cast<float*>(to), Vec(v), count); }

// A byte for each lane, or zero from `count` on.
ALWAYS_INLINE Bits load_bytes(const u8* from, i64 count = kLanes) {
  u8 some[kLanes];
  [[maybe_unused]] Bits wide;
  if (__builtin_expect(count < kLanes, 0)) {
#if defined(__AVX512F__)
    asm("vpmovzxbd %1, %0%{%2%}%{z%}" : "=v"(wide) : "m"(*reinterpret_cast<const Lanes*>(from)), "Yk"(mask_of(count)));
    return wide;
#endif
    for (int i = 0; i < kLanes; ++i) some[i] = i < count ? from[i] : 0;
    from = some;
  }
#if defined(__AVX2__)
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const Lanes*>(from)));
  return wide;
#else
  return Bits{from[0], from[1], from[2], from[3]};
#endif
}

// The low byte of each of the first `count` lanes.
ALWAYS_INLINE void store_bytes(u8* to, Bits v, i64 count = kLanes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  INSTRUCTION("vpshufb", "=v", v, v, Bits{} + 0x0c080400);
  const std::uint64_t bytes = v[0] | std::uint64_t{v[4]} << 32;
#else
  const Bytes bytes = __builtin_convertvector(v, Bytes);
#endif
  if (__builtin_expect(count >= kLanes, 1)) return void(std::memcpy(to, &bytes, kLanes));
#if defined(__AVX512F__)
  asm("vpmovdb %1, %0%{%2%}" : "+m"(*reinterpret_cast<Lanes*>(to)) : "v"(v), "Yk"(mask_of(count)));
#else
  for (int i = 0; i < count; ++i) to[i] = reinterpret_cast<const u8*>(&bytes)[i];
#endif
}

ALWAYS_INLINE Vec as_floats(Bits x) { return __builtin_convertvector(Ints(x), Vec); }

ALWAYS_INLINE std::uintptr_t address_of(const u8* base, i64 offset) {
  return reinterpret_cast<std::uintptr_t>(base) + offset;
}

// The nearest integers, with halves to even, in the low 22 bits.
ALWAYS_INLINE Bits nearest(Vec x) { return Bits(x + 0x1.8p23f); }

// Prepares a row of activations for kWide, in place.
ALWAYS_INLINE void widen_row(u8* row, i64 size, bool is_signed = true) {
  for (i64 at = round_up(size, kVectorBytes); (at -= kVectorBytes) >= 0;) {
    const Bits x = load_words(row + at), even = half_of(x, 0, is_signed), odd = half_of(x, 1, is_signed);
    store_words(row + 2 * at, SHUFFLE(even, odd, ZIP_LOW));
    store_words(row + 2 * at + kVectorBytes, SHUFFLE(even, odd, ZIP_HIGH));
  }
}

// Adds `steps` words of each row of activations, times a panel of [steps, width] words, which may be `Signed`.
template <Method M, bool Prefetches = false, bool Signed = false, int Rows, int Vectors>
ALWAYS_INLINE void accumulate(Bits (&sums)[Rows][Vectors], const u8* a, i64 stride, const u8* b, i64 width, i64 steps,
                              std::uintptr_t ahead = 0) {
  for (i64 step = 0; step < steps; ++step, b += 4 * width) {
    if (Prefetches) prefetch(ahead + 64 * step);
    UNROLL for (int half = 0; half < kWordsPerStep<M>; ++half, a += 4) {
      Bits w[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        w[v] = load_words(b + v * kVectorBytes);
        if (M == kWide) w[v] = half_of(w[v], half, Signed);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        u32 word;
        std::memcpy(&word, a + r * stride, 4);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = multiply_add<M>(sums[r][v], Signed ? Bits{} + word : w[v], Signed ? w[v] : Bits{} + word);
        }
      }
    }
  }
}

// Covers a panel with calls of tile(rows, vectors, row, column), whose first two are constants. Rows go in pairs.
template <int Vectors = kTileVectors, class F>
ALWAYS_INLINE void for_each_tile(i64 rows, i64 width, F tile, i64 column = 0) {
  if (column + Vectors * kLanes <= width) {
    const std::integral_constant<int, Vectors> vectors;
    i64 row = 0;
    for (; row + kTileRows <= rows + 1; row += kTileRows)
      tile(std::integral_constant<int, kTileRows>{}, vectors, row, column);
    for (; row < rows; row += 2) tile(std::integral_constant<int, 2>{}, vectors, row, column);
    column += Vectors * kLanes;
  }
  if constexpr (Vectors > 1) for_each_tile<Vectors / 2>(rows, width, tile, column);
}

// Lane i is v[index[i]].
ALWAYS_INLINE Vec permuted(Vec v, Ints index) {
#if defined(__AVX2__)
  INSTRUCTION("vpermps", "=v", v, index, v);
  return v;
#else
  return Vec{v[index[0]], v[index[1]], v[index[2]], v[index[3]]};
#endif
}

}  // namespace sdjax
