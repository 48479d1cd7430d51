// Draws a line chart on a plot.

import {svg} from "./dom.js";
import {compact} from "./format.js";
import {roundTicks, scale, tickLabel} from "./plot.js";

const HEIGHT = 150;
const LEFT = 42;
const TOP = 14;
const BOTTOM = HEIGHT - 22;
const MOST_MARK_LINES = 30;

/**
 * `content` has:
 * - `from`, `to` and `ticks(width)`: the x axis, whose ticks are pairs of a value and a label;
 * - `lines`: each has a `tone`, and `runs` of [x, y] points. Nothing is drawn between two runs;
 * - `marks` ({at, tone}), `gaps` ([from, to]) and `picked` (an x), all optional;
 * - `stops` for the cursor, `describe(stop)`, and a `caption` for when there is no cursor;
 * - optionally the y axis's `format` and `smallestStep`, and `fitted` if it need not include 0.
 */
export function drawChart(plot, content) {
  const {from, to, lines, marks = [], gaps = [], picked = null, format = compact} = content;
  const values = lines.flatMap(line => line.runs.flat().map(([, value]) => value));
  if (!content.fitted || !values.length) values.push(0);
  const levels = roundTicks(Math.min(...values), Math.max(...values), 4, content.smallestStep);
  const y = scale(levels[0], levels.at(-1), BOTTOM, TOP);
  const isInside = at => at !== null && from <= at && at <= to;

  plot.draw(content.stops, (width, cursor) => {
    const right = Math.max(LEFT + 1, width - 6);
    const x = scale(from, to, LEFT, right);
    const upright = (at, kind) => svg("line", {class: kind, x1: x(at), x2: x(at), y1: TOP, y2: BOTTOM});
    const ticks = content.ticks(right - LEFT).filter(([at]) => isInside(at));
    // Many marks of one tone are only dots, or their lines would hide the curve. Rare ones lie on top.
    const byTone = [...Map.groupBy(marks, mark => mark.tone)].sort(([, a], [, b]) => b.length - a.length);
    const marked = byTone.map(([tone, own]) => svg("g", {class: `mark ${tone}`},
      own.length < MOST_MARK_LINES && own.map(({at}) => upright(at)),
      [...new Set(own.map(({at}) => Math.round(x(at))))].map(cx => svg("circle", {cx, cy: TOP - 7, r: 3}))));
    const shapes = [
      gaps.map(([start, end]) =>
        svg("rect", {class: "gap", x: x(start), width: x(end) - x(start), y: TOP, height: BOTTOM - TOP})),
      levels.map(level => [
        svg("line", {class: "level", x1: LEFT, x2: right, y1: y(level), y2: y(level)}),
        svg("text", {x: LEFT - 8, y: y(level) + 4, "text-anchor": "end"}, format(level)),
      ]),
      ticks.map(([at, label]) => tickLabel(x(at), HEIGHT - 4, width, label)),
      marked,
      isInside(picked) && upright(picked, "picked"),
      lines.map(line => svg("g", {class: line.tone}, line.runs.map(run => trace(run, line, x, y)))),
      cursor !== null && upright(cursor, "cursor"),
    ];
    const readout = cursor === null ? content.caption : content.describe(cursor);
    return {height: HEIGHT, shapes: shapes.map(layer => svg("g", {}, layer)), x, readout};
  });
}

function trace(run, {filled, dotted}, x, y) {
  const points = run.map(([at, value]) => `${x(at)},${y(value)}`).join(" ");
  return [
    filled && svg("polygon", {points: `${x(run[0][0])},${y(0)} ${points} ${x(run.at(-1)[0])},${y(0)}`}),
    svg("polyline", {points}),
    (dotted || run.length === 1) && run.map(([at, value]) => svg("circle", {cx: x(at), cy: y(value), r: 2.5})),
  ];
}
