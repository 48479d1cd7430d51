// What a layer does to each token's row between its products, each in one pass and in float32.
#include "vectors.h"

namespace {

constexpr long WORTH_THREADS = 16;  // rows

template <class T, class Out>
inline void normalize(const float* x, const T* weight, long width, float epsilon, Out* to) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (long i = 0; i < width; i++) squares += x[i] * x[i];
  float factor = 1 / std::sqrt(squares / width + epsilon);
  for (long i = 0; i < width; i += LANES) store(to + i, load(x + i) * factor * load(weight + i));
}

template <class Out>
inline void turn(const float* x, const float* cos, const float* sin, long half, float scale,
                 Out* to) {
#pragma omp simd
  for (long i = 0; i < half; i++) {
    to[i] = (x[i] * cos[i] - x[half + i] * sin[i]) * scale;
    to[half + i] = (x[half + i] * cos[i] + x[i] * sin[i]) * scale;
  }
}

}  // namespace

extern "C" {

// stream += change, if there is one; then output = RMSNorm(stream)
void add_and_norm(float* stream, const void* change, const void* weight, void* output, long rows,
                  long width, double epsilon, long narrow, long threads) {
  as_type(narrow, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for num_threads(threads) if (rows > WORTH_THREADS)
    for (long at = 0; at < rows * width; at += width) {
      for (long i = at; change && i < at + width; i += LANES) {
        store(stream + i, load(stream + i) + load((const T*)change + i));
      }
      normalize(stream + at, (const T*)weight, width, epsilon, (T*)output + at);
    }
  });
}

// Splits rows of queries, keys and values. The first two are normed, if there are weights for
// that, and rotated. The queries are scaled too, and the rest goes to the rows' slots.
void rotate(const void* qkv, const void* query_norm, const void* key_norm, const float* cos,
            const float* sin, const int64_t* slots, float* queries, void* cache, long rows,
            long heads, long kv_heads, long width, double scale, double epsilon, long narrow,
            long threads) {
  as_type(narrow, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for num_threads(threads) if (rows > WORTH_THREADS)
    for (long row = 0; row < rows; row++) {
      const T* from = (const T*)qkv + row * (heads + 2 * kv_heads) * width;
      T* slot = (T*)cache + slots[row] * 2 * kv_heads * width;
      const float *c = cos + row * width, *s = sin + row * width;
      float* x = scratch(width);
      for (long head = 0; head < heads + kv_heads; head++, from += width) {
        for (long i = 0; i < width; i += LANES) store(x + i, load(from + i));
        if (auto* weight = (const T*)(head < heads ? query_norm : key_norm)) {
          normalize(x, weight, width, epsilon, x);
        }
        if (head < heads) {
          turn(x, c, s, width / 2, scale, queries + (row * heads + head) * width);
        } else {
          turn(x, c, s, width / 2, 1, slot + (head - heads) * width);
        }
      }
      std::copy_n(from, kv_heads * width, slot + kv_heads * width);
    }
  });
}

// output = SiLU(gate) * up, for rows that hold `width` of each
void gate(const void* both, void* output, long rows, long width, long narrow, long threads) {
  as_type(narrow, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for num_threads(threads) if (rows > WORTH_THREADS)
    for (long row = 0; row < rows; row++) {
      const T* from = (const T*)both + 2 * row * width;
      for (long i = 0; i < width; i += LANES) {
        Vec x = load(from + i), small = exponential(x < 0 ? x : -x);
        Vec sigmoid = (x < 0 ? small : all(1)) / (1 + small);
        store((T*)output + row * width + i, x * sigmoid * load(from + width + i));
      }
    }
  });
}
}
