// Draws the page from the data that report.py puts in it. Matrices arrive in thousandths.
// Tokens are the user's text, so they only ever enter the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const BLUE = [20, 82, 156];
const RED = [178, 24, 43];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function visible(token) {
  const codePoint = (character) => "U+" + character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return token.replaceAll(" ", "·").replace(/[\p{Cc}\p{Cf}\p{Z}]/gu, codePoint);
}

const source = data.source.tokens.map(visible);
const target = data.target.tokens.map(visible);
const decoderInput = data.decoderTokens.map(visible);
const range = (count) => [...Array(count).keys()];
const decimal = (thousandths) => (thousandths / 1000).toFixed(3);
const percent = (probability) => (probability < 0.0005 ? "<0.1" : (100 * probability).toFixed(1)) + "%";

// The tooltip

function explainOnPointing(node, explain, onLeave = () => {}) {
  const tooltip = byId("tooltip");
  const show = (event) => {
    tooltip.textContent = explain(event);
    tooltip.hidden = false;
    const above = event.clientY - tooltip.offsetHeight - 14; // where a finger does not cover it
    const rightmost = document.documentElement.clientWidth - tooltip.offsetWidth - 4;
    tooltip.style.left = Math.max(4, Math.min(event.clientX + 12, rightmost)) + "px";
    tooltip.style.top = (above < 0 ? event.clientY + 20 : above) + "px";
  };
  node.addEventListener("mousemove", show); // a tap sends this too
  node.addEventListener("mouseleave", () => {
    tooltip.hidden = true;
    onLeave();
  });
}

// Heatmaps

const largestIn = (matrix) => matrix.flat().reduce((largest, value) => Math.max(largest, Math.abs(value)), 1);

function paint(matrix, darkest = largestIn(matrix)) {
  const canvas = element("canvas");
  [canvas.height, canvas.width] = [matrix.length, matrix[0].length];
  const image = new ImageData(canvas.width, canvas.height);
  matrix.flat().forEach((value, cell) => {
    const strength = Math.min(1, Math.abs(value) / darkest);
    const colour = (value < 0 ? RED : BLUE).map((channel) => 255 + (channel - 255) * strength);
    image.data.set([...colour, 255], 4 * cell);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Without `columns` the cells are not square: they share the width that there is.
function heatmap(id, { matrix, rows, columns, describe, darkest }) {
  const labels = (className, texts) => element("div", className, ...texts.map((text) => element("div", "", text)));
  const [rowLabels, columnLabels] = [labels("rows", rows), labels("columns", columns ?? [])];
  const canvas = paint(matrix, darkest);
  const cells = element("div", columns ? "ruled" : "", canvas);
  const map = element("div", "heatmap", element("div", "corner"), columnLabels, rowLabels, cells);
  byId(id).replaceChildren(map);

  const room = map.clientWidth - rowLabels.offsetWidth - 1;
  const cell = columns ? Math.max(15, Math.min(30, Math.floor(room / canvas.width))) : 20;
  map.style.setProperty("--cell", cell + "px");
  canvas.style.height = cell * canvas.height + "px";
  canvas.style.width = (columns ? cell * canvas.width : Math.max(room, canvas.width)) + "px";

  const clear = () => map.querySelectorAll(".active").forEach((label) => label.classList.remove("active"));
  const index = (offset, length, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / length) * count)));
  const explain = (event) => {
    const row = index(event.offsetY, canvas.clientHeight, canvas.height);
    const column = index(event.offsetX, canvas.clientWidth, canvas.width);
    clear();
    rowLabels.children[row].classList.add("active");
    columnLabels.children[column]?.classList.add("active");
    return describe(row, column, matrix[row][column]);
  };
  explainOnPointing(canvas, explain, clear);
}

// The sections, in the page's order

function showHeader() {
  const { model } = data;
  if (data.targetWasGiven) byId("translation-name").textContent = "Given translation";
  byId("model").textContent =
    `${model.encoder_layers} + ${model.decoder_layers} layers, ${model.num_heads} heads, ` +
    `d_model ${model.d_model}, d_ff ${model.d_ff}, ${model.parameters.toLocaleString("en")} parameters`;
}

function showTokens(id, tokens, ids) {
  byId(id).append(...tokens.map((token, i) => element("li", "", element("bdi", "", token), element("small", "", ids[i]))));
}

function showPositions() {
  byId("sinusoids").hidden = data.model.learned_positions;
  byId("learned").hidden = !data.model.learned_positions;
  heatmap("positions", {
    matrix: data.positions,
    rows: source,
    describe: (row, column, value) => `position ${row}, dimension ${column}\n${decimal(value)}`,
  });
}

function showMask(id, matrix, rows, columns) {
  const describe = (row, column, value) => `${rows[row]} ${value ? "may" : "may not"} attend to ${columns[column]}`;
  heatmap(id, { matrix, rows, columns, describe, darkest: 1600 });
}

function showMasks() {
  const padded = data.paddingMask.map((_, column) => source[column] ?? "<pad>");
  showMask("padding-mask", source.map(() => data.paddingMask), source, padded);
  showMask("causal-mask", data.causalMask, decoderInput, decoderInput);
}

const DECODER_ROWS = "A row shows the token that the decoder reads, then the one that it predicts there.";
const KINDS = {
  encoder: { keys: source, note: "Each source token gathers from the whole source." },
  decoder: { keys: decoderInput, note: `Each target position gathers from those up to itself. ${DECODER_ROWS}` },
  cross: { keys: source, note: `Each target position gathers from the encoder's output. ${DECODER_ROWS}` },
};

