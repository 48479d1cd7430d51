// Throughput and the queue over time, and the events beside them.

import {drawChart} from "./chart.js";
import {choose, chosen} from "./choices.js";
import {byId, html, patch, patchSelect} from "./dom.js";
import {number, time} from "./format.js";
import {graph, now} from "./graph.js";
import {Plot, swatch} from "./plot.js";
import {bucketed, lastRate} from "./samples.js";

const RANGES = [
  ["300", "5 minutes"], ["1800", "30 minutes"], ["10800", "3 hours"], ["86400", "A day"], ["Infinity", "Everything"],
];
const DEFAULT_RANGE = "1800";
const ROUND_SECONDS = [4, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200, 86400];
const POINTS = 150;
const LISTED_EVENTS = 50; // of each tone, so that publishes do not push a fault off the list
const FAULTS = [
  "router_restarted", "weights_lost", "replica_lost", "replica_failed", "recording_stopped", "history_fault",
];
const MARKS = {violet: "publish", amber: "pause or refusal", bad: "fault", grey: "other"};
const WARNINGS = ["paused", "slept", "refused", "rollouts_dropped"];

const roundSeconds = least => ROUND_SECONDS.find(seconds => seconds >= least) ?? least;

function toneOf({kind}) {
  if (kind === "published") return "violet";
  if (FAULTS.includes(kind)) return "bad";
  return WARNINGS.includes(kind) ? "amber" : "grey";
}

const words = event => event.message + (event.count > 1 ? ` (${number(event.count)} times)` : "");

/** Choosing a moment shows the longest call that was running near it. */
function showCallAt(at) {
  const distance = ({summary}) => Math.max(0, summary.began_at - at, at - summary.began_at - summary.wall_s);
  const [call] = graph.calls.toSorted((a, b) => distance(a) - distance(b) || b.summary.wall_s - a.summary.wall_s);
  if (call) choose({call: call.id});
}

const throughput = new Plot(byId("throughput"), showCallAt);
const queue = new Plot(byId("queue"), showCallAt);

function timeTicks(from, to, width) {
  const step = roundSeconds(((to - from) * (to - from > 6 * 3600 ? 110 : 70)) / width);
  const zone = 60 * new Date().getTimezoneOffset();
  const first = Math.ceil((from - zone) / step) * step + zone;
  const ticks = Array.from({length: Math.ceil((to - from) / step)}, (_, index) => first + index * step);
  return ticks.map(at => [at, time(at, step < 60)]);
}

export function draw() {
  const range = RANGES.some(([value]) => value === chosen("range")) ? chosen("range") : DEFAULT_RANGE;
  patchSelect(byId("range"), RANGES, range);
  const to = Math.max(now(), graph.events.at(-1)?.at ?? 0);
  const firstAt = Math.min(to - 60, graph.samples[0]?.at ?? to, graph.events[0]?.at ?? to);
  const from = Math.max(to - Number(range), firstAt);
  const step = roundSeconds((to - from) / POINTS);
  const runs = bucketed(graph.samples, from, step);
  const events = graph.events.filter(event => event.at >= from);

  const gaps = runs.slice(1).map((run, index) => [runs[index].at(-1).end, run[0].at]);
  if (graph.isStale) gaps.push([runs.at(-1)?.at(-1).end ?? from, to]);
  const middle = bucket => (bucket.index + 0.5) * step;
  const buckets = new Map(runs.flat().map(bucket => [Math.min(to, Math.max(from, middle(bucket))), bucket]));
  // Each line reaches both ends of its run.
  const line = key => runs.map(run => [
    [run[0].at, run[0][key]],
    ...run.map(bucket => [(bucket.at + bucket.end) / 2, bucket[key]]),
    [run.at(-1).end, run.at(-1)[key]],
  ]);
  const describe = values => stop => {
    const bucket = buckets.get(stop);
    const then = events.filter(event => Math.floor(event.at / step) === bucket.index);
    const more = then.length > 1 && `, and ${then.length - 1} more`;
    return [`${time(bucket.at)}: `, values(bucket), then.length > 0 && [". ", words(then[0]), more]];
  };
  const shared = {
    from, to, gaps,
    ticks: width => timeTicks(from, to, width),
    marks: events.map(event => ({at: event.at, tone: toneOf(event)})),
    stops: [...buckets.keys()],
    smallestStep: 1,
  };
  drawChart(throughput, {
    ...shared,
    lines: [{tone: "blue", filled: true, runs: line("rate")}],
    describe: describe(({rate}) => [html("b", {}, number(rate)), " tokens a second"]),
    caption: Object.entries(MARKS).map(([tone, name]) => swatch(tone, name)),
  });
  drawChart(queue, {
    ...shared,
    lines: [{tone: "teal", runs: line("running")}, {tone: "amber", filled: true, runs: line("queued")}],
    describe: describe(({queued, running}) =>
      ["up to ", html("b", {}, number(queued)), " waiting and ", html("b", {}, number(running)), " running"]),
    caption: [swatch("amber", "waiting"), swatch("teal", "running"), gaps.length > 0 && "A grey band has no record."],
  });

  const {queued, replicas} = graph.status;
  const current = value => (graph.isStale || value === undefined ? "–" : number(value));
  patch(byId("rate"), current(lastRate(graph.samples, 6)));
  patch(byId("queued"), current(queued));
  patch(byId("running"), current(replicas?.reduce((total, replica) => total + replica.running, 0)));
  const listed = [...Map.groupBy(events, toneOf).values()].flatMap(own => own.slice(-LISTED_EVENTS));
  patch(byId("events"),
    listed.sort((a, b) => b.at - a.at).map(event =>
      html("li", {"data-key": event.id}, html("time", {}, time(event.at)), swatch(toneOf(event), words(event)))),
    !events.length && html("li", {class: "dim"}, "None in this time."),
  );
}

byId("range").addEventListener("change", ({target}) => choose({range: target.value}));
