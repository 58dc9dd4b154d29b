// Renders report.html from the JSON document that html.rs embeds in the page.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { metrics, classes } = data;
const TITLES = {
  dice: "Dice", iou: "IoU", precision: "Precision", recall: "Recall", predicted_ml: "Predicted",
  truth_ml: "Ground truth", hd: "Hausdorff", hd95: "HD95", assd: "ASSD", nsd: "NSD",
};

// String children are inserted as text, never as markup.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const parseScore = (encoded) => (encoded === "inf" ? Infinity : encoded ?? NaN);
const formatTitle = (metric) => TITLES[metric.name] + (metric.unit && `, ${metric.unit}`);
const createSwatch = (color) => html("span", { class: "swatch", style: color ? `background: rgb(${color})` : "" });

function formatScore(encoded, metric) {
  const value = parseScore(encoded);
  if (Number.isNaN(value)) return "–";
  return value === Infinity ? "∞" : value.toFixed(metric.unit ? 2 : 4);
}

const formatInterval = ({ interval }, metric) =>
  interval[0] === null ? "" : interval.map((end) => formatScore(end, metric)).join(" to ");

// Indexed by metric and case: the mean of the foreground classes, then the value of each class.
const compressedValues = new Blob([Uint8Array.from(atob(data.values), (character) => character.charCodeAt(0))]);
const values = await new Response(compressedValues.stream().pipeThrough(new DecompressionStream("gzip"))).json();

// Each column has a `title`, a `cell(row)` function and, if it is sortable, a `key(row)` function.
// `order` holds the sort column and direction, and persists between calls.
function renderTable(element, columns, rows, order, limit = Infinity) {
  const key = columns[order.column]?.key;
  const isMissing = (row) => Number(Number.isNaN(key(row)));
  const collator = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
  const sorted = key ? rows.toSorted((a, b) => isMissing(a) - isMissing(b) || order.sign * compare(key(a), key(b))) : rows;
  const getCellAttributes = (column) => (column.isText ? { class: "text" } : {});
  const head = columns.map((column, index) => {
    if (!column.key) return html("th", getCellAttributes(column), column.title);
    const button = html("button", {}, column.title);
    button.onclick = () => {
      Object.assign(order, { column: index, sign: order.column === index ? -order.sign : 1 });
      renderTable(element, columns, rows, order, limit);
      element.rows[0].cells[index].firstChild.focus();
    };
    const state = order.column === index && { "aria-sort": order.sign > 0 ? "ascending" : "descending" };
    return html("th", { ...getCellAttributes(column), ...state }, button);
  });
  const body = html("tbody", {});
  for (const row of sorted.slice(0, limit)) {
    body.append(html("tr", {}, ...columns.map((column) => html("td", getCellAttributes(column), ...[column.cell(row)].flat()))));
  }
  element.replaceChildren(html("thead", {}, html("tr", {}, ...head)), body);
}

const createCountColumn = (title, key) => ({ title, key, cell: (row) => String(key(row)) });

function showMeans() {
  const createCard = (title, value, ...lines) =>
    html("div", {}, title, html("b", {}, value), ...lines.map((line) => html("small", { class: "muted" }, line)));
  for (const metric of metrics.filter((metric) => metric.unit !== "ml")) {
    const { summary } = metric;
    const foregroundLines = summary.foreground.mean === summary.mean ? [] : [`${formatScore(summary.foreground.mean, metric)} without label 0`];
    byId("means").append(createCard(formatTitle(metric), formatScore(summary.mean, metric), formatInterval(summary, metric), ...foregroundLines));
  }
  for (const [name, title] of data.pooled ? [["miou", "mIoU"], ["accuracy", "Accuracy"], ["kappa", "Kappa"]] : []) {
    byId("means").append(createCard(title, formatScore(data.pooled[name], {}), "pooled, including label 0"));
  }
  const count = data.cases.length;
  byId("heading").append(`${count} case${count === 1 ? "" : "s"}; ${data.heading}`);
  if (data.model) byId("model").append(`Model: ${data.model.name} (${data.model.fingerprint.slice(0, 8)}). Recipe: ${data.model.recipe}`);
  byId("notes").append(...data.notes.map((note) => html("p", { class: "warning" }, note)));
  if (data.unscored.length) {
    const items = data.unscored.map((message) => html("li", {}, message));
    byId("notes").append(html("details", {}, html("summary", {}, "Cases that could not be scored"), html("ul", {}, ...items)));
  }
}

const PLOT_WIDTH = 380;
const TICKS = [0, 1, 2, 3, 4];

function drawBoxPlot(sorted, mean, axisMax) {
  const x = (value) => ((PLOT_WIDTH * value) / axisMax).toFixed(1);
  const quantile = (fraction) => {
    const rank = fraction * (sorted.length - 1);
    return sorted[Math.floor(rank)] + (rank % 1) * (sorted[Math.ceil(rank)] - sorted[Math.floor(rank)]);
  };
  const parts = [svg("path", { class: "grid", d: TICKS.map((tick) => `M${(tick * PLOT_WIDTH) / 4} -4v28`).join("") })];
  if (sorted.length) {
    const [min, q1, median, q3, max] = TICKS.map((tick) => x(quantile(tick / 4)));
    parts.push(svg("path", { class: "box", d: `M${min} 10H${q1}M${q3} 10H${max}M${q1} 3H${q3}V17H${q1}ZM${median} 3V17` }));
    const plottedCases = sorted.length <= 30 ? sorted : [];
    parts.push(...plottedCases.map((value) => svg("circle", { class: "case", cx: x(value), cy: 10, r: 2.5 })));
    if (mean <= axisMax) parts.push(svg("path", { class: "mean", d: `M${x(mean)} 6l4 4-4 4-4-4z` }));
  }
  return svg("svg", { width: PLOT_WIDTH, height: 20 }, ...parts);
}

