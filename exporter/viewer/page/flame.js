// The flame graph: one element for each frame that is wide enough to see.
import { amount, byId, change, family, make, path, percent, place, swatch } from "./show.js";
import { focusOn, state, update } from "./state.js";

const ROW_PIXELS = 18;
const MIN_PIXELS = 2;
const PIXELS_PER_LETTER = 7;
const NUMBERS_PER_NODE = 7;
const FAMILY_NAMES = { native: "native", kernel: "kernel", python: "Python", java: "Java", javascript: "JavaScript", go: "Go", ruby: "Ruby", php: "PHP", perl: "Perl", luajit: "Lua", beam: "Erlang", dotnet: ".NET", jit: "JIT", cut: "incomplete" };

let graph;

function hashOf(seed, text) {
  let hash = seed;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 16777619);
  return hash >>> 0;
}

// A node's id depends on its path alone, so that a zoom outlives new samples.
function grow(report, numbers) {
  const scale = report.scale ?? 0;
  const root = { callee: { name: "all", kind: "", file: "" }, id: 1, depth: 0, own: 0, total: report.totals[0], base: report.totals[1] * scale, children: [] };
  const nodes = [root];
  const hashes = report.functions.map(({ name, home }) => hashOf(1, `${name}\n${home}`));
  for (let at = 0; at < numbers.length; at += NUMBERS_PER_NODE) {
    const [above, callee, file, line, own, total, base] = numbers.slice(at, at + NUMBERS_PER_NODE);
    const parent = nodes[above];
    const id = hashOf(hashes[callee], String(parent.id));
    const node = { parent, callee: report.functions[callee], file: report.files[file], line, own, total, base: base * scale, id, depth: parent.depth + 1, children: [] };
    parent.children.push(node);
    nodes.push(node);
  }
  for (const node of nodes) node.children.sort((a, b) => (a.callee.name === b.callee.name ? (a.callee.home < b.callee.home ? -1 : 1) : a.callee.name < b.callee.name ? -1 : 1));
  return nodes;
}

// In a comparison both sides count, so that code which is gone still shows.
const widthOf = (node) => Math.max(node.total, 0) + Math.max(node.base, 0);

function colourOf(node) {
  if (graph.report.scale !== null) {
    const shift = (node.total - node.base) / (widthOf(node) || 1);
    return `color-mix(in srgb, var(--${shift > 0 ? "grown" : "shrunk"}) ${Math.min(100, 150 * Math.abs(shift))}%, var(--plain))`;
  }
  if (!node.parent) return "var(--plain)";
  return `color-mix(in srgb, var(--${family(node.callee)}) ${75 + (hashOf(7, node.callee.name) % 26)}%, var(--paper))`;
}

function describe(node) {
  const { totals, valueType, scale } = graph.report;
  const share = (value) => `${amount(value, valueType)} (${percent(value, totals[0])})`;
  const parts = [`total ${share(node.total)}`];
  if (scale !== null) parts.push(`baseline ${amount(node.base, valueType)}`, `change ${change(node.total - node.base, valueType)}`);
  else if (!graph.isInverted) parts.push(`self ${share(node.own)}`);
  const source = place(node.file ?? "", node.line);
  byId("details").replaceChildren(make("div", { className: "heading" }, make("b", {}, node.callee.name), " ", path("span", source)), make("div", {}, parts.join("  ·  ")));
  return [node.callee.name, source, ...parts].filter(Boolean).join("\n");
}

// A sample counts once, however many of its frames match.
function search(text) {
  const { nodes, report, isPruned } = graph;
  for (const callee of report.functions) callee.isFound = text !== "" && callee.name.toLowerCase().includes(text);
  let sum = 0;
  for (const node of nodes.slice(1)) {
    if (node.callee.isFound && !node.parent.isCovered) sum += node.total;
    node.isCovered = node.callee.isFound || node.parent.isCovered;
  }
  byId("matched").textContent = text && `${isPruned ? "at least " : ""}${amount(sum, report.valueType)} (${percent(sum, report.totals[0])})`;
}

// The packages of Java and Go would leave no room for the function.
const label = (name, pixels) => (name.length * PIXELS_PER_LETTER > pixels ? name.replace(/^(?:[a-z]\w*\.)+(?=[A-Z][\w$]*\.)|^[\w./-]+\/(?=[\w-]+\.)/, "") : name);

