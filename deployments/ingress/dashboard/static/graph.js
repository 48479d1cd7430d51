// What the page knows of the graph. When contact is lost, it keeps what it last heard.

import {get} from "./api.js";
import {chosen} from "./choices.js";

const STALE_S = 10;
const REREAD_S = 300; // The graph forgets its oldest history, and by reading it all again so does the page.

export const graph = {
  models: [],
  status: null,
  // These two outlast a restart of the router or the weights actor.
  policies: {},
  stored: new Map(),
  // The history. Each list is in the order of time.
  recording: null,
  samples: [],
  events: [],
  versions: [],
  calls: [],
  contactAt: null,
  failure: null, // the error of the last request
  get needsKey() {
    return this.failure?.needsKey ?? false;
  },
  get isStale() {
    return this.failure !== null || (this.contactAt !== null && now() - this.contactAt > STALE_S);
  },
};

let clockOffset = 0;
let since = 0;
let rereadAt = 0;
let firstPolicy;

/** The time on the graph's clock, which the history uses. */
export const now = () => Date.now() / 1000 + clockOffset;

/** The policy that the user chose, or else the one that was being trained when the page first saw one. */
export const shownPolicy = () => chosen("policy") ?? firstPolicy ?? "default";

export const readiness = pools => ({
  ready: pools.reduce((total, pool) => total + pool.ready, 0),
  wanted: pools.reduce((total, pool) => total + Math.max(pool.wanted, pool.ready), 0),
});

export async function refresh() {
  if (now() > rereadAt) since = 0;
  let reply;
  try {
    reply = await get("state", {model: chosen("model"), since});
  } catch (error) {
    graph.failure = error;
    since = 0;
    return;
  }
  const {models, status, history} = reply;
  const isNewRouter = status.router?.pid !== graph.status?.router?.pid;
  if (history) noteHistory(history);
  if (isNewRouter && graph.status) since = 0;
  Object.assign(graph, {models, status, contactAt: now(), failure: null});
  if (Object.keys(status.policies ?? {}).length) graph.policies = status.policies;
  if (status.weights) graph.stored = new Map(Object.entries(status.weights.stored));
}

function noteHistory(history) {
  const merge = (name, key, at = item => item.at) => {
    const items = [...(since ? graph[name] : []), ...history[name]];
    graph[name] = [...new Map(items.map(item => [key(item), item])).values()].sort((a, b) => at(a) - at(b));
  };
  merge("samples", sample => sample.at);
  merge("events", event => event.id);
  merge("versions", one => `${one.policy}@${one.version}`);
  merge("calls", call => call.id, call => call.summary.began_at);

  // A coarse sample replaces the fine ones that it covers.
  let covered = 0;
  graph.samples = graph.samples.filter(({at, seconds}) => {
    if (at + seconds / 2 < covered) return false;
    covered = at + seconds;
    return true;
  });

  firstPolicy ??= graph.versions.findLast(one => one.version > 0)?.policy;
  graph.recording = history.recording;
  clockOffset = history.now - Date.now() / 1000;
  if (!since) rereadAt = history.now + REREAD_S;
  since = history.now;
}
