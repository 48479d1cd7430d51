// What a layer does to a token's row between its products, each in one pass and in float32.
#pragma once
#include "vectors.h"

inline void add(float* stream, const float* change, long width) {
  for (long i = 0; i < width; i += LANES) store(stream + i, load(stream + i) + load(change + i));
}

// RMSNorm
template <class T>
inline void normalize(const float* x, const T* weight, long width, float epsilon, float* to) {
  Vec squares{};
  for (long i = 0; i < width; i += LANES) squares += load(x + i) * load(x + i);
  float factor = 1 / std::sqrt(across(squares, std::plus<Vec>())[0] / width + epsilon);
  for (long i = 0; i < width; i += LANES) store(to + i, load(x + i) * factor * load(weight + i));
}

// The rotary embedding of one head.
template <class Out>
inline void turn(const float* x, const float* cos, const float* sin, long half, float scale,
                 Out* to) {
#pragma omp simd
  for (long i = 0; i < half; i++) {
    to[i] = (x[i] * cos[i] - x[half + i] * sin[i]) * scale;
    to[half + i] = (x[half + i] * cos[i] + x[i] * sin[i]) * scale;
  }
}

// to = SiLU(gate) * up, for a row that holds `width` of each
inline void gate(const float* both, long width, float* to) {
  for (long i = 0; i < width; i += LANES) {
    Vec x = load(both + i), small = exponential(x < 0 ? x : -x);
    Vec sigmoid = (x < 0 ? small : all(1)) / (1 + small);
    store(to + i, x * sigmoid * load(both + width + i));
  }
}
