// One function over all stacks: its callers, its callees, and its lines beside their source.
import { amount, byId, make, percent, place } from "./show.js";
import { focusOn, state } from "./state.js";
import { changeCell, functionRow, shiftOf, showTable, valueCell, withUnit } from "./tables.js";

const CALLS_SHOWN = 200;
const LINES_AROUND = 3;

// The lines of files: by name for those that were picked, and by path for what the server has.
const pickedSources = new Map();
const servedSources = new Map();
let redraw;

const lastPart = (file) => file.slice(file.lastIndexOf("/") + 1);
const linesOf = (text) => text.split(/\r\n|\r|\n/);

async function fetchSource(file) {
  servedSources.set(file, undefined);
  const response = await fetch(`api/source?${new URLSearchParams([...new URLSearchParams(location.search), ["file", file]])}`).catch(() => {});
  if (response?.status !== 200) return;
  servedSources.set(file, linesOf(await response.text()));
  redraw();
}

function sourceOf(file, isServed) {
  if (isServed && !servedSources.has(file)) fetchSource(file);
  return pickedSources.get(lastPart(file)) ?? servedSources.get(file);
}

const cellOf = (values, report) => (report.scale === null ? valueCell(values[0], report) : changeCell(shiftOf(values, report), report));

function drawLines(report, position, isServed) {
  const all = report.lines.filter(([owner]) => owner === position);
  const rows = [...Map.groupBy(all, ([, file]) => report.files[file])].flatMap(([file, lines]) => {
    const source = lines.some(([, , line]) => line) && sourceOf(file, isServed);
    const weighed = new Map(lines.map(([, , line, own, total]) => [line, [own, total]]));
    const around = (line) => Array.from({ length: 2 * LINES_AROUND + 1 }, (_, at) => line + at - LINES_AROUND).filter((each) => source?.[each - 1] !== undefined);
    const numbers = [...new Set([...weighed.keys()].flatMap((line) => [line, ...around(line)]))].sort((a, b) => a - b);
    return numbers.map((line) => {
      const text = source ? [make("small", {}, String(line)), source[line - 1] ?? ""] : [place(lastPart(file), line) || "no line is known"];
      const cells = weighed.get(line)?.map((values) => cellOf(values, report)) ?? [make("td"), make("td")];
      return make("tr", {}, make("td", { title: place(file, line) }, ...text), ...cells);
    });
  });
  const sign = report.scale === null ? "" : "Δ ";
  showTable(byId("lines"), ["Line", withUnit(`${sign}Self`, report), withUnit(`${sign}Total`, report)], rows);
}

// Tells whether it stands in place of the flame graph.
export function drawFocus(report, isServed) {
  const [name, home] = ["focus", "home"].map((key) => state().get(key) ?? "");
  const hadFocus = byId(name ? "graph" : "focus").contains(document.activeElement);
  [byId("focus").hidden, byId("graph").hidden] = [!name, Boolean(name)];
  if (hadFocus) byId(name ? "unfocus" : "flame").focus();
  if (!name) return false;
  const position = report.functions.findIndex((each) => each.name === name && each.home === home);
  const found = report.functions[position];
  const share = ([value]) => `${amount(value, report.valueType)} (${percent(value, report.totals[0])})`;
  byId("focused").replaceChildren(make("b", {}, name), "  ·  ", found ? [`total ${share(found.total)}`, `self ${share(found.own)}`, found.file].filter(Boolean).join("  ·  ") : "no sample here has it");
  for (const [id, title, own, other] of [["callers", "Callers", 1, 0], ["callees", "Callees", 0, 1]]) {
    const calls = report.calls.filter((call) => call[own] === position).slice(0, CALLS_SHOWN);
    const heads = [withUnit(title, report), report.scale === null ? "Total" : "Δ total"];
    showTable(byId(id), heads, calls.map((call) => functionRow(report.functions[call[other]], cellOf(call[2], report))), "of-functions");
  }
  drawLines(report, position, isServed);
  return true;
}

export function wireFocus(drawAgain) {
  redraw = drawAgain;
  byId("unfocus").onclick = () => focusOn();
  addEventListener("keydown", ({ key, target }) => key === "Escape" && (target === document.body || target.closest("#focus, #functions")) && focusOn());
  byId("source").onchange = async ({ target }) => {
    for (const file of target.files) pickedSources.set(file.name, linesOf(await file.text()));
    redraw();
  };
}
