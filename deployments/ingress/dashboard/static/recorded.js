// The recorded rollouts of one version, a page at a time. A page stays still while it is read.

import {cause, get} from "./api.js";
import {choose, chosen, redraw} from "./choices.js";
import {byId, html, patch} from "./dom.js";
import {number, time} from "./format.js";
import {graph, now, shownPolicy} from "./graph.js";
import {askForKey} from "./key.js";
import {ShadedText, ending, legend} from "./tokens.js";

const RETRY_S = 5; // while there is nothing to show

const note = byId("recorded-note");
let asked = null; // The query that was last sent, as a string.
let retryAt = Infinity;
let page = null;

function card(rollout) {
  const text = new ShadedText();
  text.mode = rollout.logprobs_mode;
  text.append(rollout.pieces);
  const mixed = rollout.versions.length > 1 ? `, under versions ${rollout.versions.join(", ")}` : "";
  return html("article", {class: "rollout"},
    html("p", {class: "dim"}, ending(rollout.finish_reason), ` ${text.summary}${mixed}, at ${time(rollout.at)}`),
    html("details", {},
      html("summary", {}, rollout.prompt_end),
      html("p", {}, rollout.prompt)),
    rollout.error && html("p", {}, rollout.error),
    text.element);
}

function noteOf(query) {
  const stopped = graph.recording === "stopped" ? " Recording has stopped; the events say why." : "";
  if (!page.rollouts.length) {
    const name = page.version === null ? `policy ${query.policy}` : `${query.policy}@${page.version}`;
    return `No rollouts of ${name} are recorded${page.total ? " this far" : ""}.${stopped}`;
  }
  const range = `${number(page.offset + 1)}–${number(page.offset + page.rollouts.length)}`;
  const words = `${range} of ${number(page.total)} under ${query.policy}@${page.version}.${stopped}`;
  return [html("span", {}, words), legend()];
}

async function fetchPage(query) {
  const own = (asked = JSON.stringify(query));
  retryAt = Infinity;
  const answer = await get("rollouts", query, 60_000).catch(error => ({error}));
  if (asked !== own) return;
  const {error} = answer;
  page = error ? null : {...answer, offset: Number(query.offset), policy: query.policy};
  if (!page?.rollouts.length && !error?.needsKey && graph.recording !== "off") retryAt = now() + RETRY_S;
  byId("rollouts").replaceChildren(...(page?.rollouts ?? []).map(card));
  if (page) patch(note, noteOf(query));
  else if (error.needsKey) patch(note, "Recorded text needs the admin key.", html("button", {}, "Give the key"));
  else patch(note, `Nothing to show: ${cause(error)}.`);
  redraw();
}

export function draw() {
  const query = {model: chosen("model"), policy: shownPolicy(), version: chosen("version"), offset: chosen("offset")};
  if (!graph.isStale && graph.recording && (JSON.stringify(query) !== asked || now() > retryAt)) fetchPage(query);
  if (document.activeElement !== byId("recorded-version")) byId("recorded-version").value = query.version ?? "";
  byId("earlier-rollouts").disabled = !page?.offset;
  byId("later-rollouts").disabled = !page || page.offset + page.limit >= page.total;
}

const turn = pages =>
  choose({policy: page.policy, version: page.version, offset: Math.max(0, page.offset + pages * page.limit) || null});

byId("earlier-rollouts").addEventListener("click", () => turn(-1));
byId("later-rollouts").addEventListener("click", () => turn(1));
byId("reload-rollouts").addEventListener("click", () => {
  asked = null;
  redraw();
});
byId("recorded-version").addEventListener("change", ({target}) =>
  choose({policy: shownPolicy(), version: target.value || null, offset: null}));
note.addEventListener("click", ({target}) => {
  if (target.matches("button")) askForKey("Recorded text needs the key in ROLLGRAPH_ADMIN_KEY.");
});
