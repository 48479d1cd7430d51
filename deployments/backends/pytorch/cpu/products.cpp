// float32 matrix products. A step has few rows, so the time goes to reading the weights: they lie
// in the order in which they are used, and the next ones are fetched while these are multiplied.
#include "vectors.h"

// [depth, width] as panels of PANEL columns, each [depth, PANEL]. The last may be narrower.
struct Matrix {
  void* data;
  int32_t* spans;  // for each panel, the start and the end of its rows that are not all zero
  float* bias;
  long depth, width;
  long narrow;  // each weight is a bfloat16, and is kept as one: the same sums, half the reads
};

namespace {

constexpr long BLOCK_ROWS = 128, BLOCK_DEPTH = 768;  // so that both operands stay in the L2 cache
constexpr long AHEAD = 4096;

template <long V, class W>
void multiply_block(Rows x, long rows, const W* w, long depth, Rows start, Rows y) {
  constexpr long ROW_BYTES = V * LANES * sizeof(W);
  if (rows <= ROWS) {
    const char* ahead = (const char*)w + AHEAD;
    return as_constant<ROWS>(rows, [&](auto R) {
      tile<R, V>(x, w, depth, start, y, [&](long k) {
        for (long i = 0; i < ROW_BYTES; i += CACHE_LINE) prefetch(ahead + k * ROW_BYTES + i);
      });
    });
  }
  const float* wide = (const float*)w;
  if constexpr (!std::is_same_v<W, float>) {
    float* room = scratch(BLOCK_DEPTH * PANEL);
    for (long i = 0; i < depth * V * LANES; i += LANES) store(room + i, load(w + i));
    wide = room;
  }
  long tiles = (rows + ROWS - 1) / ROWS, pace = std::min(CACHE_LINE, (ROW_BYTES - 1) / tiles + 1);
  const char* next = (const char*)w + depth * ROW_BYTES;
  for (long i = 0; i < tiles; i++, next += depth * pace) {
    long row = rows * i / tiles;  // even shares: a tile of one row would be slow
    as_constant<ROWS>(rows * (i + 1) / tiles - row, [&](auto R) {
      tile<R, V>(x.from(row), wide, depth, start.from(row), y.from(row),
                 [&](long k) { prefetch(next + k * pace); });
    });
  }
}

template <class W>
void multiply_panel(const Matrix& m, long panel, Rows x, long rows, Rows y, bool adds) {
  long column = panel * PANEL, width = std::min(PANEL, m.width - column);
  const W* w = (const W*)m.data + column * m.depth;
  y.data += column;
  Rows start = adds ? y : Rows{m.bias ? m.bias + column : nullptr, 0};
  long k = m.spans[2 * panel], end = m.spans[2 * panel + 1];
  do {
    long depth = std::min(BLOCK_DEPTH, end - k);
    as_constant<3>(width / LANES, [&](auto V) {
      multiply_block<V>({x.data + k, x.stride}, rows, w + k * width, depth, start, y);
    });
    start = y, k += depth;
  } while (k < end);
}

void multiply(const Matrix& m, Rows x, long rows, Rows y, bool adds, long threads) {
  long blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, panels = (m.width + PANEL - 1) / PANEL;
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads) if (blocks * panels > 1)
  for (long block = 0; block < blocks; block++) {
    for (long panel = 0; panel < panels; panel++) {
      long row = rows * block / blocks, count = rows * (block + 1) / blocks - row;
      as_type(m.narrow, [&](auto w) {
        multiply_panel<decltype(w)>(m, panel, x.from(row), count, y.from(row), adds);
      });
    }
  }
}

}  // namespace

extern "C" {

long lanes() { return LANES; }

long fits_bfloat16(const uint32_t* values, long count) {
  uint32_t seen = 0;
  for (long i = 0; i < count; i++) seen |= values[i];
  return !(seen & 0xFFFF);
}

// Fills `m` from a [depth, width] matrix with these strides. Whatever else `m` has becomes zero.
void pack(const Matrix* m, const float* from, long depth, long width, long stride, long step) {
  as_type(m->narrow, [&](auto type) {
    auto* to = (decltype(type)*)m->data;
    for (long column = 0; column < m->width; column += PANEL) {
      long size = std::min(PANEL, m->width - column), real = std::min(size, width - column);
      int32_t first = m->depth, end = 0;
      for (int32_t k = 0; k < m->depth; k++, to += size) {
        int used = 0;
        long given = k < depth ? real : 0;
        for (long i = 0; i < given; i++) {
          float value = from[k * stride + (column + i) * step];
          to[i] = value, used |= value != 0;
        }
        std::fill(to + given, to + size, 0.f);
        if (used) first = std::min(first, k), end = k + 1;
      }
      m->spans[2 * column / PANEL] = std::min(first, end), m->spans[2 * column / PANEL + 1] = end;
    }
  });
}

// Overwrites the columns of a narrow `m` from `first` to `end`, with the rows of a layer's weight.
void refill(const Matrix* m, const BFloat16* weight, long first, long end, long threads) {
  constexpr long RUN = CACHE_LINE / sizeof(BFloat16);
  const long depth = m->depth;
#pragma omp parallel for num_threads(threads)
  for (long column = first / PANEL * PANEL; column < end; column += PANEL) {
    long size = std::min(PANEL, m->width - column);
    BFloat16* panel = (BFloat16*)m->data + column * depth;
    for (long start = 0; start < depth; start += RUN) {
      for (long i = std::max(first, column); i < std::min(end, column + size); i++) {
        const BFloat16* from = weight + (i - first) * depth;
        BFloat16* to = panel + (i - column);
        for (long k = start; k < std::min(depth, start + RUN); k++) to[k * size] = from[k];
      }
    }
    m->spans[2 * column / PANEL] = 0, m->spans[2 * column / PANEL + 1] = depth;
  }
}

// y = x m + bias
void project(const Matrix* m, float* x, long rows, float* y, long threads) {
  multiply(*m, {x, m->depth}, rows, {y, m->width}, false, threads);
}

// y += x a b, for the rows from `first` to `end`
void adapt(const Matrix* a, const Matrix* b, float* x, long first, long end, float* y,
           long threads) {
  thread_local std::vector<float> room;
  room.resize(std::max<size_t>(room.size(), (end - first) * a->width));
  Rows low{room.data(), a->width};
  multiply(*a, Rows{x, a->depth}.from(first), end - first, low, false, threads);
  multiply(*b, low, end - first, Rows{y, b->width}.from(first), true, threads);
}
}
