// Attention over the slot cache, a bundle at a time (see bundles.py), in float32 whatever the
// cache's type. Each query of a bundle leaves a *part*, and a query's parts are merged at the end.
#include "vectors.h"

struct Bundle {
  int64_t part, queries;  // its run of `rows`
  int64_t key, keys;      // its run of `slots`
  int64_t position;       // of its first key
};

struct Plan {
  Bundle* bundles;
  int64_t *rows, *slots;     // the row of each part, and the slot of each key
  int64_t *starts, *parts;   // row r has parts[starts[r]] up to parts[starts[r + 1]]
  int64_t* positions;        // by row
  float* queries;            // [row, head, width], scaled
  float *sums, *peaks, *masses;  // [part, head]: weighted values, the top score, the weights' sum
  long bundle_count, row_count, heads, kv_heads, width, narrow;
};

namespace {

constexpr float LOWEST = -1e30f;  // finite, since a query may see nothing of a bundle
constexpr long KEYS = 32;         // at a time, for many queries

template <class T>
void prefetch_all(const T* from, long count) {
  for (long i = 0; i < count; i += CACHE_LINE / sizeof(T)) prefetch(from + i);
}

// Lane i becomes the sum of the lanes of vectors[i].
template <long COUNT = LANES>
inline Vec lane_sums(const Vec* vectors) {
  if constexpr (COUNT == 1) {
    return *vectors;
  } else {
    Vec a = lane_sums<COUNT / 2>(vectors), b = lane_sums<COUNT / 2>(vectors + COUNT / 2);
    Ints even = lane_numbers() * 2;
    return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
  }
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

// One row, with a key in each lane. This waits for memory, so each slot is read whole and once.
template <class T>
void attend_alone(const Plan& p, const Bundle& b, const T* cache, long window) {
  long row = p.rows[b.part], width = p.width, half = p.kv_heads * width, first = b.part * p.heads;
  const int64_t* slots = p.slots + b.key;
  std::fill_n(p.sums + first * width, p.heads * width, 0.f);
  std::fill_n(p.peaks + first, p.heads, LOWEST);
  std::fill_n(p.masses + first, p.heads, 0.f);
  long begin = std::max(0L, p.positions[row] - window + 1 - b.position);
  for (long key = begin; key < b.keys; key += LANES) {
    const T *here[LANES], *next[LANES];
    for (long i = 0; i < LANES; i++) {
      here[i] = cache + slots[std::min(key + i, b.keys - 1)] * 2 * half;
      next[i] = cache + slots[std::min(key + LANES + i, b.keys - 1)] * 2 * half;
    }
    for (long head = 0; head < p.heads; head++) {
      long offset = head / (p.heads / p.kv_heads) * width;
      for (long i = head; i < LANES; i += p.heads) prefetch_all(next[i], 2 * half);
      const float* query = p.queries + (row * p.heads + head) * width;
      Vec dots[LANES] = {};
      for (long d = 0; d < width; d += LANES) {
#pragma GCC unroll 16
        for (long i = 0; i < LANES; i++) dots[i] += load(query + d) * load(here[i] + offset + d);
      }
      Vec scores = lane_numbers() < int(b.keys - key) ? lane_sums(dots) : all(-INFINITY);
      float &peak = p.peaks[first + head], &mass = p.masses[first + head];
      Vec top = larger(across(scores, larger), all(peak));
      Vec weights = exponential(scores - top), fade = exponential(peak - top);
      peak = top[0], mass = mass * fade[0] + across(weights, std::plus<Vec>())[0];
      float* sum = p.sums + (first + head) * width;
      for (long d = 0; d < width; d += LANES) {
        Vec totals[2] = {load(sum + d) * fade};
#pragma GCC unroll 16
        for (long i = 0; i < LANES; i++) {
          totals[i % 2] += weights[i] * load(here[i] + half + offset + d);
        }
        store(sum + d, totals[0] + totals[1]);
      }
    }
  }
}

// Up to V vectors of one key head's queries, from its `first`, with a query in each lane.
template <long V, class T>
void attend_together(const Plan& p, const Bundle& b, const T* cache, long window, long kv_head,
                     long first, long count) {
  constexpr long N = V * LANES;
  long width = p.width, half = p.kv_heads * width, repeats = p.heads / p.kv_heads;
  float* queries = scratch(2 * width * (N + KEYS) + KEYS * N);  // [width, N], as are the sums
  float *sums = queries + width * N, *keys = sums + width * N, *values = keys + KEYS * width;
  float* weights = values + KEYS * width;  // [KEYS, N]
  Ints last[V];                            // the last key that each query sees
  Vec peaks[V], masses[V] = {};
  long lines[N], begin = b.keys, end = 0;
  for (long i = 0; i < N; i++) {
    long query = first + std::min(i, count - 1), part = b.part + query / repeats;
    long head = kv_head * repeats + query % repeats, sees = p.positions[p.rows[part]] - b.position;
    const float* from = p.queries + (p.rows[part] * p.heads + head) * width;
    for (long d = 0; d < width; d++) queries[d * N + i] = from[d];
    lines[i] = part * p.heads + head, last[i / LANES][i % LANES] = sees;
    begin = std::min(begin, std::max(0L, sees - window + 1));
    end = std::max(end, std::min(b.keys, sees + 1));
  }
  std::fill_n(sums, width * N, 0.f);
  std::fill_n(peaks, V, all(LOWEST));
  auto slot = [&](long key) {
    return cache + p.slots[b.key + std::min(key, end - 1)] * 2 * half + kv_head * width;
  };
  auto nothing = [](long) {};
  for (long key = begin; key < end; key += KEYS) {
    long size = std::min(KEYS, end - key);
    for (long i = 0; i < size; i += ROWS) {
      for (long j = i; j < i + ROWS; j++) {
        const T *from = slot(key + j), *next = slot(key + j + KEYS);
        for (long d = 0; d < width; d += LANES) {
          store(keys + j * width + d, load(from + d));
          store(values + j * width + d, load(from + half + d));
        }
        prefetch_all(next, width), prefetch_all(next + half, width);
      }
      tile<ROWS, V>({keys + i * width, width}, queries, width, {}, {weights + i * N, N}, nothing);
    }
    for (long v = 0; v < V; v++) {
      float* column = weights + v * LANES;
      Vec top = peaks[v];
      for (long i = 0; i < size; i++) {
        Ints behind = last[v] - int(key + i);
        Vec score = behind >= 0 && behind < int(window) ? load(column + i * N) : all(-INFINITY);
        store(column + i * N, score), top = larger(top, score);
      }
      Vec fade = exponential(peaks[v] - top);
      peaks[v] = top, masses[v] *= fade;
      for (long i = 0; i < size; i++) {
        Vec weight = exponential(load(column + i * N) - top);
        store(column + i * N, weight), masses[v] += weight;
      }
      for (long d = v * LANES; d < width * N; d += N) store(sums + d, load(sums + d) * fade);
    }
    for (long d = 0; d < width; d += ROWS) {
      Rows out{sums + d * N, N};
      tile<ROWS, V>({values + d, 1, width}, weights, size, out, out, nothing);
    }
  }
  for (long i = 0; i < count; i++) {
    p.peaks[lines[i]] = peaks[i / LANES][i % LANES];
    p.masses[lines[i]] = masses[i / LANES][i % LANES];
    for (long d = 0; d < width; d++) p.sums[lines[i] * width + d] = sums[d * N + i];
  }
}

template <class T>
void attend_bundle(const Plan& p, const Bundle& b, const T* cache, long window) {
  if (b.queries == 1) return attend_alone(p, b, cache, window);
  long total = b.queries * (p.heads / p.kv_heads);
  for (long kv_head = 0; kv_head < p.kv_heads; kv_head++) {
    for (long first = 0; first < total; first += PANEL) {
      long count = std::min(PANEL, total - first);
      as_constant<3>((count + LANES - 1) / LANES, [&](auto V) {
        attend_together<V>(p, b, cache, window, kv_head, first, count);
      });
    }
  }
}

template <class T>
void merge(const Plan& p, long row, T* output) {
  const int64_t *begin = p.parts + p.starts[row], *end = p.parts + p.starts[row + 1];
  float* shares = scratch(end - begin);
  for (long head = 0; head < p.heads; head++, output += p.width) {
    float peak = LOWEST, mass = 0;
    for (auto part = begin; part < end; part++) {
      peak = std::max(peak, p.peaks[*part * p.heads + head]);
    }
    for (auto part = begin; part < end; part++) {
      shares[part - begin] = exponential(all(p.peaks[*part * p.heads + head] - peak))[0];
      mass += shares[part - begin] * p.masses[*part * p.heads + head];
    }
    for (long d = 0; d < p.width; d += LANES) {
      Vec sum{};
      for (auto part = begin; part < end; part++) {
        sum += shares[part - begin] * load(p.sums + (*part * p.heads + head) * p.width + d);
      }
      store(output + d, sum * (1 / mass));
    }
  }
}

}  // namespace

// `cache` is one layer's [slot, keys or values, head, width], and `output` is [row, head, width].
extern "C" void attend(const Plan* plan, const void* cache, long window, void* output,
                       long threads) {
  const Plan& p = *plan;
  as_type(p.narrow, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
      for (long i = 0; i < p.bundle_count; i++) {
        attend_bundle(p, p.bundles[i], (const T*)cache, window);
      }
#pragma omp for schedule(static)
      for (long row = 0; row < p.row_count; row++) {
        merge(p, row, (T*)output + row * p.heads * p.width);
      }
    }
  });
}
