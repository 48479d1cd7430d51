// A rollout's text, with each token shaded by its logprob.

import {html, stepped} from "./dom.js";
import {count, percent} from "./format.js";

const SHADES = [-0.1, -0.5, -1, -2, -4]; // A token is one shade darker for each that it is below.
const HINT = "Point at a token, tap it, or use the arrow keys.";
const MODES = {
  processed: "after temperature and truncation",
  temperature: "after temperature alone",
  raw: "of the model's own logits",
};
const ENDINGS = {
  stop: ["good", "finished: stop"],
  length: ["warn", "cut off: length"],
  deadline: ["warn", "cut off: deadline"],
  abort: ["bad", "aborted"],
  error: ["bad", "failed: error"],
};

const sum = values => values.reduce((total, value) => total + value, 0);

export const pill = (tone, text) => html("span", {class: `pill ${tone}`}, text);
export const ending = finishReason => pill(...ENDINGS[finishReason]);

export const legend = () =>
  html("span", {class: "legend"}, "Point at a token for its logprob: ",
    [0, ...SHADES].map((bound, shade) => html("span", {class: `shade-${shade}`}, bound)));

/** Owns the pieces of one rollout, and the line that tells the logprob of the chosen one. */
export class ShadedText {
  #pieces = [];
  #index = -1;
  #text = html("div", {class: "tokens", tabindex: 0, role: "group", "aria-label": `Sampled text. ${HINT}`});
  #readout = html("p", {class: "readout", "aria-live": "polite"});
  element = html("div", {class: "shaded"}, this.#text, this.#readout);
  mode = null;

  constructor() {
    for (const kind of ["pointerover", "click"]) {
      this.#text.addEventListener(kind, ({target}) => {
        if (target.dataset.index) this.#point(Number(target.dataset.index));
      });
    }
    this.#text.addEventListener("keydown", event => {
      const index = stepped(event, this.#index, this.#pieces.length);
      if (index !== null) this.#point(index).scrollIntoView({block: "nearest"});
    });
  }

  append(pieces) {
    for (const piece of pieces) {
      const shade = SHADES.filter(bound => sum(piece.logprobs) < bound).length;
      const kind = `shade-${shade}${piece.text.startsWith("\n") ? " newline" : ""}`;
      this.#text.append(html("span", {class: kind, "data-index": this.#pieces.length}, piece.text));
      this.#pieces.push(piece);
    }
    if (this.#pieces.length && this.#index < 0) {
      this.#readout.textContent = `Logprobs are ${this.mode}: ${MODES[this.mode]}.`;
    }
  }

  /** Its length and its mean logprob. */
  get summary() {
    const logprobs = this.#pieces.flatMap(piece => piece.logprobs);
    const mean = logprobs.length ? `, mean logprob ${(sum(logprobs) / logprobs.length).toFixed(2)}` : "";
    return count(logprobs.length, "token") + mean;
  }

  #point(index) {
    const {text, token_ids: ids, logprobs} = this.#pieces[index];
    const span = this.#text.children[index];
    this.#text.children[this.#index]?.classList.remove("pointed");
    span.classList.add("pointed");
    this.#index = index;
    const logprob = sum(logprobs);
    this.#readout.replaceChildren(
      html("code", {}, JSON.stringify(text)),
      ` ${this.mode} logprob `,
      html("b", {}, logprob.toFixed(3)),
      `, probability ${percent(Math.exp(logprob))}, ${ids.length > 1 ? "over tokens" : "token"} ${ids.join(", ")}`,
    );
    return span;
  }
}
