// The tile of a matrix product, which the products and attention are built on.
#pragma once
#include "vectors.h"

// Two bfloat16 values that follow each other along a product's depth, the first in the low half.
// Weights of this type take inputs of this type, and a CPU with bfloat16 instructions.
struct Pair {
  uint32_t bits;
};

#if defined(__AVX512BF16__)
constexpr bool HAS_PAIRS = true;

inline Vec multiply_add(Pair, Vec inputs, Vec weights, Vec sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)inputs, (__m512bh)weights);
}

// Rounds a row to bfloat16 in place, so that its first half holds pairs.
inline void pair_up(float* row, long width) {
  for (long i = 0; i < width; i += LANES) {
    _mm256_storeu_si256((__m256i*)(row + i / 2), (__m256i)_mm512_cvtneps_pbh(load(row + i)));
  }
}
#else
constexpr bool HAS_PAIRS = false;
inline void pair_up(float*, long) { __builtin_trap(); }
#endif

template <class W>
inline Vec multiply_add(W, Vec inputs, Vec weights, Vec sums) {
  return sums + inputs * weights;
}

template <long V, class W>
inline void load_row(const W* from, Vec (&to)[V]) {
#pragma GCC unroll 3
  for (long v = 0; v < V; v++) to[v] = load((const float*)from + v * LANES);
}

// Each word has a value of the first vector in its low half, and one of the second above it.
inline void load_row(const BFloat16* from, Vec (&to)[2]) {
  Ints pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  to[0] = Vec(pairs << 16), to[1] = Vec(pairs & ~0xFFFF);
}

// y = start + x w, for R rows and V vectors. No `start` means 0. `between` runs at each row of w.
template <long R, long V, class W, class Between>
inline void tile(Rows x, const W* w, long depth, Rows start, Rows y, Between between) {
  Vec sums[R][V];
#pragma GCC unroll 24
  for (long i = 0; i < R * V; i++) {
    sums[i / V][i % V] = start.data ? load(start.from(i / V).data + i % V * LANES) : Vec{};
  }
#pragma GCC unroll 4
  for (long k = 0; k < depth; k++, w += V * LANES) {
    between(k);
    Vec weights[V];
    load_row(w, weights);
#pragma GCC unroll 24
    for (long i = 0; i < R * V; i++) {
      Vec input = all(x.data[i / V * x.stride + k * x.step]);
      sums[i / V][i % V] = multiply_add(W{}, input, weights[i % V], sums[i / V][i % V]);
    }
  }
#pragma GCC unroll 24
  for (long i = 0; i < R * V; i++) store(y.from(i / V).data + i % V * LANES, sums[i / V][i % V]);
}
