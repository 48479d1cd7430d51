// One call over time, with a lane for the queue and for each replica.
// Each group adds its rollouts to the height of its lane, so a straggler is a thin tail.

import {byId, html, svg} from "./dom.js";
import {duration, number} from "./format.js";
import {Plot, roundTicks, scale, swatch, tickLabel} from "./plot.js";

const KINDS = {
  decode: ["blue", "decoding"],
  prefill: ["teal", "in prefill"],
  weights: ["violet", "waiting for weights"],
  queue: ["amber", "queued"],
  lost: ["bad", "lost"],
};
const LABEL = 20;
const LANE = 30;
const THINNEST = 2;
const STOPS = 100;

const plot = new Plot(byId("timeline"));

/** The rollouts of each kind at a moment. A kind that befell the whole replica has 0. */
function countsAt(spans, at) {
  const counts = {};
  for (const {kind, start_s: start, end_s: end, rollouts} of spans) {
    if (start <= at && at < end) counts[kind] = (counts[kind] ?? 0) + rollouts;
  }
  return counts;
}

/** The stretches of time in which a lane's counts stay the same. */
function stretches(spans) {
  const edges = [...new Set(spans.flatMap(span => [span.start_s, span.end_s]))].sort((a, b) => a - b);
  return edges.slice(1).map((end, index) => ({start: edges[index], end, counts: countsAt(spans, edges[index])}));
}

const said = counts =>
  Object.entries(counts)
    .map(([kind, rollouts]) => (rollouts ? `${number(rollouts)} ` : "") + KINDS[kind][1])
    .join(", ");

/** One path for each kind, stacked from the lane's floor. */
function stack(lane, x, floor, most) {
  const outlines = {};
  for (const {start, end, counts} of lane.stretches) {
    let filled = 0;
    for (const kind of Object.keys(KINDS).filter(name => name in counts)) {
      const height = counts[kind] ? Math.max(THINNEST, (LANE * counts[kind]) / most) : LANE - filled;
      const right = Math.max(x(end), x(start) + 1);
      outlines[kind] = `${outlines[kind] ?? ""}M${x(start)} ${floor - filled}H${right}v${-height}H${x(start)}z`;
      filled += height;
    }
  }
  return Object.entries(outlines).map(([kind, d]) => svg("path", {class: `span ${kind} ${KINDS[kind][0]}`, d}));
}

export function drawTimeline({summary, spans: all}) {
  const length = Math.max(summary.wall_s, 1e-3);
  // Every group is queued for an instant, and that would set the queue's scale.
  const spans = all.filter(span => span.kind !== "queue" || span.end_s - span.start_s > length / 500);
  const byReplica = Map.groupBy(spans, span => span.replica ?? "");
  const lanes = [...new Set(["", ...byReplica.keys()])].sort().map(name => {
    const own = byReplica.get(name) ?? [];
    return {name: name || "Queue", spans: own, stretches: stretches(own)};
  });
  const total = ({counts}) => Object.values(counts).reduce((sum, rollouts) => sum + rollouts, 0);
  const most = among => Math.max(1, ...among.flatMap(lane => lane.stretches.map(total)));
  // The queue has a scale of its own, as it may hold many times what a replica does.
  const mostOnReplica = most(lanes.slice(1));
  const mostQueued = most(lanes);
  const stops = Array.from({length: STOPS}, (_, index) => ((index + 0.5) * length) / STOPS);
  const kinds = Object.keys(KINDS).filter(kind => spans.some(span => span.kind === kind));

  plot.draw(stops, (width, cursor) => {
    const x = scale(0, length, 0, width);
    const bottom = lanes.length * (LABEL + LANE);
    const ticks = roundTicks(0, length, width / 90).filter(at => at <= length);
    const shapes = [
      lanes.map((lane, index) => {
        const top = index * (LABEL + LANE) + LABEL;
        const now = cursor !== null && said(countsAt(lane.spans, cursor));
        return svg("g", {class: "replica"},
          svg("text", {y: top - 5}, lane.name),
          svg("text", {x: width, y: top - 5, "text-anchor": "end"}, now),
          svg("rect", {class: "lane", y: top, width, height: LANE}),
          stack(lane, x, top + LANE, index ? mostOnReplica : mostQueued));
      }),
      ticks.map(at => tickLabel(x(at), bottom + 16, width, `${number(at, 4)} s`)),
      cursor !== null && svg("line", {class: "cursor", x1: x(cursor), x2: x(cursor), y1: LABEL, y2: bottom}),
    ];
    const readout = cursor === null
      ? [kinds.map(kind => swatch(...KINDS[kind])), "A group counts in the height until its last rollout ends."]
      : ["After ", html("b", {}, duration(cursor)), `: ${said(countsAt(spans, cursor)) || "nothing ran"}`];
    return {height: bottom + 20, shapes, x, readout};
  });
}
