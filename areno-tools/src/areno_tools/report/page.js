"use strict";
// Everything from a run is put in as a text node, never parsed as markup.

const byId = (id) => document.getElementById(id);
let data = JSON.parse(byId("data").textContent);
// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999"];
const colour = (index) => COLOURS[index % COLOURS.length];
const short = (value) => {
  const rounded = Number(Number(value).toPrecision(4));
  return Math.abs(rounded) >= 1e6 || (rounded && Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
};

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const swatch = (index) => html("span", { class: "swatch", style: `background: ${colour(index)}` });

// Leaves `node` alone unless `value` has changed, so that it keeps what is open or selected.
function redraw(node, value, children) {
  const text = JSON.stringify(value);
  if (node.drawn !== text) node.replaceChildren(...children());
  node.drawn = text;
}

// Makes `nodes` the children of `parent`, without moving any that it has: that would drop the focus.
function arrange(parent, nodes) {
  for (const child of [...parent.children]) if (!nodes.includes(child)) child.remove();
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index] ?? null));
}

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

function drawCurve({ experiment, held_out, points, broken }, x, y) {
  const fill = colour(experiment);
  const path = (own, column) => own.map((point) => `${x.at(point[0])},${y.at(point[column])}`).join(" ");
  const outline = `${path(points, 2)} ${path([...points].reverse(), 3)}`;
  const line = { points: path(points, 1), fill: "none", stroke: fill, "stroke-width": 1.6, "stroke-linejoin": "round" };
  return [
    ...(points.some(([, , least, most]) => least < most) ? [svg("polygon", { class: "band", points: outline, fill, opacity: 0.18 })] : []),
    svg("polyline", held_out ? { ...line, "stroke-dasharray": "5 3" } : line),
    ...(points.length <= 30 ? points : []).map(([step, mean]) => svg("circle", { cx: x.at(step), cy: y.at(mean), r: 2, fill })),
    ...broken.map((step) => svg("text", { class: "broken", x: x.at(step), y: 12, "text-anchor": "middle" }, "×")),
  ];
}

// A chart is made once, and `show` gives it new data. It is read by pointer, touch or arrow keys.
function newChart(key) {
  const [caption, readout, drawing] = [html("figcaption"), html("output", { "aria-live": "off" }), svg("g")];
  const cursor = svg("line", { class: "cursor", y1: 8, y2: 142 });
  const plot = svg("svg", { viewBox: "0 0 300 160", role: "slider", tabindex: 0 }, drawing, cursor);
  let curves, steps, x, picked;
  const nearest = (distance) => steps.reduce((a, b) => (Math.abs(distance(b)) < Math.abs(distance(a)) ? b : a));
  const current = () => (picked === undefined ? steps.at(-1) : nearest((step) => step - picked));
  function read() {
    const step = current();
    const values = curves.map(({ points, broken, held_out }) => {
      const [at, mean] = points.findLast(([own]) => own <= step) ?? []; // curves are thinned apart
      const value = at === undefined ? "–" : short(mean) + (at < step ? ` at ${at}` : "");
      return (held_out ? "held-out " : "") + (broken.includes(step) ? "not finite" : value);
    });
    readout.textContent = `step ${step}: ${values.join(", ")}`;
    fill(cursor, { x1: x.at(step), x2: x.at(step), opacity: +(picked !== undefined) }, []);
    fill(plot, { "aria-valuemin": steps[0], "aria-valuemax": steps.at(-1), "aria-valuenow": step, "aria-valuetext": readout.textContent }, []);
  }
  plot.onpointerdown = plot.onpointermove = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    picked = nearest((step) => x.at(step) - (300 * (event.clientX - left)) / width);
    read();
  };
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    picked = steps[Math.max(0, Math.min(steps.length - 1, steps.indexOf(current()) + move))];
    read();
  };
  const figure = html("figure", { "data-key": key }, caption, readout, plot);
  figure.show = (chart) => {
    curves = chart.curves;
    steps = [...new Set(curves.flatMap(({ points, broken }) => [...points.map(([step]) => step), ...broken]))].sort((a, b) => a - b);
    x = axis(steps, 44, 290, 1);
    const heights = curves.flatMap(({ points }) => points.flatMap((point) => point.slice(2)));
    const y = axis(heights.length ? heights : [0], 142, 8);
    readout.style.minHeight = `${1.45 * Math.ceil(curves.length / 2)}em`;
    caption.textContent = plot.ariaLabel = chart.title;
    drawing.replaceChildren(
      ...y.ticks.map((tick) => svg("line", { x1: 44, x2: 290, y1: y.at(tick), y2: y.at(tick) })),
      ...y.ticks.map((tick) => svg("text", { x: 40, y: y.at(tick) + 3, "text-anchor": "end" }, short(tick))),
      ...x.ticks.map((tick) => svg("text", { x: x.at(tick), y: 156, "text-anchor": "middle" }, String(tick))),
      ...curves.flatMap((curve) => drawCurve(curve, x, y)),
    );
    read();
    return figure;
  };
  return figure;
}

