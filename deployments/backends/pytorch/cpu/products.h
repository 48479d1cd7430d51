// Matrix products with float32 sums. A step has few rows, so weights must stream in as fast as they
// are used: they lie in the order of their use, and the next ones are fetched during these.
#pragma once
#include "tile.h"

// A tile is ROWS by two vectors, which leaves just enough registers for its operands.
constexpr long ROWS = REGISTERS * 3 / 8, PANEL = 2 * LANES;
constexpr long BLOCK_ROWS = 96;  // so that the inputs stay in the L2 cache

// How a matrix keeps its weights.
enum Form {
  FLOATS,
  NARROW,  // Each weight is exactly a bfloat16, and is kept as one: the same sums, half the reads.
  PAIRS,   // The inputs are bfloat16 too, and one instruction takes two steps of the depth.
};

// Calls `use` with a value of the type that `form` keeps.
template <class Use>
inline void as_form(long form, Use use) {
  if constexpr (HAS_PAIRS) {
    if (form == PAIRS) return use(Pair{});
  }
  as_type(form == NARROW, use);
}

// [depth, width] as panels of PANEL columns, each [rows, PANEL].
struct Matrix {
  void* data;
  int32_t* spans;  // for each panel, the start and the end of its rows that are not all zero
  float* bias;
  long depth, width, form;

  long panels() const { return width / PANEL; }
  long rows() const { return form == PAIRS ? depth / 2 : depth; }
  long row_bytes() const { return PANEL * (form == NARROW ? sizeof(BFloat16) : sizeof(float)); }
  char* row(long panel, long k) const { return (char*)data + (panel * rows() + k) * row_bytes(); }
  const char* start(long panel) const { return row(panel, spans[2 * panel]); }
};

// An adapter's part in one product: y += x a b. Both are null if it has none.
struct Lora {
  const Matrix *a, *b;
};

// Where a column of a panel lies in its row. A narrow row pairs the columns of its two vectors,
// so that one instruction widens each.
template <class W>
constexpr long place(long column) {
  return std::is_same_v<W, BFloat16> ? column % LANES * 2 + column / LANES : column;
}

// Even parts of some rows, each of `most` or fewer. A last part with one row would be slow.
struct Parts {
  long count, size, larger;
  Parts(long rows, long most)
      : count((rows + most - 1) / most), size(rows / count), larger(rows % count) {}
  long first(long part) const { return part * size + std::min(part, larger); }
  long rows(long part) const { return size + (part < larger); }
};

// A step's results outgrow the cache, and an adapter's product reads them back at once.
inline void prefetch_for_writing(Rows y, long rows) {
  for (long row = 0; row < rows; row++) {
    for (long i = 0; i < PANEL; i += CACHE_LINE / 4) __builtin_prefetch(y.from(row).data + i, 1);
  }
}

// One panel of y = x m + bias, or of y += x m. For PAIRS, `x` holds pairs.
inline void multiply(const Matrix& m, long panel, Rows x, long rows, Rows y, bool adds) {
  long skipped = m.spans[2 * panel], depth = m.spans[2 * panel + 1] - skipped;
  if (adds && !depth) return;
  x.data += skipped, y.data += panel * PANEL;
  Rows start = adds ? y : Rows{m.bias ? m.bias + panel * PANEL : nullptr, 0};
  Parts tiles(rows, ROWS);
  const char *w = m.start(panel), *next = m.start(std::min(panel + 1, m.panels() - 1));
  as_form(m.form, [&](auto type) {
    // Between them, the tiles prefetch the next panel, a little at each of their rows.
    constexpr long BYTES = PANEL * sizeof type, LINES = (BYTES - 1) / CACHE_LINE + 1;
    long pace = (BYTES / LINES - 1) / tiles.count + 1;
    for (long i = 0; i < tiles.count; i++, next += depth * LINES * pace) {
      long row = tiles.first(i);
      if (!adds) prefetch_for_writing(y.from(row), tiles.rows(i));
      auto prefetch_next = [&](long k) {
        for (long line = 0; line < LINES; line++) prefetch(next + (k * LINES + line) * pace);
      };
      as_constant<ROWS>(tiles.rows(i), [&](auto R) {
        tile<R, 2>({x.from(row).data, x.stride}, (const decltype(type)*)w, depth, start.from(row),
                   y.from(row), prefetch_next);
      });
    }
  });
}

// y = x m + bias, on one thread.
inline void multiply(const Matrix& m, Rows x, long rows, Rows y) {
  for (long panel = 0; panel < m.panels(); panel++) multiply(m, panel, x, rows, y, false);
}
