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
  constexpr long RUN = CACHE_LINE / sizeof(BFloat16);
  const long depth = m->depth;
#pragma omp parallel for num_threads(threads)
  for (long column = first / PANEL * PANEL; column < end; column += PANEL) {
    BFloat16* panel = (BFloat16*)m->data + column * depth;
    for (long start = 0; start < depth; start += RUN) {
      for (long i = std::max(first, column); i < std::min(end, column + PANEL); i++) {
        const BFloat16* from = weight + (i - first) * depth;
        BFloat16* to = panel + place<BFloat16>(i - column);
        for (long k = start; k < std::min(depth, start + RUN); k++) to[k * PANEL] = from[k];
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
  Rows low{scratch((end - first) * a->width), a->width};
  multiply(*a, Rows{x, a->depth}.from(first), end - first, low, false, threads);
  multiply(*b, low, end - first, Rows{y, b->width}.from(first), true, threads);
}
}
