// The model, the graph's state, and notices of whatever is not as it should be.

import {cause} from "./api.js";
import {chosen} from "./choices.js";
import {byId, html, patch, patchSelect} from "./dom.js";
import {time} from "./format.js";
import {graph, readiness} from "./graph.js";
import {pill} from "./tokens.js";

/** The tone and the words of the state. */
function state() {
  const {status} = graph;
  if (graph.needsKey) return ["", "locked"];
  if (graph.isStale) return ["bad", status ? "stale" : "no contact"];
  if (!status) return ["", "connecting"];
  if (status.state !== "ready") return [status.state === "starting" ? "warn" : "bad", status.state];
  const {ready, wanted} = readiness(status.pools);
  if (ready < wanted) return ["warn", `${ready} of ${wanted} ready`];
  if (!status.weights) return ["warn", "weights actor away"];
  if (status.asleep) return ["warn", "asleep"];
  if (status.paused.some(pause => pause.policy === null)) return ["warn", "paused"];
  return ["good", "ready"];
}

/** The tone and the words of each notice. */
function* notices() {
  const {status, contactAt, failure} = graph;
  if (graph.needsKey) return;
  if (graph.isStale) {
    const since = status && `The last contact was at ${time(contactAt)}. What you see is from then.`;
    yield ["bad", [failure && `The graph cannot be read: ${cause(failure)}.`, since].filter(Boolean).join(" ")];
    return;
  }
  if (!status) return;
  if (status.state !== "ready") {
    yield [status.state === "starting" ? "warn" : "bad", `The graph is not ready: ${status.message}.`];
    return;
  }
  for (const pool of status.pools) {
    if (!["ready", "idle"].includes(pool.state)) yield ["warn", `The ${pool.message}.`];
  }
  if (!status.weights) {
    yield ["warn", "The weights actor does not answer. Stored versions are safe on disk, and new calls wait for it."];
  }
  if (status.asleep) yield ["warn", "The graph is asleep. New requests wait."];
  for (const {policy, mode} of status.paused) {
    const what = policy === null ? "The graph" : `Policy ${policy}`;
    yield ["warn", `${what} is paused, in mode ${mode}. New requests wait.`];
  }
  for (const policy of status.undecided ?? []) {
    yield ["warn", `Policy ${policy} has versions from an earlier run. Publish, roll back, or name a version.`];
  }
}

export function draw() {
  const [tone, words] = state();
  patch(byId("state"), pill(tone, words));
  document.title = tone === "good" ? "rollgraph" : `rollgraph: ${words}`;
  document.body.classList.toggle("stale", graph.isStale);
  patch(byId("notices"), [...notices()].map(([tone, words]) => html("p", {class: `notice ${tone}`}, words)));

  // The default model has the empty name in requests.
  const models = graph.models.map((name, index) => [index ? name : "", name]);
  const model = chosen("model") ?? "";
  if (model && !models.length) models.push(["", "The default model"]);
  patchSelect(byId("model"), models, model);
  byId("model").hidden = !models.length;
  byId("model").disabled = byId("model").length < 2;
}

// Every other choice, and all that the page knows, belongs to one model.
byId("model").addEventListener("change", ({target}) => {
  location.search = new URLSearchParams(target.value ? {model: target.value} : {});
});
