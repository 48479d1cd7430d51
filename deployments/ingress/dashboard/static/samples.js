// Turns the history's samples of load into evenly spaced points.

const TOUCHING_S = 0.01;

const endOf = sample => sample.at + sample.seconds;

/**
 * The load from `from` on, in buckets of `step` seconds. It comes as runs: between two runs the
 * graph kept no record. A bucket has its mean rate, and the most rollouts that waited and ran.
 */
export function bucketed(samples, from, step) {
  const runs = [];
  let reached = -Infinity;
  for (const sample of samples.filter(one => one.seconds > 0 && endOf(one) > from)) {
    if (sample.at - reached > TOUCHING_S) runs.push([]);
    reached = endOf(sample);
    const run = runs.at(-1);
    const start = Math.max(from, sample.at);
    for (let index = Math.floor(start / step); index * step < reached; index++) {
      const at = Math.max(start, index * step);
      const end = Math.min(reached, (index + 1) * step);
      if (run.at(-1)?.index !== index) run.push({index, at, tokens: 0, queued: 0, running: 0});
      const bucket = run.at(-1);
      bucket.end = end;
      bucket.tokens += (sample.tokens * (end - at)) / sample.seconds;
      bucket.rate = bucket.tokens / (end - bucket.at);
      bucket.queued = Math.max(bucket.queued, sample.queued);
      bucket.running = Math.max(bucket.running, sample.running);
    }
  }
  return runs.filter(run => run.length);
}

/** Tokens a second in about the last `seconds` that have a record. */
export function lastRate(samples, seconds) {
  if (!samples.length) return 0;
  const buckets = bucketed(samples, endOf(samples.at(-1)) - seconds, seconds).at(-1) ?? [];
  const tokens = buckets.reduce((total, bucket) => total + bucket.tokens, 0);
  return tokens && tokens / (buckets.at(-1).end - buckets[0].at);
}
