// Vectors of floats, and what else every kernel uses.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__AVX512F__)
constexpr long LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr long LANES = 8, REGISTERS = 16;
#else
#error "the kernels need AVX2"
#endif
constexpr long CACHE_LINE = 64;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  BFloat16(float value) {  // to the nearest even; a NaN stays one
    uint32_t all = __builtin_bit_cast(uint32_t, value);
    bits = value == value ? (all + 0x7FFF + (all >> 16 & 1)) >> 16 : 0x7FC0;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

inline Vec load(const float* from) {
  Vec values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

inline Vec load(const BFloat16* from) {
#if defined(__AVX512F__)
  return Vec(Ints(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from))) << 16);
#else
  return Vec(Ints(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from))) << 16);
#endif
}

inline void store(float* to, Vec values) { std::memcpy(to, &values, sizeof values); }

inline void store(BFloat16* to, Vec values) {
#pragma omp simd
  for (long i = 0; i < LANES; i++) to[i] = values[i];
}

inline Vec all(float value) { return value - Vec{}; }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

inline Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Every lane becomes the combination of all.
template <class Combine>
inline Vec across(Vec values, Combine combine) {
#pragma GCC unroll 4
  for (int gap = LANES / 2; gap; gap /= 2) {
    values = combine(values, __builtin_shuffle(values, lane_numbers() ^ gap));
  }
  return values;
}

// e^x for x <= 0, to the last bit or two: x = n ln 2 + r, and Taylor's series in r.
inline Vec exponential(Vec x) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  Vec rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f, series = all(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  return x < -87.f ? Vec{} : series * Vec((Ints(rounded) + 127) << 23);
}

inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Calls `use` with `count`, from 1 to MOST, as a constant.
template <long MOST, class Use>
inline void as_constant(long count, Use use) {
  if constexpr (MOST > 1) {
    if (count < MOST) return as_constant<MOST - 1>(count, use);
  }
  use(std::integral_constant<long, MOST>{});
}

// Calls `use` with a value of the model's type.
template <class Use>
inline void as_type(long narrow, Use use) {
  narrow ? use(BFloat16{}) : use(float{});
}

// Memory that the calling thread keeps from call to call, on a cache line's boundary.
inline float* scratch(long count) {
  struct alignas(CACHE_LINE) Line {
    float values[CACHE_LINE / 4];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), count * 4 / CACHE_LINE + 1));
  return lines[0].values;
}

struct Rows {
  float* data;
  long stride, step = 1;  // to the next row, and to the next column
  Rows from(long row) const { return {data ? data + row * stride : data, stride, step}; }
};
