// Packs matrices, and runs one product for a caller in Python.
#include "products.h"

#include "team.h"

namespace {

void multiply(const Matrix& m, Rows x, long rows, Rows y, bool adds, long threads) {
  if (!rows) return;
  Parts blocks(rows, BLOCK_ROWS);
  team::each(blocks.count * m.panels(), threads, [&](long task) {
    long block = task / m.panels(), row = blocks.first(block);
    multiply(m, task % m.panels(), x.from(row), blocks.rows(block), y.from(row), adds);
  });
}

// Each round weaves the first half of the rows into the second, as a perfect shuffle of cards does.
inline void transpose(Ints (&rows)[LANES]) {
  const Ints weave = (lane_numbers() >> 1) + (lane_numbers() & 1) * int(LANES);
#pragma GCC unroll 4
  for (long round = 1; round < LANES; round *= 2) {
    Ints woven[LANES];
#pragma GCC unroll 8
    for (long i = 0; i < LANES / 2; i++) {
      woven[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], weave);
      woven[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], weave + int(LANES / 2));
    }
    std::copy(woven, woven + LANES, rows);
  }
}

// Makes LANES rows of a narrow panel, from as many values of each of PANEL rows of a weight.
void refill_block(const BFloat16* from, long stride, BFloat16* to) {
  Ints pairs[LANES];
  for (long i = 0; i < LANES; i++) {
    Ints low = Ints(load(from + i * stride)), high = Ints(load(from + (LANES + i) * stride));
    pairs[i] = (low >> 16 & 0xFFFF) | high;
  }
  transpose(pairs);
  std::memcpy((void*)to, pairs, sizeof pairs);
}

}  // namespace

extern "C" {

long lanes() { return LANES; }
long panel_width() { return PANEL; }

long fits_bfloat16(const uint32_t* values, long count) {
  constexpr long RUN = 4096;  // An adapter shows that it does not within its first values.
  for (long first = 0; first < count; first += RUN) {
    uint32_t seen = 0;
    for (long i = first; i < std::min(count, first + RUN); i++) seen |= values[i];
    if (seen & 0xFFFF) return false;
  }
  return true;
}

// Fills `m` from a [depth, width] matrix with these strides. Whatever else `m` has becomes zero.
void pack(const Matrix* m, const float* from, long width, long stride, long step) {
  as_type(m->narrow, [&](auto type) {
    using W = decltype(type);
    W* to = (W*)m->data;
    for (long panel = 0; panel < m->panels(); panel++, from += PANEL * step) {
      long given = std::min(PANEL, width - panel * PANEL);
      int32_t first = m->depth, end = 0;
      for (int32_t k = 0; k < m->depth; k++, to += PANEL) {
        uint32_t bits[PANEL] = {}, used = 0;
        for (long i = 0; i < given; i++) std::memcpy(bits + i, from + k * stride + i * step, 4);
        for (long i = 0; i < PANEL; i++) used |= bits[i] << 1;  // without the sign
        if (used) first = std::min(first, k), end = k + 1;
        if constexpr (std::is_same_v<W, BFloat16>) {
          for (long i = 0; i < LANES; i++) bits[i] = bits[i] >> 16 | bits[LANES + i];
        }
        std::memcpy((void*)to, bits, PANEL * sizeof(W));
      }
      m->spans[2 * panel] = std::min(first, end), m->spans[2 * panel + 1] = end;
    }
  });
}

// Overwrites the columns of a narrow `m` from `first` to `end`, with the rows of a layer's weight.
void refill(const Matrix* m, const BFloat16* weight, long first, long end, long threads) {
  const long depth = m->depth;
#pragma omp parallel for num_threads(threads)
  for (long column = first / PANEL * PANEL; column < end; column += PANEL) {
    BFloat16* panel = (BFloat16*)m->data + column * depth;
    long start = 0;
    if (first <= column && column + PANEL <= end) {
      for (; start + LANES <= depth; start += LANES) {
        refill_block(weight + (column - first) * depth + start, depth, panel + start * PANEL);
      }
    }
    for (long i = std::max(first, column); i < std::min(end, column + PANEL); i++) {
      const BFloat16* from = weight + (i - first) * depth;
      BFloat16* to = panel + place<BFloat16>(i - column);
      for (long k = start; k < depth; k++) to[k * PANEL] = from[k];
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
  Rows low{scratch((end - first) * a->width), a->width};
  multiply(*a, Rows{x, a->depth}.from(first), end - first, low, false, threads);
  multiply(*b, low, end - first, Rows{y, b->width}.from(first), true, threads);
}
}
