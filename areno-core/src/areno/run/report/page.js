"use strict";
// Everything from a run is put in as a text node, never parsed as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999"];
const colour = (index) => COLOURS[index % COLOURS.length];
const short = (value) => String(Number(value.toPrecision(4)));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const swatch = (index) => html("span", { class: "swatch", style: `background: ${colour(index)}` });

function axis(values, start, end, smallestStep = 0) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  const pad = Math.abs(high) / 10 || 1;
  if (high - low <= 1e-9 * pad) [low, high] = [low && low - pad, high + pad];
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(smallestStep, unit * [1, 2, 5, 10].find((n) => n * unit >= rough));
  const ticks = [];
  for (let n = Math.floor(low / step); n <= Math.ceil(high / step); n++) ticks.push(n * step);
  return { ticks, at: (value) => start + ((end - start) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]) };
}

function chart({ key, title, curves }) {
  const points = curves.flat();
  if (!points.length) return "";
  const x = axis(points.map(([step]) => step), 44, 290, 1);
  const y = axis(points.flatMap((point) => point.slice(2)), 142, 8);
  const path = (curve, column) => curve.map((point) => `${x.at(point[0])},${y.at(point[column])}`).join(" ");
  const plot = svg("svg", { viewBox: "0 0 300 160", role: "img", "aria-label": title });
  for (const tick of y.ticks) {
    plot.append(svg("line", { x1: 44, x2: 290, y1: y.at(tick), y2: y.at(tick) }));
    plot.append(svg("text", { x: 40, y: y.at(tick) + 3, "text-anchor": "end" }, short(tick)));
  }
  for (const tick of x.ticks) plot.append(svg("text", { x: x.at(tick), y: 156, "text-anchor": "middle" }, short(tick)));
  curves.forEach((curve, index) => {
    const fill = colour(index);
    if (curve.some(([, , least, most]) => least < most)) {
      const outline = `${path(curve, 2)} ${path([...curve].reverse(), 3)}`;
      plot.append(svg("polygon", { class: "band", points: outline, fill, opacity: 0.18 }));
    }
    plot.append(svg("polyline", { points: path(curve, 1), fill: "none", stroke: fill, "stroke-width": 1.6 }));
    for (const [step, mean] of curve.length <= 30 ? curve : []) {
      plot.append(svg("circle", { cx: x.at(step), cy: y.at(mean), r: 2, fill }));
    }
  });

  const readout = html("output");
  function read(across) {
    const distance = ([step]) => Math.abs(x.at(step) - across);
    const [step] = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const values = curves.map((curve) => curve.find((point) => point[0] === step));
    readout.textContent = `step ${step}: ${values.map((point) => (point ? short(point[1]) : "–")).join(", ")}`;
  }
  plot.onpointermove = (event) => read((300 * event.offsetX) / plot.clientWidth);
  read(300);
  return html("figure", { "data-key": key }, html("figcaption", {}, title), readout, plot);
}

function promptText(prompt) {
  const text = (content) => (typeof content === "string" ? content : JSON.stringify(content));
  return typeof prompt === "string" ? prompt : prompt.map((turn) => `${turn.role}: ${text(turn.content)}`).join("\n");
}

// An episode's contexts, with the trained tokens marked.
const transcript = (contexts) =>
  contexts.flatMap((stretches, index) => [
    ...(index ? [html("small", {}, "The history forks here.")] : []),
    ...stretches.map(([text, trained]) => (trained ? html("mark", {}, text) : text)),
  ]);

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function toolList(tools) {
  const names = tools.map((tool) => (tool.function ?? tool).name).join(", ");
  return html("details", {}, html("summary", {}, `Tools: ${names}`), html("pre", {}, JSON.stringify(tools, null, 1)));
}

// The expected answer, and whatever the rewards said beside their scores.
const reasons = (sample) => [
  ...("answer" in sample ? [["Expected", sample.answer]] : []),
  ...Object.values(sample.reward_details ?? {}).flatMap(Object.entries),
  ...(sample.detail ? [["Left out", sample.detail]] : []),
];

function card(sample) {
  const terms = Object.entries(sample.rewards ?? {});
  const notes = [`step ${sample.step}, prompt ${sample.group}`, sample.failure, sample.finish_reason === "length" && "cut off"];
  if (terms.length > 1) notes.push(...terms.map(([name, value]) => `${name} ${short(value)}`));
  const score = html("strong", {}, sample.reward === null ? "no score" : short(sample.reward));
  return html(
    "article",
    {},
    html("div", {}, score, ...notes.filter(Boolean).map((note) => html("small", {}, note))),
    html("div", {}, html("pre", {}, promptText(sample.prompt)), ...(sample.tools ? [toolList(sample.tools)] : [])),
    html(
      "div",
      {},
      html("pre", { class: "completion" }, ...(sample.contexts ? transcript(sample.contexts) : [sample.completion])),
      ...reasons(sample).map(([name, value]) => html("p", { class: "reason" }, html("b", {}, `${name}: `), asText(value))),
    ),
  );
}

