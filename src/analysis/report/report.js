// Draws the report from the JSON that report.cpp embeds. Every string from it goes into a text node, never into markup.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const rows = report.rows;
const byId = (id) => document.getElementById(id);
const KINDS = {
  int4: "4-bit weights", int8: "INT8", fp8: "FP8", int16: "16-bit activations",
  float: "Float", conversion: "Conversion", fallback: "ONNX Runtime",
};
const NO_ERROR_DB = 999;

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
function show(id, children) {
  byId(id).replaceChildren();
  fill(byId(id), {}, children);
}

const largest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
const decibels = (value) => (value >= NO_ERROR_DB ? "no error" : `${value.toFixed(1)} dB`);
const percent = (value) => `${(100 * value).toFixed(value > 0 && value < 0.001 ? 4 : 1)}%`;
const short = (value) => String(Number(value.toPrecision(3)));
const inMicroseconds = largest(rows.map((row) => row.ms)) < 0.1;
const milliseconds = (value) => (inMicroseconds ? `${(1000 * value).toFixed(1)} µs` : `${value.toFixed(3)} ms`);
const has = (key) => rows.some((row) => row[key] !== undefined);

rows.forEach((row, number) => {
  const inputs = row.tensors.map((tensor) => report.tensors[tensor]);
  const sqnrs = inputs.map((tensor) => tensor.sqnr).filter((sqnr) => sqnr !== undefined);
  Object.assign(row, { number, inputs, operators: row.ops.join(" + "), precision: KINDS[row.kind] });
  if (row.sources.length === 0 && rows[number - 1]?.kind === "conversion") row.sources.push(number - 1);
  if (sqnrs.length > 0) row.input = Math.min(...sqnrs);
  if (inputs.length > 0) row.clipped = largest(inputs.map((tensor) => tensor.clipped));
});

// The best measure of error that the job could afford.
const noise = (sqnr) => (sqnr === undefined ? 0 : 10 ** (-sqnr / 10));
const errorTrack = has("share")
  ? { title: "Output error", key: "share", format: percent, height: (row) => row.share ?? 0 }
  : has("own")
    ? { title: "Own error", key: "own", format: decibels, height: (row) => noise(row.own) }
    : { title: "Input error", key: "input", format: decibels, height: (row) => noise(row.input) };
const timeTrack = { title: "Time", key: "ms", format: milliseconds, height: (row) => row.ms ?? 0 };
const tallest = (track) => rows.reduce((best, row) => (track.height(row) > track.height(best) ? row : best), rows[0]);

function drawVerdict() {
  document.title = `${report.model} · Octile report`;
  show("subject", [`Octile report · ${report.source} → ${report.model} · target ${report.target} · ${report.samples} samples`]);
  fill(byId("headline"), { class: `dot ${report.grade}` }, [report.headline]);
  show("figures", report.figures.map(({ title, value, detail }) =>
    html("div", { class: "card" }, html("p", { class: "quiet" }, title), html("strong", {}, value), html("p", { class: "quiet" }, detail))));
  show("messages", [
    report.goals.map((text) => html("p", { class: report.grade }, text)),
    report.warnings.map((text) => html("p", { class: report.grade === "bad" ? "bad" : "check" }, text)),
  ]);
  show("steps", report.steps.map(({ text, command }) => html("li", {}, `${text} `, command ? html("code", {}, command.trim()) : "")));
  show("notes", report.notes.map((text) => html("li", {}, text)));
  show("method", [
    report.device
      ? `Times are of each kernel in a few runs of one sample on ${report.device}. Nodes that run together in ONNX Runtime have none of their own. `
      : "The layers are those of Octile's engine. The target's runtime has its own, so there are no times. ",
    report.errorSamples > 0
      ? `Errors were measured on ${report.errorSamples} samples; octile analyze uses more. Own: the layer alone is quantized. Total: with all that it inherits.`
      : "Input SQNR is what a layer's grid does to the calibration values. octile analyze measures the layers themselves.",
  ]);
}

// The graph lies on one line, with an arc for each edge that skips a layer. Error and time stand under each node.
const GRAPH_HEIGHT = 64;
const BAR_HEIGHT = 68;
const tracks = { pitch: 0, cursor: null };

function edgePath(source, target, x, y) {
  const onlyConversions = rows.slice(source + 1, target).every((row) => row.kind === "conversion");
  if (onlyConversions) return `M${x(source)} ${y}H${x(target)}`;
  const rise = Math.min(14 + 13 * Math.sqrt(target - source), (y - 2) / 0.75);
  return `M${x(source)} ${y}C${x(source)} ${y - rise} ${x(target)} ${y - rise} ${x(target)} ${y}`;
}