function meanOf(heads) {
  const mean = (row, column) => heads.reduce((sum, head) => sum + head[row][column], 0) / heads.length;
  return heads[0].map((weights, row) => weights.map((_, column) => mean(row, column)));
}

function showAttention() {
  const [kind, layer, head] = ["kind", "layer", "head"].map((id) => byId(id).value);
  const heads = data.attention[kind][layer];
  const { keys, note } = KINDS[kind];
  const queries = kind === "encoder" ? source : decoderInput.map((token, step) => `${token} → ${target[step]}`);
  byId("kind-note").textContent = note;
  heatmap("attention", {
    matrix: head === "mean" ? meanOf(heads) : heads[head],
    rows: queries,
    columns: keys,
    describe: (row, column, value) => `query ${queries[row]}\nkey ${keys[column]}\nweight ${decimal(value)}`,
  });
  for (const button of byId("overview").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.value === `${layer} ${head}`);
  }
}

function thumbnail(matrix, layer, head) {
  const button = element("button", "", paint(matrix));
  button.value = `${layer} ${head}`;
  button.title = `Layer ${layer}, head ${head}`;
  button.addEventListener("click", () => {
    [byId("layer").value, byId("head").value] = [layer, head];
    showAttention();
  });
  return button;
}

// The two stacks may differ in depth, so each kind has its own list of layers.
function showKind() {
  const layers = data.attention[byId("kind").value];
  const heads = range(layers[0].length);
  const layer = Math.min(byId("layer").value || Infinity, layers.length - 1);
  byId("layer").replaceChildren(...layers.map((_, index) => new Option(index, index, false, index === layer)));
  byId("overview").style.gridTemplateColumns = `max-content repeat(${heads.length}, minmax(26px, 88px))`;
  byId("overview").replaceChildren(
    ...["head", ...heads].map((text) => element("div", "", text)),
    ...layers.flatMap((matrices, index) => [
      element("div", "", `layer ${index}`),
      ...matrices.map((matrix, head) => thumbnail(matrix, index, head)),
    ]),
  );
  showAttention();
}

function setUpAttention() {
  const heads = range(data.model.num_heads).map((head) => new Option(head, head));
  byId("head").append(...heads, new Option("mean of all", "mean"));
  byId("kind").addEventListener("change", showKind);
  byId("layer").addEventListener("change", showAttention);
  byId("head").addEventListener("change", showAttention);
  showKind();
}

function showPredictions() {
  data.predictions.forEach(({ probability, runners_up }, step) => {
    const bar = element("div", "bar");
    bar.style.width = 100 * probability + "%";
    const others = runners_up.map(([token, chance]) => {
      const className = chance > probability ? "runner-up likelier" : "runner-up";
      return element("span", className, element("bdi", "", visible(token)), element("small", "", percent(chance)));
    });
    const cells = [[target[step]], [percent(probability), bar], others].map((parts) => element("td", "", ...parts));
    byId("predictions").append(element("tr", "", ...cells));
  });
}

function svgElement(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function showAlignment() {
  const ROW_HEIGHT = 28; // as in report.css
  const tokens = { from: source.slice(0, data.alignment[0]?.length ?? 0), to: target.slice(0, data.alignment.length) };
  const height = ROW_HEIGHT * Math.max(tokens.from.length, tokens.to.length);
  const picture = svgElement("svg", { height, viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none" });

  // Each target token keeps its strongest link and any that is at least half as strong.
  const links = data.alignment.flatMap((weights, to) => {
    const weakest = Math.max(...weights) / 2;
    return weights.map((weight, from) => ({ from, to, weight })).filter(({ weight }) => weight >= weakest);
  });
  for (const link of links) {
    const [left, right] = [link.from, link.to].map((row) => (row + 0.5) * ROW_HEIGHT);
    const strength = link.weight / 1000;
    const style = { "stroke-width": 1 + 4 * strength, "stroke-opacity": Math.min(1, 0.1 + 1.2 * strength) };
    link.path = svgElement("path", { d: `M0 ${left} C50 ${left} 50 ${right} 100 ${right}`, ...style });
    picture.append(link.path);
  }

  const showOnly = (shown) => links.forEach((link) => link.path.classList.toggle("dimmed", !shown.includes(link)));
  const describe = ({ from, to, weight }) => `${source[from]} → ${target[to]}  ${decimal(weight)}`;
  const label = (side, token, row) => {
    const node = element("div", "", token);
    const explain = () => {
      const own = links.filter((link) => link[side] === row);
      showOnly(own);
      return own.map(describe).join("\n") || "no strong link";
    };
    explainOnPointing(node, explain, () => showOnly(links));
    return node;
  };
  const column = (side) => element("div", "", ...tokens[side].map((token, row) => label(side, token, row)));
  byId("alignment").append(column("from"), picture, column("to"));
}

document.body.classList.toggle("long", Math.max(source.length, target.length) > 24);
showHeader();
showTokens("source-tokens", source, data.source.ids);
showTokens("target-tokens", target, data.target.ids);
showPositions();
showMasks();
setUpAttention();
showPredictions();
showAlignment();

// Cells are sized for the page's width, which changes when a phone turns or a notebook's frame opens.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  showPositions();
  showMasks();
  showAttention();
});
addEventListener("scroll", () => (byId("tooltip").hidden = true));
