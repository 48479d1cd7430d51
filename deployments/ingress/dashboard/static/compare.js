// The prompt box: one prompt under two versions, side by side.

import {cause, stream} from "./api.js";
import {choose, chosen} from "./choices.js";
import {byId, patch, patchSelect} from "./dom.js";
import {graph, shownPolicy} from "./graph.js";
import {ShadedText, ending, pill} from "./tokens.js";

const BASE = "default@0";
const SIDES = ["left", "right"];

let running = null; // The AbortController of the samples that are under way.

export function draw() {
  const options = [[BASE, "The base model"]];
  for (const [policy, latest] of Object.entries(graph.policies)) {
    options.push([`${policy}@latest`, `${policy}, the latest (${latest})`]);
    for (const version of graph.stored.get(policy)?.toReversed() ?? []) {
      options.push([`${policy}@${version}`, `${policy}, version ${version}`]);
    }
  }
  patchSelect(byId("left-version"), options, chosen("left") ?? BASE);
  patchSelect(byId("right-version"), options, chosen("right") ?? `${shownPolicy()}@latest`);
}

async function sample(side, request, signal) {
  const [, policy, version] = byId(`${side}-version`).value.match(/^(.*)@(\d+|latest)$/s) ?? [];
  const body = {...request, policy: policy ?? "", version: version === "latest" ? null : Number(version)};
  const text = new ShadedText();
  let label = "";
  const say = (state, words) => patch(byId(`${side}-state`), state, " ", words ?? label + text.summary);
  byId(`${side}-text`).replaceChildren(text.element);
  say(pill("", "sending"), "");
  try {
    for await (const line of stream("sample", {model: chosen("model")}, body, signal)) {
      if (line.pieces) {
        text.append(line.pieces);
      } else {
        text.mode = line.logprobs_mode;
        label = line.version === null ? "" : `${policy}@${line.version}, `;
      }
      if (line.finish_reason) say(ending(line.finish_reason));
      else if (line.pieces) say(pill("", "sampling"));
      else say(pill("", "waiting"), waitingFor(policy));
    }
  } catch (error) {
    if (signal.aborted) say(pill("bad", "cancelled"));
    else say(pill("bad", "failed"), cause(error));
  }
}

function waitingFor(policy) {
  const isPaused = graph.status?.paused?.some(pause => [null, policy].includes(pause.policy));
  return isPaused || graph.status?.asleep ? "for the graph to resume" : "for its first token";
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Cancel" : "Sample both";
  byId("send").classList.toggle("primary", !running);
}

byId("prompt-form").addEventListener("submit", async event => {
  event.preventDefault();
  if (running) return;
  const request = {
    prompt: byId("prompt").value,
    chat: byId("chat").checked,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    // With one seed for both sides, any difference comes from the weights.
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  setRunning(new AbortController());
  await Promise.all(SIDES.map(side => sample(side, request, running.signal)));
  setRunning(null);
});

byId("send").addEventListener("click", event => {
  if (!running) return;
  event.preventDefault();
  running.abort();
});

byId("prompt-form").addEventListener("keydown", event => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
});

for (const side of SIDES) {
  byId(`${side}-version`).addEventListener("change", ({target}) => choose({[side]: target.value}));
}