function drawBars(track, floor, x, tone) {
  const top = track.height(tallest(track));
  const width = Math.min(0.7 * tracks.pitch, 28);
  return rows.filter((row) => track.height(row) > 0).map((row) => {
    const height = Math.max(((BAR_HEIGHT - 12) * track.height(row)) / top, 1);
    return svg("rect", { class: tone ?? row.kind, x: x(row.number) - width / 2, y: floor - height, width, height, rx: 1.5 });
  });
}

function drawTracks() {
  const pitch = (tracks.pitch = Math.max(byId("tracks").clientWidth / rows.length, 8));
  const x = (number) => (number + 0.5) * pitch;
  const [width, height, line] = [pitch * rows.length, GRAPH_HEIGHT + 2 * BAR_HEIGHT + 4, GRAPH_HEIGHT - 10];
  const floors = [GRAPH_HEIGHT + BAR_HEIGHT, GRAPH_HEIGHT + 2 * BAR_HEIGHT];
  const radius = Math.min(0.36 * pitch, 7);
  const tip = svg("title", {});
  tracks.cursor = svg("rect", { class: "band", width: pitch, height, rx: 4 });
  const picture = svg("svg", { width, height, role: "img", "aria-label": "Precision, error and time of each layer" },
    tip, tracks.cursor,
    svg("path", { class: "axis", d: floors.map((floor) => `M0 ${floor + 0.5}H${width}`).join("") }),
    svg("path", { d: rows.flatMap((row) => row.sources.map((source) => edgePath(source, row.number, x, line))).join("") }),
    rows.map((row) => svg("circle", { class: row.kind, cx: x(row.number), cy: line, r: row.kind === "conversion" ? 0.65 * radius : radius })),
    drawBars(errorTrack, floors[0], x, "error"), drawBars(timeTrack, floors[1], x));
  const rowAt = (event) => rows[Math.min(Math.floor((event.clientX - picture.getBoundingClientRect().left) / pitch), rows.length - 1)];
  picture.onclick = (event) => select(rowAt(event));
  picture.onmousemove = (event) => (tip.textContent = rowAt(event)?.name ?? "");
  show("tracks", [picture]);

  const label = (title, detail, size) => {
    const node = html("div", {}, html("b", {}, title), detail);
    node.style.height = `${size}px`;
    return node;
  };
  const peak = (track) => (track.height(tallest(track)) > 0 ? `worst ${track.format(tallest(track)[track.key])}` : "none");
  show("track-labels", [label("Graph", "", GRAPH_HEIGHT), [errorTrack, timeTrack].map((track) => label(track.title, peak(track), BAR_HEIGHT))]);
  show("legend", Object.entries(KINDS).filter(([kind]) => rows.some((row) => row.kind === kind))
    .map(([kind, title]) => html("span", { class: `dot ${kind}` }, title)));
}

// Counts are on a log scale, because the rare values in the tail decide a range.
function drawHistogram(tensor) {
  const caption = html("p", { class: "quiet" },
    `${tensor.type} from ${tensor.range.map(short).join(" to ")} (shaded), clipping ${percent(tensor.clipped)}: ${tensor.reason}`);
  const title = html("h3", {}, `Input ${tensor.name}`);
  if (!tensor.counts) return html("div", {}, title, caption);
  const [width, height, cells] = [540, 84, tensor.counts.length];
  const [low, high] = tensor.span;
  const x = (value) => (width * (value - low)) / (high - low);
  const [left, right] = tensor.range.map(x);
  const top = Math.log1p(largest(tensor.counts));
  const bars = tensor.counts.map((count, cell) => {
    const [centre, size] = [((cell + 0.5) * width) / cells, ((height - 6) * Math.log1p(count)) / top];
    const tone = centre < left || centre > right ? "error" : "int8";
    return svg("rect", { class: tone, x: (cell * width) / cells, y: height - size, width: width / cells - 1, height: size });
  });
  const text = (at, anchor, content) => svg("text", { x: at, y: height + 14, "text-anchor": anchor }, content);
  return html("div", {}, title,
    svg("svg", { viewBox: `0 0 ${width} ${height + 18}`, role: "img", "aria-label": "Histogram" },
      svg("rect", { class: "band", x: left, width: Math.max(right - left, 1), height }), bars,
      text(0, "start", short(low)), text(width / 2, "middle", "values other than zero, log scale"), text(width, "end", short(high))),
    caption);
}