const figures = new Map();
function showChart(chart) {
  if (!figures.has(chart.key)) figures.set(chart.key, newChart(chart.key));
  return figures.get(chart.key).show(chart);
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const turnText = (turn) => (turn?.role ? `${turn.role}: ${asText(turn.content ?? "")}` : asText(turn));
const promptText = (prompt) => (Array.isArray(prompt) ? prompt.map(turnText).join("\n") : asText(prompt));

// An episode's contexts, with the trained tokens marked.
const transcript = (contexts) =>
  contexts.flatMap((stretches, index) => [
    ...(index ? [html("small", {}, "The history forks here.")] : []),
    ...stretches.map(([text, trained]) => (trained ? html("mark", {}, text) : text)),
  ]);

function toolList(tools) {
  const names = tools.map((tool) => (tool.function ?? tool).name).join(", ");
  return html("details", {}, html("summary", {}, `Tools: ${names}`), html("pre", {}, JSON.stringify(tools, null, 1)));
}

// The expected answer, and whatever the rewards said beside their scores.
const reasons = (sample) => [
  ...("answer" in sample ? [["Expected", sample.answer]] : []),
  ...Object.values(sample.reward_details ?? {}).flatMap(Object.entries),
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
  const { samples, logged } = chosenRun();
  const found = samples.filter((sample) => (step === "all" || stepLabel(sample) === step) && within(sample) && mentions(sample));
  const sign = { group: 0, high: -1, low: 1 }[order];
  if (sign) found.sort((a, b) => (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward));
  const thinned = logged > samples.length ? ` The page holds ${samples.length} of the ${logged} in samples.jsonl.` : "";
  byId("count").textContent = `${found.length} samples.${thinned}`;
  byId("samples").replaceChildren(...found.slice(0, limit).map(card));
  byId("further").hidden = found.length <= limit;
  byId("further").onclick = () => showSamples(limit + 4 * PAGE);
}

// A held-out prompt's first and last answers. Those whose reward rose most are listed first.
const heldOutSamples = () => chosenRun().samples.filter((sample) => sample.split === "eval");
let comparedStep;
function showComparison() {
  const heldOut = heldOutSamples();
  comparedStep = heldOut.at(-1)?.step;
  byId("newer").style.visibility = "hidden";
  const byRow = new Map();
  for (const sample of heldOut) byRow.set(sample.row, [byRow.get(sample.row)?.[0] ?? sample, sample]);
  const gain = ([first, last]) => last.reward - first.reward;
  const pairs = [...byRow.values()].filter(([first, last]) => first.step !== last.step).sort((a, b) => gain(b) - gain(a));
  const label = (pair) => `${gain(pair) > 0 ? "+" : ""}${short(gain(pair))}  ${promptText(pair[0].prompt).slice(-90)}`;
  byId("comparison").hidden = !pairs.length;
  byId("compared").textContent = data.runs.length > 1 ? `This is ${chosenRun().name}. Choose another under Samples.` : "";
  byId("prompt").replaceChildren(...pairs.map((pair) => html("option", {}, label(pair))));
  byId("prompt").onchange = () => byId("pair").replaceChildren(...(pairs[byId("prompt").selectedIndex] ?? []).map(card));
  byId("prompt").onchange();
}

function showTable({ id, title, head, rows }) {
  const word = (text) => (/^\(?-?\d[\d.e+-]*\)?,?$/.test(text) ? html("span", { class: "number" }, text) : text);
  const cell = (text, column) => {
    const run = id === "results" && !column && data.runs.find(({ name }) => name === text);
    return html("td", { "data-label": head[column] }, html("span", {}, run ? swatch(run.experiment) : "", ...text.split(/( )/).map(word)));
  };
  byId(id).hidden = !rows.length;
  redraw(byId(id), rows, () => [
    html("caption", {}, title),
    html("thead", {}, html("tr", {}, ...head.map((text) => html("th", {}, text)))),
    html("tbody", {}, ...rows.map((row) => html("tr", {}, ...row.map(cell)))),
  ]);
}

// A killed run cannot rewrite its page, so the page goes by the clock.
function showEndings() {
  const lines = data.runs.map(({ name, state, step, time, ending }) => {
    const when = time ? ` Last written ${new Date(1000 * time).toLocaleString()}.` : "";
    if (state !== "running" || !data.stale_after_s) return [ending + when, ["diverged", "failed", "killed"].includes(state)];
    if (Date.now() / 1000 - time < data.stale_after_s) return [`${name} is still going, after step ${step}.${when}`, false];
    const causes = "It was killed or is waiting, or this page is a copy. `areno report` can tell.";
    return [`There is no news of ${name} since step ${step}.${when} ${causes}`, true];
  });
  redraw(byId("endings"), lines, () => lines.map(([text, isBad]) => html("p", { class: isBad ? "bad" : "" }, text)));
}

function showSteps() {
  const known = new Map([...byId("step").options].map((option) => [option.value, option]));
  const labels = [...new Set(chosenRun().samples.map(stepLabel))].sort((a, b) => parseInt(a) - parseInt(b));
  arrange(byId("step"), ["all", ...labels].map((label) => known.get(label) ?? html("option", {}, label)));
}

function showRun() {
  showComparison();
  showSteps();
  byId("step").selectedIndex = byId("step").length - 1;
  showSamples();
}

function showFigures() {
  showEndings();
  redraw(byId("legend"), data.experiments, () =>
    data.experiments.map(({ label, settings }, index) => {
      const lines = Object.entries(settings).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
      return html("details", {}, html("summary", {}, swatch(index), label), html("pre", {}, lines.join("\n")));
    }),
  );
  redraw(byId("findings"), data.findings, () => data.findings.map((text) => html("li", {}, text)));
  data.tables.forEach(showTable);
  const charts = data.charts.filter(({ curves }) => curves.some(({ points, broken }) => points.length + broken.length));
  arrange(byId("charts"), charts.filter(({ main }) => main).map(showChart));
  arrange(byId("more"), charts.filter(({ main }) => !main).map(showChart));
  byId("browser").hidden = !data.runs.some((run) => run.samples.length);
}

// Takes in a live run's newer data. The samples on the screen stay until the reader asks for others.
function update(next) {
  const [had, chosen] = [chosenRun().samples, byId("step").value];
  const { samples } = next.runs[0];
  if (!samples.some((sample) => stepLabel(sample) === chosen)) {
    next.runs[0].samples = [...samples, ...had.filter((sample) => stepLabel(sample) === chosen)].sort((a, b) => a.step - b.step);
  }
  data = next;
  showFigures();
  if (!had.length) return showRun();
  showSteps();
  if (byId("comparison").hidden) showComparison();
  else if (heldOutSamples().at(-1)?.step !== comparedStep) byId("newer").style.visibility = "visible";
}

// Scrolls by as much as `change` moves what the reader is at: the focus, or else the top of the view.
function holdingStill(change) {
  const top = (node) => node.getBoundingClientRect().top;
  const inView = (node) => node !== document.body && node.getBoundingClientRect().bottom > 0 && top(node) < innerHeight;
  const anchor = [document.activeElement, ...document.querySelectorAll("h1, table, figure, section")].find(inView) ?? document.body;
  const before = top(anchor);
  change();
  if (anchor.isConnected) scrollBy(0, top(anchor) - before);
}

// A page opened from a disk may not fetch files. It may load itself again in a hidden frame, though,
// and that copy hands its data over. The key keeps the data from any other page that frames this one.
function follow() {
  let frame, last;
  addEventListener("message", (event) => {
    if (!frame || event.source !== frame.contentWindow) return;
    if (event.data !== last) holdingStill(() => update(JSON.parse((last = event.data))));
  });
  setInterval(() => {
    showEndings();
    frame?.remove();
    if (!data.stale_after_s) return;
    frame = html("iframe", { hidden: "", name: data.key, src: `?${Date.now()}` });
    document.body.append(frame);
  }, 5000);
}

if (window.name === data.key && parent !== window) {
  parent.postMessage(byId("data").textContent, "*");
} else {
  byId("run").append(...data.runs.map((run) => html("option", {}, run.name)));
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("filters").oninput = (event) => (event.target.id === "run" ? showRun() : showSamples());
  byId("newer").onclick = showComparison;
  showFigures();
  showRun();
  if (data.stale_after_s) follow();
}
