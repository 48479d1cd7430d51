// The curves of one policy, by version.

import {drawChart} from "./chart.js";
import {choose, chosen} from "./choices.js";
import {byId, html, patch, patchSelect} from "./dom.js";
import {number, percent, time} from "./format.js";
import {graph, shownPolicy} from "./graph.js";
import {Plot, roundTicks, swatch} from "./plot.js";

const MOST_DOTS = 40;

// Each line is a tone, a name, and its value for a version. The first line gives the headline.
const CURVES = [
  {
    title: "tokens in a rollout",
    format: value => number(value, 1),
    axis: {smallestStep: 1},
    lines: [["blue", "mean", one => one.mean_length], ["grey", "longest", one => one.max_length]],
  },
  {
    title: "mean logprob",
    format: value => value.toFixed(3),
    axis: {fitted: true, smallestStep: 0.01},
    lines: [["violet", "over all tokens", one => one.mean_logprob]],
  },
  {
    title: "cut off",
    format: percent,
    axis: {format: percent, smallestStep: 0.01},
    lines: [
      ["amber", "cut off", one => one.cut_off / one.rollouts],
      ["grey", "aborted", one => one.aborted / one.rollouts],
      ["bad", "failed", one => one.failed / one.rollouts],
    ],
  },
  {
    title: "rollouts",
    format: number,
    axis: {smallestStep: 1},
    lines: [["teal", "ended", one => one.rollouts]],
  },
].map(curve => {
  const figure = html("figure", {"data-label": `${curve.title}, by version`}, html("figcaption", {}));
  byId("curves").append(figure);
  const plot = new Plot(figure, version => choose({policy: shownPolicy(), version, offset: null}));
  return {...curve, plot, headline: figure.firstChild};
});

export function draw() {
  const policy = shownPolicy();
  const names = new Set([...Object.keys(graph.policies), ...graph.versions.map(one => one.policy)]);
  patchSelect(byId("policy"), [...names].map(name => [name, name]), policy);
  const used = graph.versions.filter(one => one.policy === policy && one.rollouts);
  used.sort((a, b) => a.version - b.version);
  byId("no-versions").hidden = used.length > 0;
  byId("curves").hidden = !used.length;
  if (!used.length) return;

  const picked = used.find(one => String(one.version) === chosen("version"));
  const headed = picked ?? used.at(-1);
  const [from, to] = [used[0].version - 0.3, used.at(-1).version + 0.3];
  for (const {title, format, axis, lines, plot, headline} of CURVES) {
    const written = value => (value === null ? "–" : format(value));
    patch(headline, html("b", {}, written(lines[0][2](headed))), ` ${title}, version ${headed.version}`);
    drawChart(plot, {
      ...axis, from, to,
      picked: picked?.version,
      ticks: width => roundTicks(from, to, width / 60, 1).map(at => [at, number(at)]),
      lines: lines.toReversed().map(([tone, , value]) => {
        const points = used.map(one => [one.version, value(one)]).filter(([, y]) => y !== null);
        return {tone, dotted: used.length <= MOST_DOTS, runs: [points]};
      }),
      stops: used.map(one => one.version),
      caption: lines.map(([tone, name]) => swatch(tone, name)),
      describe: version => {
        const one = used.find(other => other.version === version);
        const kind = one.rollback_of === null ? one.kind : `rollback to ${one.rollback_of}`;
        const values = lines.map(([, name, value], index) =>
          [index > 0 && ", ", `${name} `, html("b", {}, written(value(one)))]);
        return [`Version ${version} (${kind}, ${time(one.at)}): `, values];
      },
    });
  }
}

byId("policy").addEventListener("change", ({target}) => choose({policy: target.value, version: null, offset: null}));