const classOrder = {};

function showClasses(column) {
  const metric = metrics[column];
  const rows = classes.map((classInfo, index) => {
    const finite = Float64Array.from(values[column], (row) => parseScore(row[index + 1])).filter(Number.isFinite);
    return { ...classInfo, ...metric.summary.classes[index], index, sorted: Array.from(finite.sort()) };
  }).slice(data.first);
  const maxValue = rows.reduce((max, row) => Math.max(max, row.sorted.at(-1) ?? 0), 0) || 1;
  const power = 10 ** Math.floor(Math.log10(maxValue));
  const axisMax = metric.unit ? power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= maxValue) : 1;
  const createTickLabel = (tick) => svg("text", { x: (tick * PLOT_WIDTH) / 4, y: 14, "text-anchor": ["start", "middle", "end"][Math.ceil(tick / 3)] },
    String(Number(((tick * axisMax) / 4).toPrecision(3))));
  const createColumnIfNonzero = (title, key) => (rows.some(key) ? [createCountColumn(title, key)] : []);
  renderTable(byId("classes"), [
    { title: "Label", key: (row) => row.index, cell: (row) => row.labels.join("+") },
    { title: "Class", isText: true, key: (row) => row.name, cell: (row) => [createSwatch(data.colours[row.index]), row.name] },
    createCountColumn("Cases", (row) => row.cases),
    ...createColumnIfNonzero("Missed", (row) => row.missed),
    ...createColumnIfNonzero("Spurious", (row) => row.spurious),
    ...createColumnIfNonzero("Infinite", (row) => row.infinite),
    { title: "Mean", key: (row) => parseScore(row.mean), cell: (row) => formatScore(row.mean, metric) },
    { title: "95% CI", cell: (row) => html("span", { class: "muted" }, formatInterval(row, metric)) },
    { title: svg("svg", { width: PLOT_WIDTH, height: 18 }, ...TICKS.map(createTickLabel)), cell: (row) => drawBoxPlot(row.sorted, parseScore(row.mean), axisMax) },
  ], rows, classOrder);
  for (const [index, button] of [...byId("metrics").children].entries()) button.ariaPressed = index === column;
}

const PANEL_TITLES = ["Ground truth", "Prediction", "Errors"];

function showWorst() {
  byId("worst").hidden = !data.worst.length;
  const legend = ["false negative", "false positive", "wrong class"].flatMap((kind, index) => [createSwatch(data.faults[index]), kind]);
  byId("key").append("Each case is shown where it has the most misclassified voxels. Error colors:", ...legend);
  for (const [rank, { name, dice, classes: lowestClasses, pictures: figures, fault: imageError }] of data.worst.entries()) {
    const createFigure = ({ caption, source: dataUrl }) =>
      html("figure", {}, html("div", { class: "panel-titles" }, ...PANEL_TITLES.map((title) => html("span", {}, title))), html("img", { src: dataUrl, alt: `${name}, ${caption}` }), html("figcaption", { class: "muted" }, caption));
    const formatClassDice = ([index, classDice]) => [createSwatch(data.colours[index]), `${classes[index].name} ${formatScore(classDice, {})}`];
    const scores = html("p", { class: "muted" }, `Mean Dice ${formatScore(dice, {})}. Lowest classes:`, ...lowestClasses.flatMap(formatClassDice));
    const warning = imageError ? [html("p", { class: "warning" }, imageError)] : [];
    byId("worst").append(html("article", { id: `worst-${rank}` }, html("h3", {}, name), scores, ...warning, ...figures.map(createFigure)));
  }
}

const caseOrder = { column: 3, sign: metrics[0].unit ? -1 : 1 };
let caseLimit = 50;

function showCases() {
  const query = byId("find").value.toLowerCase();
  const rows = data.cases.map(([name, [missed, spurious]], index) => ({ name, missed, spurious, index }))
    .filter((row) => row.name.toLowerCase().includes(query));
  const createCaseLink = ({ name }) => {
    const rank = data.worst.findIndex((entry) => entry.name === name);
    return rank < 0 ? name : html("a", { href: `#worst-${rank}` }, name);
  };
  const createMetricColumn = (metric, column) => {
    const key = (row) => parseScore(values[column][row.index][byId("class").value]);
    return { title: formatTitle(metric), key, cell: (row) => formatScore(key(row), metric) };
  };
  renderTable(byId("cases"), [
    { title: "Case", isText: true, key: (row) => row.name, cell: createCaseLink },
    createCountColumn("Missed classes", (row) => row.missed),
    createCountColumn("Spurious classes", (row) => row.spurious),
    ...metrics.map(createMetricColumn),
  ], rows, caseOrder, caseLimit);
  byId("more").hidden = rows.length <= caseLimit;
  byId("more").textContent = `Show all ${rows.length} cases`;
}

for (const [column, metric] of metrics.entries()) {
  byId("metrics").appendChild(html("button", {}, formatTitle(metric))).onclick = () => showClasses(column);
}
const options = classes.map((classInfo, index) => html("option", { value: index + 1 }, classInfo.name));
byId("class").append(html("option", { value: 0 }, "mean of the foreground classes"), ...options.slice(data.first));
byId("class").onchange = byId("find").oninput = showCases;
byId("more").onclick = () => {
  caseLimit = Infinity;
  showCases();
};
showMeans();
showClasses(0);
showWorst();
showCases();
document.querySelector("main").hidden = false;