const PAGE = 50;
const stepLabel = (sample) => `${sample.step}${sample.split === "eval" ? " (held out)" : ""}`;
const chosenRun = () => data.runs[byId("run").selectedIndex];

function showSamples(limit = PAGE) {
  const [step, order, least, most, search] = ["step", "order", "least", "most", "search"].map((id) => byId(id).value);
  const within = ({ reward }) =>
    (!least && !most) || (reward !== null && (!least || reward >= +least) && (!most || reward <= +most));
  const mentions = (sample) => `${promptText(sample.prompt)}\n${sample.completion}`.toLowerCase().includes(search.toLowerCase());
  const { samples, stride } = chosenRun();
  const found = samples.filter((sample) => (step === "all" || stepLabel(sample) === step) && within(sample) && mentions(sample));
  const sign = { group: 0, high: -1, low: 1 }[order];
  if (sign) found.sort((a, b) => (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward));
  const thinned = stride > 1 ? ` The page holds one step in ${stride}; samples.jsonl has them all.` : "";
  byId("count").textContent = `${found.length} samples.${thinned}`;
  byId("samples").replaceChildren(...found.slice(0, limit).map(card));
  byId("further").hidden = found.length <= limit;
  byId("further").onclick = () => showSamples(limit + 4 * PAGE);
}

// A held-out prompt's first and last answers. Those whose reward rose most are listed first.
function showComparison() {
  const heldOut = chosenRun().samples.filter((sample) => sample.split === "eval").sort((a, b) => a.step - b.step);
  const byRow = new Map();
  for (const sample of heldOut) byRow.set(sample.row, [byRow.get(sample.row)?.[0] ?? sample, sample]);
  const gain = ([first, last]) => last.reward - first.reward;
  const pairs = [...byRow.values()].filter(([first, last]) => first !== last).sort((a, b) => gain(b) - gain(a));
  const label = (pair) => `${gain(pair) > 0 ? "+" : ""}${short(gain(pair))}  ${promptText(pair[0].prompt).slice(-90)}`;
  byId("comparison").hidden = !pairs.length;
  byId("compared").textContent = data.runs.length > 1 ? `This is ${chosenRun().name}. Choose another under Samples.` : "";
  byId("prompt").replaceChildren(...pairs.map((pair) => html("option", {}, label(pair))));
  byId("prompt").onchange = () => byId("pair").replaceChildren(...(pairs[byId("prompt").selectedIndex] ?? []).map(card));
  byId("prompt").onchange();
}

function showResults() {
  const three = (value) => value.toFixed(3);
  const cell = (estimate) => (estimate ? three(estimate[0]) + (estimate[1] ? ` (${estimate[1].map(three).join(" to ")})` : "") : "–");
  for (const run of data.runs) {
    for (const { key, before, after, change, step } of run.results) {
      const measure = key.slice("eval/".length).replace("rewards_mean", "reward").replace("_", " ");
      const index = data.experiments.findIndex(({ runs }) => runs.includes(run.name));
      const cells = [html("span", {}, swatch(index), run.name), measure, cell(before), cell(after), cell(change ?? (before && [after[0] - before[0]])), String(step)];
      byId("results").tBodies[0].append(html("tr", {}, ...cells.map((text) => html("td", {}, text))));
    }
    byId("findings").append(...run.findings.map((text) => html("li", {}, data.runs.length > 1 ? `${run.name}: ${text}` : text)));
  }
  byId("results").hidden = !data.runs.some((run) => run.results.length);
}

function showRun() {
  showComparison();
  const labels = [...new Set(chosenRun().samples.map(stepLabel))].sort((a, b) => parseInt(a) - parseInt(b));
  byId("step").replaceChildren(...["all", ...labels].map((label) => html("option", {}, label)));
  byId("step").selectedIndex = labels.length;
}

data.experiments.forEach(({ label, settings }, index) => {
  const lines = Object.entries(settings).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
  byId("legend").append(html("details", {}, html("summary", {}, swatch(index), label), html("pre", {}, lines.join("\n"))));
});
for (const each of data.charts) byId(each.main ? "charts" : "more").append(chart(each));
byId("browser").hidden = !data.runs.some((run) => run.samples.length);
byId("run").append(...data.runs.map((run) => html("option", {}, run.name)));
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = (event) => {
  if (event.target.id === "run") showRun();
  showSamples();
};
showRun();
showSamples();
showResults();

// A reload would undo what the reader has chosen, so any choice stops the following.
byId("live").hidden = !data.live;
addEventListener("input", (event) => event.target.id !== "follow" && (byId("follow").checked = false));
if (data.live) setInterval(() => byId("follow").checked && location.reload(), 5000);
