// Attention over the slot cache, a bundle at a time (see bundles.py), in float32 whatever the
// cache's type. Each query of a bundle leaves a *part*, and a query's parts are merged at the end.
#pragma once
#include "tile.h"

struct Bundle {
  int64_t part, queries;  // its run of `rows`
  int64_t key, keys;      // its run of `slots`
  int64_t position;       // of its first key
  int64_t kv_head;        // the one head that it is for, if it has several queries
};

struct Plan {
  Bundle* bundles;
  int64_t *rows, *slots;     // the row of each part, and the slot of each key
  int64_t *starts, *parts;   // row r has parts[starts[r]] up to parts[starts[r + 1]]
  int64_t* positions;        // by row
  float* queries;            // [row, head, width], scaled
  float *sums, *peaks, *masses;  // [part, head]: weighted values, the top score, the weights' sum
  long bundle_count, heads, kv_heads, width;
};

namespace attention {

constexpr float LOWEST = -1e30f;  // finite, since a query may see nothing of a bundle
constexpr long KEYS = 32;         // at a time
constexpr long ROWS = REGISTERS / 4, QUERIES = 3 * LANES;  // of a tile
constexpr long AHEAD = 16;  // keys, for one query

template <class T>
void prefetch_all(const T* from, long count) {
  for (long i = 0; i < count; i += CACHE_LINE / sizeof(T)) prefetch(from + i);
}

// Lane i becomes the sum of the lanes of vectors[i].
template <int COUNT = LANES>
inline Vec lane_sums(const Vec* vectors) {
  if constexpr (COUNT == 1) {
    return *vectors;
  } else {
    Vec a = lane_sums<COUNT / 2>(vectors), b = lane_sums<COUNT / 2>(vectors + COUNT / 2);
    Ints lanes = lane_numbers(), of_b = (lanes & COUNT / 2) / (COUNT / 2) * int(LANES);
    Vec kept = __builtin_shuffle(a, b, lanes + of_b), moved = __builtin_shuffle(b, a, lanes + of_b);
    return kept + __builtin_shuffle(moved, lanes ^ COUNT / 2);
  }
}

// The scores of H heads that share a key head, for LANES keys. Each has a row of `scores`.
template <long H, class T>
inline void score(const float* queries, long width, const T* const* keys, long offset,
                  Rows scores) {
  Vec dots[H][LANES];
  for (long key = 0; key < LANES; key += 4) {
    Vec sums[H][4] = {};
    for (long d = 0; d < width; d += LANES) {
#pragma GCC unroll 4
      for (long i = 0; i < 4; i++) {
        prefetch(keys[key + i + AHEAD] + offset + d);
        Vec own = load(keys[key + i] + offset + d);
#pragma GCC unroll 3
        for (long h = 0; h < H; h++) sums[h][i] += own * load(queries + h * width + d);
      }
    }
#pragma GCC unroll 12
    for (long i = 0; i < H * 4; i++) dots[i / 4][key + i % 4] = sums[i / 4][i % 4];
  }
  for (long h = 0; h < H; h++) store(scores.from(h).data, lane_sums(dots[h]));
}

// Adds LANES weighted values to V vectors of the sums of H such heads.
template <long H, long V, class T>
inline void weigh(Rows weights, const T* const* values, long offset, Rows sums) {
  Vec totals[H][V];
  auto sum = [&](long i) { return sums.from(i / V).data + i % V * LANES; };
#pragma GCC unroll 12
  for (long i = 0; i < H * V; i++) totals[i / V][i % V] = load(sum(i));
#pragma GCC unroll 1
  for (long key = 0; key < LANES; key++) {
#pragma GCC unroll 4
    for (long v = 0; v < V; v++) {
      bool starts_line = v * LANES * sizeof(T) % CACHE_LINE == 0;
      if (starts_line) prefetch(values[key + AHEAD] + offset + v * LANES);
      Vec own = load(values[key] + offset + v * LANES);
#pragma GCC unroll 3
      for (long h = 0; h < H; h++) totals[h][v] += own * weights.from(h).data[key];
    }
  }
#pragma GCC unroll 12
  for (long i = 0; i < H * V; i++) store(sum(i), totals[i / V][i % V]);
}

// Turns a head's scores into weights, and fades what it has gathered if one is a new peak.
inline void soften(float* scores, long count, float& peak, float& mass, float* sums, long width) {
  Vec top = all(peak), total{};
  for (long i = 0; i < count; i += LANES) top = larger(top, load(scores + i));
  top = across(top, larger);
  for (long i = 0; i < count; i += LANES) {
    Vec weights = exponential(load(scores + i) - top);
    store(scores + i, weights), total += weights;
  }
  Vec fade = exponential(peak - top);
  for (long d = 0; d < width; d += LANES) store(sums + d, load(sums + d) * fade);
  peak = top[0], mass = mass * fade[0] + across(total, std::plus<Vec>())[0];
}

// One row, with a key in each lane. Memory sets the pace. So each line of the cache is loaded once
// for up to three heads, and each load prefetches the same line of a later key or value.
template <class T>
void attend_alone(const Plan& p, const Bundle& b, const T* cache, long window) {
  long row = p.rows[b.part], width = p.width, half = p.kv_heads * width, first = b.part * p.heads;
  const float* queries = p.queries + row * p.heads * width;
  float *peaks = p.peaks + first, *masses = p.masses + first;
  Rows scores{scratch(p.heads * KEYS), KEYS}, sums{p.sums + first * width, width};
  std::fill_n(sums.data, p.heads * width, 0.f);
  std::fill_n(peaks, p.heads, LOWEST);
  std::fill_n(masses, p.heads, 0.f);
  long begin = std::max(0L, p.positions[row] - window + 1 - b.position);
  for (long start = begin; start < b.keys; start += KEYS) {
    long count = std::min(KEYS, b.keys - start), padded = (count + LANES - 1) / LANES * LANES;
    auto slot = [&](long i) {
      return cache + p.slots[b.key + std::min(start + i, b.keys - 1)] * 2 * half;
    };
    const T *keys[2 * KEYS + AHEAD], **values = keys + padded;  // in the order of their use
    for (long i = 0; i < padded; i++) keys[i] = slot(i), values[i] = keys[i] + half;
    for (long i = 0; i < AHEAD; i++) values[padded + i] = slot(KEYS + i);
    auto each_tile = [&, repeats = p.heads / p.kv_heads](auto use) {
      for (long key = 0; key < padded; key += LANES) {
        for (long kv_head = 0; kv_head < p.kv_heads; kv_head++) {
          for (long i = 0; i < repeats; i += 3) {
            long head = kv_head * repeats + i;
            Rows own{scores.from(head).data + key, KEYS};
            as_constant<3>(repeats - i, [&](auto H) { use(H, key, head, kv_head * width, own); });
          }
        }
      }
    };
    each_tile([&](auto H, long key, long head, long offset, Rows own) {
      score<H>(queries + head * width, width, keys + key, offset, own);
    });
    for (long head = 0; head < p.heads; head++) {
      float* own = scores.from(head).data;
      std::fill(own + count, own + padded, -INFINITY);
      soften(own, padded, peaks[head], masses[head], sums.from(head).data, width);
    }
    each_tile([&](auto H, long key, long head, long offset, Rows own) {
      for (long d = 0; d < width; d += 4 * LANES) {
        as_constant<4>((width - d) / LANES, [&](auto V) {
          weigh<H, V>(own, values + key, offset + d, {sums.from(head).data + d, width});
        });
      }
    });
  }
}

// Up to V vectors of one key head's queries, from its `first`, with a query in each lane.
template <long V, class T>
void attend_together(const Plan& p, const Bundle& b, const T* cache, long window, long first,
                     long count) {
  constexpr long N = V * LANES;
  long width = p.width, half = p.kv_heads * width, repeats = p.heads / p.kv_heads;
  float* queries = scratch(2 * width * (N + KEYS) + KEYS * N);  // [width, N], as are the sums
  float *sums = queries + width * N, *keys = sums + width * N, *values = keys + KEYS * width;
  float* weights = values + KEYS * width;  // [KEYS, N]
  Ints last[V];                            // the last key that each query sees
  Vec peaks[V], masses[V] = {};
  auto slot = [&](long key) {
    return cache + p.slots[b.key + std::min(key, b.keys - 1)] * 2 * half + b.kv_head * width;
  };
  long lines[N], begin = b.keys, end = 0;
  for (long i = 0; i < N; i++) {
    long query = first + std::min(i, count - 1), part = b.part + query / repeats;
    long head = b.kv_head * repeats + query % repeats;
    long sees = p.positions[p.rows[part]] - b.position;
    const float* from = p.queries + (p.rows[part] * p.heads + head) * width;
    prefetch_all(slot(i), width), prefetch_all(slot(i) + half, width);
    for (long d = 0; d < width; d++) queries[d * N + i] = from[d];
    lines[i] = part * p.heads + head, last[i / LANES][i % LANES] = sees;
    begin = std::min(begin, std::max(0L, sees - window + 1));
    end = std::max(end, std::min(b.keys, sees + 1));
  }
  std::fill_n(sums, width * N, 0.f);
  std::fill_n(peaks, V, all(LOWEST));
  for (long key = begin; key < end; key += KEYS) {
    long size = std::min(KEYS, end - key);
    const T* next[KEYS];  // The products prefetch these, a little at each of their steps.
    for (long i = 0; i < size; i += ROWS) {
      for (long j = i; j < i + ROWS; j++) {
        const T* from = slot(key + j);
        for (long d = 0; d < width; d += LANES) {
          store(keys + j * width + d, load(from + d));
          store(values + j * width + d, load(from + half + d));
        }
        next[j] = slot(key + j + KEYS);
      }
      tile<ROWS, V>({keys + i * width, width}, queries, width, {}, {weights + i * N, N},
                    [&](unsigned long d) { prefetch(next[i + d % ROWS] + d); });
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
      tile<ROWS, V>({values + d, 1, width}, weights, size, out, out,
                    [&](long i) { prefetch(next[i] + half + d); });
    }
  }
  for (long i = 0; i < count; i++) {
    p.peaks[lines[i]] = peaks[i / LANES][i % LANES];
    p.masses[lines[i]] = masses[i / LANES][i % LANES];
    for (long d = 0; d < width; d++) p.sums[lines[i] * width + d] = sums[d * N + i];
  }
}

// `cache` is one layer's [slot, keys or values, head, width].
template <class T>
void attend(const Plan& p, const Bundle& b, const T* cache, long window) {
  if (b.queries == 1) return attend_alone(p, b, cache, window);
  long total = b.queries * (p.heads / p.kv_heads);
  for (long first = 0; first < total; first += QUERIES) {
    long count = std::min(QUERIES, total - first);
    as_constant<3>((count + LANES - 1) / LANES,
                   [&](auto V) { attend_together<V>(p, b, cache, window, first, count); });
  }
}

// `output` is the row's [head, width].
inline void merge(const Plan& p, long row, float* output) {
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

}  // namespace attention
