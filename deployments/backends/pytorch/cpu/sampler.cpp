// Draws under a temperature alone, by the two races of noise.py, with no array of probabilities.
#include "team.h"
#include "vectors.h"

namespace {

constexpr long BLOCK = 256;  // as in noise.py

// A row of logits. What lies past the vocabulary's end is impossible.
struct Logits {
  const float* values;
  long size;

  Vec at(long first) const {
    if (first + LANES <= size) return load(values + first);
    Vec last = all(-INFINITY);
    for (long i = first; i < size; i++) last[i - first] = values[i];
    return last;
  }

  float largest() const {
    Vec tops[4] = {at(0), at(0), at(0), at(0)};
    for (long first = 0; first < size; first += 4 * LANES) {
#pragma GCC unroll 4
      for (long i = 0; i < 4; i++) tops[i] = larger(tops[i], at(first + i * LANES));
    }
    return across(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])), larger)[0];
  }
};

// The entrant with the largest mass / time so far.
struct Race {
  long winner = 0;
  float best = 0;

  void enter(long entrant, float mass, float time) {
    if (mass / time > best) winner = entrant, best = mass / time;
  }
};

}  // namespace

// Draw i takes row `sources[i]` of the logits. If any of those is NaN, so is its logprob.
extern "C" void draw(const float* logits, long vocab, const int64_t* sources,
                     const float* divisors, const float* between, const float* within, long count,
                     int64_t* token_ids, float* logprobs, long threads) {
  long blocks = (vocab + BLOCK - 1) / BLOCK;
  team::each(count, threads, [&](long i) {
    Logits row{logits + sources[i] * vocab, vocab};
    float top = row.largest(), divisor = divisors[i];
    auto masses = [&](long first) { return exponential((row.at(first) - top) / divisor); };
    Race of_blocks, of_tokens;
    double total = 0;
    for (long block = 0; block < blocks; block++) {
      Vec sums{};
      for (long at = 0; at < BLOCK; at += LANES) sums += masses(block * BLOCK + at);
      float mass = across(sums, std::plus<Vec>())[0];
      of_blocks.enter(block, mass, between[i * blocks + block]);
      total += mass;
    }
    long first = of_blocks.winner * BLOCK;
    for (long at = 0; at < BLOCK; at += LANES) {
      Vec own = masses(first + at);
      for (long j = 0; j < LANES; j++) of_tokens.enter(at + j, own[j], within[i * BLOCK + at + j]);
    }
    token_ids[i] = first + of_tokens.winner;
    logprobs[i] = (row.values[token_ids[i]] - top) / divisor - std::log(total);
  });
}
