// The layers of Llama and its near relatives, as stages for a team of threads (see team.h).
//
// A product reads `x` and writes `y`. The stage before it makes `x` from the last `y`, and also
// multiplies it by the adapters' A. So a product's task can add B's part while its sums are cached.
#include "attention.h"
#include "products.h"
#include "rows.h"
#include "team.h"

// As in layers.py. A last NORM_1 follows the last layer.
enum Stage { NORM_1, QKV, ROTATE, ATTEND, MERGE, OUT, NORM_2, GATE_UP, GATE, DOWN, STAGES };
constexpr long PRODUCTS = 4;
constexpr long PRODUCT_OF[STAGES] = {0, 0, 0, 0, 1, 1, 2, 2, 3, 3};  // which a stage feeds, or is

struct Layer {
  const Matrix* products[PRODUCTS];  // null for one that the caller runs
  const void *norm_1, *norm_2, *query_norm, *key_norm;
  void* cache;
  long window;
};

// Rows that have one adapter. It has a `Lora` for each product of each layer.
struct Run {
  long first, end;
  const Lora* loras;
};

// Rows whose attention needs no keys that another lane writes in this step.
struct Lane {
  long first, rows;
  Plan plan;  // It numbers the rows from `first`.
};

struct Pass {
  const Layer* layers;
  const Run* runs;
  const Lane* lanes;
  const void* last_norm;
  const int64_t* slots;
  const float *cos, *sin;
  float *stream, *x, *y, *low;
  long layer_count, run_count, lane_count, hidden, inner, x_stride, y_stride, low_stride, narrow;
  double epsilon;
};

namespace {

// One stage of one lane. T is the type of the norms' weights and of the cache.
template <class T>
class Work {
 public:
  Work(const Pass& pass, long lane, long stage)
      : p(pass),
        lane(pass.lanes[lane]),
        index(stage / STAGES),
        stage(Stage(stage % STAGES)),
        x{p.x, p.x_stride},
        y{p.y, p.y_stride},
        low{p.low, p.low_stride} {}

  long tasks() const {
    if (stage == ATTEND) return lane.plan.bundle_count;
    return is_product() ? Parts(lane.rows, BLOCK_ROWS).count * base().panels()
                        : Parts(lane.rows, ROWS).count;
  }

  void run(long task) const {
    if (stage == ATTEND) {
      const Plan& plan = lane.plan;
      return attention::attend(plan, plan.bundles[task], (const T*)layer().cache, layer().window);
    }
    if (is_product()) return product(task / base().panels(), task % base().panels());
    Parts tiles(lane.rows, ROWS);
    long first = lane.first + tiles.first(task), end = first + tiles.rows(task);
    for (long row = first; row < end; row++) prepare(row);
    if (stage == ROTATE || index == p.layer_count) return;
    each_lora(first, end, [&](Lora lora, long row, long rows) {
      multiply(*lora.a, x.from(row), rows, low.from(row));
    });
    const Matrix* next = layer().products[PRODUCT_OF[stage]];
    if (!next || next->form != PAIRS) return;
    for (long row = first; row < end; row++) pair_up(x.from(row).data, next->depth);
  }

 private:
  bool is_product() const { return stage == QKV || (stage > MERGE && stage % 2); }
  const Layer& layer() const { return p.layers[index]; }
  const Matrix& base() const { return *layer().products[PRODUCT_OF[stage]]; }

  template <class Use>
  void each_lora(long first, long end, Use use) const {
    for (const Run* run = p.runs; run < p.runs + p.run_count; run++) {
      long row = std::max(first, run->first), rows = std::min(end, run->end) - row;
      Lora lora = run->loras[index * PRODUCTS + PRODUCT_OF[stage]];
      if (rows > 0 && lora.a) use(lora, row, rows);
    }
  }

  void product(long block, long panel) const {
    Parts blocks(lane.rows, BLOCK_ROWS);
    long first = lane.first + blocks.first(block), rows = blocks.rows(block);
    multiply(base(), panel, x.from(first), rows, y.from(first), false);
    each_lora(first, first + rows, [&](Lora lora, long row, long rows) {
      multiply(*lora.b, panel, low.from(row), rows, y.from(row), true);
    });
  }

  void prepare(long row) const {
    float *from = y.from(row).data, *to = x.from(row).data, *stream = p.stream + row * p.hidden;
    if (stage == ROTATE) return rotate(row, from);
    if (stage == MERGE) return attention::merge(lane.plan, row - lane.first, to);
    if (stage == GATE) return gate(from, p.inner, to);
    if (index || stage == NORM_2) add(stream, from, p.hidden);
    const void* weight = index == p.layer_count ? p.last_norm
                         : stage == NORM_1      ? layer().norm_1
                                                : layer().norm_2;
    normalize(stream, (const T*)weight, p.hidden, p.epsilon, to);
  }

  // Queries and keys are normed, if there are weights for that, and rotated. The queries are
  // scaled too. Keys and values go to the row's slot.
  void rotate(long row, float* from) const {
    const Plan& plan = lane.plan;
    long heads = plan.heads, width = plan.width, half = plan.kv_heads * width;
    float* queries = plan.queries + (row - lane.first) * heads * width;
    T* slot = (T*)layer().cache + p.slots[row] * 2 * half;
    const float *cos = p.cos + row * width, *sin = p.sin + row * width;
    for (long head = 0; head < heads + plan.kv_heads; head++, from += width) {
      if (auto* weight = (const T*)(head < heads ? layer().query_norm : layer().key_norm)) {
        normalize(from, weight, width, p.epsilon, from);
      }
      if (head < heads) {
        turn(from, cos, sin, width / 2, 1 / std::sqrt(width), queries + head * width);
      } else {
        turn(from, cos, sin, width / 2, 1, slot + (head - heads) * width);
      }
    }
    for (long i = 0; i < half; i += LANES) store(slot + half + i, load(from + i));
  }

  const Pass& p;
  const Lane& lane;
  const long index;
  const Stage stage;
  const Rows x, y, low;
};

}  // namespace

// Runs the stages from `first` to `end`, which count on through the layers.
extern "C" void forward(const Pass* pass, long first, long end, long threads) {
  as_type(pass->narrow, [&](auto type) {
    auto work = [&](long lane, long stage) {
      return Work<decltype(type)>(*pass, lane, first + stage);
    };
    team::run(
        pass->lane_count, end - first, threads,
        [&](long lane, long stage) { return work(lane, stage).tasks(); },
        [&](long lane, long stage, long task) { work(lane, stage).run(task); });
  });
}
