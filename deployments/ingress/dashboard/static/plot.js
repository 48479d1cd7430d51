// A drawing with a cursor that the mouse, a finger and the arrow keys can move.

import {html, patch, stepped, svg} from "./dom.js";

/** Maps values from `low` to `high` onto pixels from `start` to `end`. */
export const scale = (low, high, start, end) => value =>
  Math.round(10 * (start + ((value - low) / (high - low)) * (end - start))) / 10;

/** Round values that enclose `low` and `high`, in about `steps` steps. */
export function roundTicks(low, high, steps, smallestStep = 0) {
  const rough = Math.max((high - low) / steps, smallestStep) || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find(factor => unit * factor >= rough);
  const first = Math.floor(low / step);
  const last = Math.max(first + 1, Math.ceil(high / step));
  return Array.from({length: last - first + 1}, (_, index) => (first + index) * step);
}

/** A label of the x axis. Near an edge, it moves inward. */
export function tickLabel(x, y, width, label) {
  const half = 3.5 * label.length;
  return svg("text", {x: Math.max(half, Math.min(width - half, x)), y, "text-anchor": "middle"}, label);
}

/** A coloured dot and a name, for a caption. */
export const swatch = (tone, name) => html("span", {class: `swatch ${tone}`}, name);

/** Owns one figure's drawing, its cursor, and the line under it that says what is at the cursor. */
export class Plot {
  #drawing;
  #readout = html("p", {class: "readout", "aria-live": "polite"});
  #stops = [];
  #render = null;
  #x = null;
  #cursor = null;

  /** `onPick` gets the cursor's value on a click, a tap or Enter. */
  constructor(figure, onPick = null) {
    const label = `${figure.dataset.label}. The arrow keys read its values.`;
    const kind = onPick ? "plot pickable" : "plot";
    this.#drawing = svg("svg", {class: kind, tabindex: 0, role: "group", "aria-label": label});
    figure.append(this.#drawing, this.#readout);
    const on = (name, listener) => this.#drawing.addEventListener(name, listener);
    const pick = () => this.#cursor !== null && onPick?.(this.#cursor);
    on("pointerdown", event => this.#follow(event));
    on("pointermove", event => this.#follow(event));
    on("pointerleave", event => event.pointerType === "mouse" && this.#move(null));
    on("blur", () => this.#move(null));
    on("click", event => {
      this.#follow(event); // A tap takes the focus from another plot only now.
      pick();
    });
    on("keydown", event => {
      const count = this.#stops.length;
      const index = stepped(event, this.#cursor === null ? count : this.#stops.indexOf(this.#cursor), count);
      if (index !== null) this.#move(this.#stops[index]);
      if (event.key === "Enter") pick();
    });
  }

  /**
   * `stops` are the values at which the cursor can be. `render(width, cursor)` gives the `height`,
   * the `shapes`, the scale `x`, and the `readout`. Its cursor is null if there is none.
   */
  draw(stops, render) {
    this.#stops = stops;
    this.#render = render;
    if (!stops.includes(this.#cursor)) this.#cursor = null;
    const {height, shapes, x, readout} = render(this.#drawing.getBoundingClientRect().width, this.#cursor);
    this.#x = x;
    this.#drawing.setAttribute("height", height);
    patch(this.#drawing, shapes);
    patch(this.#readout, readout);
  }

  #follow(event) {
    const at = event.clientX - this.#drawing.getBoundingClientRect().left;
    const distance = stop => Math.abs(this.#x(stop) - at);
    const nearer = (best, stop) => (distance(stop) < distance(best) ? stop : best);
    if (this.#stops.length) this.#move(this.#stops.reduce(nearer));
  }

  #move(cursor) {
    if (cursor === this.#cursor) return;
    this.#cursor = cursor;
    this.draw(this.#stops, this.#render);
  }
}