function paint() {
  const flame = byId("flame");
  const { zoomed } = graph;
  const elements = document.createDocumentFragment();
  const pixels = flame.clientWidth;
  graph.rows = [];
  const add = (node, left, width, className) => {
    const element = make("div", { node, className: node.callee.isFound ? `${className} found` : className });
    element.style.cssText = `left:${100 * left}%;width:${100 * width}%;top:${node.depth * ROW_PIXELS}px;background:${colourOf(node)}`;
    if (width * pixels > 24) element.textContent = label(node.callee.name, width * pixels);
    (graph.rows[node.depth] ??= []).push(element);
    elements.append(element);
  };
  for (let node = zoomed.parent; node; node = node.parent) add(node, 0, 1, "above");
  const waiting = widthOf(zoomed) ? [[zoomed, 0]] : [];
  for (const [node, start] of waiting) {
    add(node, start, widthOf(node) / widthOf(zoomed), "");
    let left = start;
    for (const child of node.children) {
      const width = widthOf(child) / widthOf(zoomed);
      if (width * pixels < MIN_PIXELS) continue;
      waiting.push([child, left]);
      left += width;
    }
    // Left blank, many narrow callees would look like the function's own time.
    const narrow = start + (node.total - node.own) / widthOf(zoomed) - left;
    if (graph.report.scale === null && node.parent && narrow * pixels >= 4) {
      const rest = make("div", { className: "rest", title: "Frames too narrow to draw. The table lists them." }, "narrower frames");
      rest.style.cssText = `left:${100 * left}%;width:${100 * narrow}%;top:${(node.depth + 1) * ROW_PIXELS}px`;
      elements.append(rest);
    }
  }
  flame.style.height = `${(graph.rows.length + 1) * ROW_PIXELS}px`;
  flame.replaceChildren(elements);
  graph.cursor = graph.rows.flat().find((element) => element.node.id === graph.cursor?.node.id) ?? graph.rows[zoomed.depth]?.[0];
  graph.cursor?.classList.add("cursor");
}

function showColours(report) {
  const present = new Set(report.functions.map(family));
  const entries = report.scale === null ? Object.entries(FAMILY_NAMES).filter(([key]) => present.has(key)) : [["grown", "more than the baseline"], ["shrunk", "less"]];
  byId("colours").replaceChildren(...entries.map(([key, name]) => make("span", {}, swatch(`var(--${key})`), name)));
}

export function drawFlame(report) {
  const isInverted = state().has("invert");
  const flame = report.flames[Number(isInverted)];
  if (!flame) return;
  if (graph?.flame !== flame) {
    graph = { flame, report, isInverted, isPruned: flame.isPruned, nodes: grow(report, flame.nodes), cursor: graph?.cursor };
    showColours(report);
    const pruned = flame.isPruned ? " The narrowest frames are left out: filter by a function to see all of it." : "";
    if (!byId("flame").matches(":hover, :focus")) byId("details").replaceChildren(make("span", {}, `Point at a frame for its file and line, and click it to zoom.${pruned}`));
  }
  const zoom = Number(state().get("zoom"));
  graph.zoomed = graph.nodes.find((node) => node.id === zoom) ?? graph.nodes[0];
  byId("unzoom").hidden = byId("examine").hidden = !graph.zoomed.parent;
  search((state().get("search") ?? "").trim().toLowerCase());
  paint();
}

const zoomTo = (node) => update({ zoom: node?.parent ? String(node.id) : "" });

function neighbour({ node }, key) {
  const row = graph.rows[node.depth];
  const at = row.findIndex((element) => element.node === node);
  const below = (graph.rows[node.depth + 1] ?? []).filter((element) => element.node.parent === node);
  return {
    ArrowLeft: row[at - 1],
    ArrowRight: row[at + 1],
    ArrowUp: graph.rows[node.depth - 1]?.find((element) => element.node === node.parent),
    ArrowDown: below.sort((a, b) => widthOf(b.node) - widthOf(a.node))[0],
  }[key];
}

export function wireFlame() {
  const flame = byId("flame");
  flame.onmouseover = ({ target }) => target.node && (target.title = describe(target.node));
  flame.onclick = ({ target }) => target.node && zoomTo(target.node);
  byId("unzoom").onclick = () => zoomTo();
  byId("examine").onclick = () => focusOn(graph.zoomed.callee);
  flame.onfocus = () => graph?.cursor && flame.matches(":focus-visible") && describe(graph.cursor.node);
  flame.onkeydown = (event) => {
    if (!graph?.cursor) return;
    if (event.key === "Enter") zoomTo(graph.cursor.node);
    if (event.key === "Escape") zoomTo();
    if (event.key === "c" && !event.ctrlKey && !event.metaKey && graph.cursor.node.parent) focusOn(graph.cursor.node.callee);
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    graph.cursor.classList.remove("cursor");
    graph.cursor = neighbour(graph.cursor, event.key) ?? graph.cursor;
    graph.cursor.classList.add("cursor");
    graph.cursor.scrollIntoView({ block: "nearest" });
    describe(graph.cursor.node);
  };
  addEventListener("resize", () => graph && paint());
}
