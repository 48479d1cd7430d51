// The tables of replicas, pools and policies.

import {byId, html, patch} from "./dom.js";
import {percent} from "./format.js";
import {graph, readiness} from "./graph.js";
import {pill} from "./tokens.js";

const TONES = {ready: "good", starting: "warn", failed: "bad", dead: "bad", waiting: "bad"};

const share = (part, whole) => (whole ? percent(part / whole) : "–");
const state = (name, tone = TONES[name]) => (graph.isStale ? pill("", `was ${name}`) : pill(tone ?? "", name));

/** The first cell of a row is its name. */
function table(id, head, rows) {
  patch(byId(id),
    html("thead", {}, html("tr", {}, head.map(name => html("th", {scope: "col"}, name)))),
    html("tbody", {}, rows.map(cells =>
      html("tr", {"data-key": cells[0]}, cells.map((cell, index) => html("td", {"data-label": head[index]}, cell))))),
  );
}

/** Writes 1, 2, 3, 7 as "1–3, 7". */
function ranges(numbers) {
  const runs = [];
  for (const number of numbers.toSorted((a, b) => a - b)) {
    if (runs.at(-1)?.at(-1) === number - 1) runs.at(-1).push(number);
    else runs.push([number]);
  }
  return runs.map(run => (run.length > 2 ? `${run[0]}–${run.at(-1)}` : run.join(", "))).join(", ");
}

function loaded(versions) {
  const byPolicy = Map.groupBy(versions, name => name.slice(0, name.lastIndexOf("@")));
  const numbers = names => names.map(name => Number(name.split("@").at(-1)));
  return [...byPolicy].map(([policy, names]) => `${policy}@${ranges(numbers(names))}`).join("; ");
}

function poolState(pool) {
  const {ready, wanted} = readiness([pool]);
  if (pool.state !== "ready") return state(pool.state);
  return state(`${ready} of ${wanted} ready`, ready < wanted ? "warn" : "good");
}

function stored(policy) {
  const numbers = ranges(graph.stored.get(policy) ?? []);
  if (graph.status.weights) return numbers;
  return numbers ? `${numbers} (last known)` : "not known while the weights actor is away";
}

export function draw() {
  const {replicas = [], pools = []} = graph.status;
  table("replicas", ["Replica", "State", "Engine", "Running", "Cache used", "Prefix hits", "Versions loaded"],
    replicas.map(({stats, ...replica}) => [
      replica.id,
      state(replica.asleep ? "asleep" : replica.state),
      [replica.backend, replica.device, replica.dtype].filter(Boolean).join(", "),
      replica.running,
      share(stats.cache_tokens_used, stats.cache_tokens),
      share(stats.cached_tokens, stats.prompt_tokens),
      replica.error ?? loaded(replica.versions),
    ]));
  table("pools", ["Pool", "State", "Backend"],
    pools.map(pool => [pool.name, poolState(pool), pool.backend + (pool.approximate ? ", approximate" : "")]));
  table("policies", ["Policy", "Latest", "Stored"],
    Object.entries(graph.policies).map(([name, latest]) => [name, latest, stored(name)]));
}
