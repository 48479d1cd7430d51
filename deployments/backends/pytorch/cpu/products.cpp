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

// The same, for a panel of pairs.
void refill_block(const Pair* from, long stride, Pair* to) {
  for (long column = 0; column < PANEL; column += LANES) {
    Ints pairs[LANES];
    const Pair* rows = from + column * stride;
    for (long i = 0; i < LANES; i++) std::memcpy(pairs + i, rows + i * stride, 4 * LANES);
    transpose(pairs);
    for (long i = 0; i < LANES; i++) std::memcpy(to + i * PANEL + column, pairs + i, 4 * LANES);
  }
}

template <class W>
void refill_as(const Matrix* m, const W* weight, long first, long end, long threads) {
  const long rows = m->rows();
#pragma omp parallel for num_threads(threads)
  for (long column = first / PANEL * PANEL; column < end; column += PANEL) {
    W* panel = (W*)m->row(column / PANEL, 0);
    long start = 0;
    if (first <= column && column + PANEL <= end) {
      for (; start + LANES <= rows; start += LANES) {
        refill_block(weight + (column - first) * rows + start, rows, panel + start * PANEL);
      }
    }
    for (long i = std::max(first, column); i < std::min(end, column + PANEL); i++) {
      const W* from = weight + (i - first) * rows;
      W* to = panel + place<W>(i - column);
      for (long k = start; k < rows; k++) to[k * PANEL] = from[k];
    }
    m->spans[2 * column / PANEL] = 0, m->spans[2 * column / PANEL + 1] = rows;
  }
}

}  // namespace

extern "C" {

long lanes() { return LANES; }
long panel_width() { return PANEL; }
long has_pairs() { return HAS_PAIRS; }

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
void pack(const Matrix* m, const uint32_t* from, long width, long stride, long step) {
  as_form(m->form, [&](auto type) {
    using W = decltype(type);
    for (long panel = 0; panel < m->panels(); panel++, from += PANEL * step) {
      long given = std::min(PANEL, width - panel * PANEL);
      int32_t first = m->rows(), end = 0;
      for (int32_t k = 0; k < m->rows(); k++) {
        uint32_t bits[PANEL] = {}, used = 0;
        if constexpr (std::is_same_v<W, Pair>) {
          const uint32_t *low = from + 2 * k * stride, *high = low + stride;
          for (long i = 0; i < given; i++) bits[i] = low[i * step] >> 16 | high[i * step];
        } else {
          for (long i = 0; i < given; i++) bits[i] = from[k * stride + i * step];
        }
        for (long i = 0; i < PANEL; i++) used |= bits[i] << 1;  // without the sign
        if (used) first = std::min(first, k), end = k + 1;
        if constexpr (std::is_same_v<W, BFloat16>) {
          for (long i = 0; i < LANES; i++) bits[i] = bits[i] >> 16 | bits[LANES + i];
        }
        std::memcpy(m->row(panel, k), bits, PANEL * sizeof(W));
      }
      m->spans[2 * panel] = std::min(first, end), m->spans[2 * panel + 1] = end;
    }
  });
}

// Overwrites the columns of `m` from `first` to `end`, with the rows of a layer's weight. Both are
// in bfloat16.
void refill(const Matrix* m, const void* weight, long first, long end, long threads) {
  if (m->form == PAIRS) return refill_as(m, (const Pair*)weight, first, end, threads);
  refill_as(m, (const BFloat16*)weight, first, end, threads);
}

// y = x m + bias. For PAIRS, `x` is in bfloat16.
void project(const Matrix* m, float* x, long rows, float* y, long threads) {
  multiply(*m, {x, m->rows()}, rows, {y, m->width}, false, threads);
}

// y += x a b, for the rows from `first` to `end`
void adapt(const Matrix* a, const Matrix* b, float* x, long first, long end, float* y,
           long threads) {
  Rows low{scratch((end - first) * a->width), a->width};
  multiply(*a, Rows{x, a->depth}.from(first), end - first, low, false, threads);
  multiply(*b, low, end - first, Rows{y, b->width}.from(first), true, threads);
}
}
