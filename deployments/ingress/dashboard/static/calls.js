// The list of past calls, and what decided the time of the chosen one.

import {cause, get} from "./api.js";
import {choose, chosen, redraw} from "./choices.js";
import {byId, facts, html, patch, patchSelect, svg} from "./dom.js";
import {count, duration, number, percent, time} from "./format.js";
import {graph} from "./graph.js";
import {swatch} from "./plot.js";
import {drawTimeline} from "./timeline.js";

const ORDERS = [["newest", "Newest first"], ["slowest", "Slowest first"]];
const LISTED = 100;
// In the order in which a rollout meets them.
const CAUSES = {
  late_submit: ["grey", "late submit"],
  admission: ["teal", "admission"],
  pause: ["warn", "pause"],
  queue: ["amber", "queue"],
  weights: ["violet", "weight load"],
  longest_rollout: ["blue", "longest rollout"],
  lost_replica: ["bad", "lost replica"],
  restart: ["bad", "restart"],
};

let asked = null; // The id of the call whose timeline was last asked for.
let shown = {}; // It has that `call`, or the `problem` that there is instead.

async function fetchCall(id) {
  asked = id;
  const answer = await get("call", {model: chosen("model"), id}).then(
    ([call]) => (call ? {call} : {problem: "The graph no longer remembers this call."}),
    error => ({problem: `The call cannot be read: ${cause(error)}.`, failedAt: graph.contactAt}),
  );
  if (asked !== id) return;
  shown = answer;
  redraw();
}

function summaryOf({summary, versions}) {
  const parts = Object.keys(CAUSES).filter(name => summary.seconds[name] > summary.wall_s / 200);
  let reached = 0;
  const bars = parts.map(name => {
    const width = (100 * summary.seconds[name]) / summary.wall_s;
    reached += width;
    return svg("rect", {class: CAUSES[name][0], x: `${reached - width}%`, width: `${width}%`, height: "100%"});
  });
  const names = versions.map(([policy, version]) => `${policy}@${version}`);
  return [
    html("p", {class: "dim"}, [time(summary.began_at), ...names].join(", ")),
    html("p", {class: "sentence"}, summary.sentence),
    svg("svg", {class: "causes", "aria-hidden": "true"}, bars),
    html("p", {class: "readout"}, parts.map(name =>
      swatch(CAUSES[name][0], `${CAUSES[name][1]} ${duration(summary.seconds[name])}`))),
    facts([
      ["Prompts", number(summary.groups)],
      ["Rollouts", number(summary.rollouts)],
      ["Tokens", number(summary.tokens)],
      ["Median length", number(summary.median_tokens)],
      ["Longest", number(summary.longest_tokens)],
      ["Prefix hits", summary.cached_share === null ? "–" : percent(summary.cached_share)],
      ["Replicas idle", percent(summary.idle_share)],
      ["Batches full", percent(summary.fill)],
    ]),
  ];
}

export function draw() {
  const order = chosen("order") ?? "newest";
  patchSelect(byId("call-order"), ORDERS, order);
  const calls = graph.calls.toReversed();
  if (order === "slowest") calls.sort((a, b) => b.summary.wall_s - a.summary.wall_s);
  const id = chosen("call") ?? calls[0]?.id;
  if (id && (id !== asked || shown.failedAt < graph.contactAt)) {
    delete shown.failedAt;
    fetchCall(id);
  }

  // Tab stops at the first and the chosen one, and the arrow keys reach the others.
  const tabindex = own => (own === id || own === calls[0].id ? 0 : -1);
  patch(byId("call-list"), calls.slice(0, LISTED).map(({id: own, summary}) =>
    html("button", {type: "button", "data-key": own, "aria-pressed": String(own === id), tabindex: tabindex(own)},
      html("time", {class: "dim"}, time(summary.began_at)),
      html("b", {}, duration(summary.wall_s)),
      swatch(...CAUSES[summary.cause]),
      html("span", {class: "dim pushed"}, count(summary.rollouts, "rollout")))));
  const {call, problem = "A call appears here when it ends, with what decided its time."} = shown;
  patch(byId("call-summary"), call ? summaryOf(call) : html("p", {class: "dim"}, problem));
  byId("timeline").hidden = !call;
  if (call) drawTimeline(call);
}

byId("call-order").addEventListener("change", ({target}) => choose({order: target.value, call: null}));

// While the user reads a timeline, a newer call must not take its place.
byId("timeline").addEventListener("focusin", () => choose({call: shown.call.id}));

// Choosing the chosen call again goes back to following the list's first.
byId("call-list").addEventListener("click", ({target}) => {
  const id = target.closest("button")?.dataset.key;
  if (id) choose({call: id === chosen("call") ? null : id});
});

byId("call-list").addEventListener("keydown", event => {
  const next = {ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling}[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  choose({call: next.dataset.key});
});