function drawDetail(row) {
  const measured = row.own !== undefined;
  const facts = [
    ["Nodes", row.nodes.join(", ")],
    ["Kernel", row.kernel],
    ["Precision", `reads ${row.types[0] || "nothing"}, computes in ${row.types[1]}, writes ${row.types[2]}`],
    ["Time", row.ms !== undefined && `${milliseconds(row.ms)}, ${percent(row.ms / report.ms)} of the model's`],
    ["Why", row.reason],
    ["SQNR", measured && `${decibels(row.own)} on its own, ${decibels(row.total)} with what it inherits`],
    ["Effect", row.share !== undefined && `${percent(row.share)} of the outputs' error, mostly from ${row.cause}`],
    ["Outliers", measured && row.outliers.length > 0 && `channels ${row.outliers.join(", ")}`],
    ["For less error", row.remedy && html("code", {}, row.remedy)],
  ];
  show("facts", [html("h3", { class: `dot ${row.kind}` }, row.name),
    html("dl", {}, facts.filter(([, value]) => value).flatMap(([title, value]) => [html("dt", {}, title), html("dd", {}, value)]))]);
  show("histograms", row.inputs.slice(0, 3).map(drawHistogram));
}

let selected = null;
function select(row) {
  if (!row) return;
  selected?.line.classList.remove("selected");
  selected = row;
  row.line.classList.add("selected");
  const [view, left] = [byId("tracks"), row.number * tracks.pitch];
  tracks.cursor.setAttribute("x", left);
  if (left < view.scrollLeft || left + tracks.pitch > view.scrollLeft + view.clientWidth) view.scrollLeft = left - view.clientWidth / 2;
  drawDetail(row);
}

// `sign` is the direction of the first click, which puts the worst on top.
const columns = [
  { title: "#", key: "number", format: (number) => String(number + 1) },
  { title: "Layer", key: "name", show: (name) => (name.length > 40 ? `…${name.slice(-39)}` : name) },
  { title: "Operators", key: "operators" },
  { title: "Precision", key: "precision" },
  { title: "Time", key: "ms", format: milliseconds, sign: -1 },
  { title: "Output error", key: "share", format: percent, sign: -1 },
  { title: "Own SQNR", key: "own", format: decibels },
  { title: "Total SQNR", key: "total", format: decibels },
  { title: "Input SQNR", key: "input", format: decibels },
  { title: "Clipped", key: "clipped", format: percent, sign: -1 },
  { title: "Why", key: "reason" },
].filter((column) => has(column.key) && !(column.key === "input" && has("own")));

function sortBy(column) {
  const first = column.sign ?? 1;
  const order = (sign) => (sign > 0 ? "ascending" : "descending");
  const sign = column.head.getAttribute("aria-sort") === order(first) ? -first : first;
  for (const other of columns) other.head.removeAttribute("aria-sort");
  column.head.setAttribute("aria-sort", order(sign));
  const compare = (a, b) => {
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return sign * ((a > b) - (a < b));
  };
  show("rows", [[...rows].sort((a, b) => compare(a[column.key], b[column.key])).map((row) => row.line)]);
}

// A spreadsheet would run a name that starts like a formula, so such a name gets an apostrophe first.
function csv() {
  const cell = (value) => {
    if (typeof value !== "string") return value ?? "";
    return `"${(/^\s*[=+\-@]|^[\t\r\n]/.test(value) ? "'" : "") + value.replaceAll('"', '""')}"`;
  };
  const listed = columns.filter((column) => column.key !== "number");
  const lines = [listed.map((column) => column.title), ...rows.map((row) => listed.map((column) => row[column.key]))];
  return lines.map((line) => `${line.map(cell).join(",")}\r\n`).join("");
}

function drawTable() {
  const alignment = (column) => (column.format ? "number" : "");
  for (const column of columns) {
    column.head = html("th", { class: alignment(column) }, html("button", {}, column.title));
    column.head.onclick = () => sortBy(column);
  }
  for (const row of rows) {
    row.line = html("tr", {}, columns.map((column) => {
      const value = row[column.key];
      const text = value === undefined ? "" : (column.format ?? column.show ?? String)(value);
      return html("td", { class: column.key === "precision" ? `dot ${row.kind}` : alignment(column) }, text);
    }));
    row.line.onclick = () => {
      select(row);
      byId("detail").scrollIntoView({ block: "nearest", behavior: "smooth" });
    };
  }
  show("columns", [columns.map((column) => column.head)]);
  sortBy(columns[0]);
  byId("filter").oninput = ({ target }) => {
    const wanted = target.value.toLowerCase();
    for (const row of rows) row.line.hidden = !`${row.line.textContent} ${row.name} ${row.nodes}`.toLowerCase().includes(wanted);
  };
  byId("save").onclick = () => {
    const file = new Blob(["\ufeff", csv()], { type: "text/csv" });
    html("a", { href: URL.createObjectURL(file), download: `${report.model}.csv` }).click();
  };
}

drawVerdict();
if (rows.length > 0) {
  drawTable();
  drawTracks();
  select(tallest(errorTrack));
  byId("tracks").onkeydown = (event) => select(rows[selected.number + { ArrowLeft: -1, ArrowRight: 1 }[event.key]]);
  window.onresize = () => {
    drawTracks();
    select(selected);
  };
}
