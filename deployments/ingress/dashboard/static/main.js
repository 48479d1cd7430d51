// Asks the graph for news each second, and draws every part of the page from what is known.

import {hasKey} from "./api.js";
import * as calls from "./calls.js";
import * as compare from "./compare.js";
import {byId} from "./dom.js";
import * as fleet from "./fleet.js";
import {graph, refresh} from "./graph.js";
import * as header from "./header.js";
import {askForKey} from "./key.js";
import * as load from "./load.js";
import * as recorded from "./recorded.js";
import {legend} from "./tokens.js";
import * as versions from "./versions.js";

const POLL_MS = 1000;

function draw() {
  header.draw();
  document.querySelector("main").hidden = !graph.status;
  if (!graph.status) return;
  for (const part of [load, calls, versions, recorded, compare, fleet]) part.draw();
}

/** Waits for the next poll. A hidden tab does not poll, so it costs the graph nothing. */
async function pause() {
  await new Promise(resolve => setTimeout(resolve, POLL_MS));
  if (!document.hidden) return;
  await new Promise(resolve => addEventListener("visibilitychange", resolve, {once: true}));
  setTimeout(draw, POLL_MS); // If no answer comes at once, the old state is marked as stale.
}

async function poll() {
  await refresh();
  if (graph.needsKey) askForKey(whyKey(graph.failure));
  else pause().then(poll);
  draw();
}

function whyKey(refusal) {
  if (refusal.status !== 401) return `Without the right key, ${refusal.message}.`;
  return `${hasKey() ? "The graph refused that key. " : ""}Give the one in ROLLGRAPH_API_KEY, or the admin key.`;
}

byId("compare-legend").append(legend());
for (const name of ["redraw", "resize"]) addEventListener(name, draw);
draw();
poll();
