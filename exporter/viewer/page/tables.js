// The table of functions, and the breakdowns by attribute.
import { byId, change, countedIn, family, make, number, path, percent, place, plain, replace, swatch } from "./show.js";
import { addFilter, focusOn, keyOf, state, update } from "./state.js";

const FUNCTIONS_SHOWN = 200;
const CAUSE_HELP = "The change of a function's own time, with the JDK's under it. One that is new or gone counts with all that it calls. What is furthest beyond noise comes first.";

export const valueCell = (value, { valueType, totals }) => make("td", {}, number(value, valueType), " ", make("small", {}, percent(value, totals[0])));
export const shiftOf = (values, { scale }) => values[0] - values[1] * scale;
export const withUnit = (title, { valueType }) => (countedIn(valueType) ? `${title}, ${countedIn(valueType)}` : title);

export function changeCell(value, { valueType }, isNoise) {
  const isMarked = isNoise && value !== 0;
  const className = `narrow ${isNoise || !value ? "noise" : value > 0 ? "more" : "less"}`;
  return make("td", { className, title: isMarked ? "Within noise" : "" }, (isMarked ? "≈ " : "") + change(value, valueType, number));
}

// Tab passes a table in one step, and the arrow keys move inside it.
export function showTable(panel, heads, rows, className = "") {
  const head = heads.length ? [make("thead", {}, make("tr", {}, ...heads.map((it) => (it instanceof Node ? it : make("th", {}, it)))))] : [];
  const body = make("tbody", {}, ...rows);
  const buttons = [...body.querySelectorAll("button:enabled")];
  for (const button of buttons.slice(1)) button.tabIndex = -1;
  body.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    buttons[buttons.indexOf(event.target) + step]?.focus();
  };
  replace(panel, make("table", { className }, ...head, body));
}

export function functionRow(callee, ...cells) {
  const button = make("button", { onclick: () => focusOn(callee), title: `${callee.name}\nClick for its callers, callees and lines.` }, swatch(`var(--${family(callee)})`), callee.name);
  button.dataset.name = `${callee.name}\n${callee.home}`;
  return make("tr", {}, make("td", {}, button), path("td", place(callee.file, callee.line)), ...cells);
}

function columnsOf(report) {
  const name = { key: "name", title: countedIn(report.valueType) ? `In ${countedIn(report.valueType)}` : "Function", compare: () => 0 };
  const byValue = (key, title, value) => ({ key, title, compare: (a, b) => Math.abs(value(b)) - Math.abs(value(a)), cell: (it) => valueCell(value(it), report) });
  if (report.scale === null) return [name, byValue("self", "Self", (it) => it.own[0]), byValue("total", "Total", (it) => it.total[0])];
  const byChange = (key, title, at, value) => {
    const compare = (a, b) => a.isNoise[at] - b.isNoise[at] || Math.abs(value(b)) - Math.abs(value(a));
    return { key, title, compare, className: "narrow", cell: (it) => changeCell(value(it), report, it.isNoise[at]) };
  };
  const cause = byChange("cause", "Δ cause", 0, (it) => it.cause);
  return [name, { ...cause, help: CAUSE_HELP, compare: (a, b) => a.rank - b.rank }, byChange("self-change", "Δ self", 1, (it) => shiftOf(it.own, report)), byChange("total-change", "Δ total", 2, (it) => shiftOf(it.total, report))];
}

export function drawFunctions(report) {
  const columns = columnsOf(report);
  const [key, isReversed] = (state().get("sort") ?? "").split(".");
  const sorted = columns.find((column) => column.key === key) ?? columns[1];
  const text = (state().get("search") ?? "").trim().toLowerCase();
  const functions = report.functions.filter(({ name }) => name.toLowerCase().includes(text));
  functions.sort((a, b) => (isReversed ? -1 : 1) * (sorted.compare(a, b) || (a.name < b.name ? -1 : 1)));

  const heads = columns.map((column) => {
    const onclick = () => update({ sort: column === sorted && !isReversed ? `${column.key}.reversed` : column.key });
    const ariaSort = column !== sorted ? null : Boolean(isReversed) === Boolean(column.cell) ? "ascending" : "descending";
    return make("th", { ariaSort, className: column.className ?? "" }, make("button", { onclick, title: column.help ?? column.title }, column.title));
  });
  const rows = functions.slice(0, FUNCTIONS_SHOWN).map((callee) => functionRow(callee, ...columns.slice(1).map((column) => column.cell(callee))));
  if (functions.length > FUNCTIONS_SHOWN) rows.push(make("tr", {}, make("td", {}, make("small", {}, "Search to find the others."))));
  showTable(byId("functions"), heads, rows, "of-functions");
}

function breakdown(report, key, values, isServed) {
  return values.map(([value, sum]) => {
    const onclick = ({ shiftKey }) => addFilter(`${key}${shiftKey ? "!" : ""}=${value}`);
    const title = isServed ? `${value}\nClick to keep only this, or Shift-click to leave it out.` : value;
    return make("tr", {}, make("td", {}, make("button", { onclick, title, disabled: !isServed }, value || "(none)")), valueCell(sum, report));
  });
}

export function drawBreakdowns(report, [key, values], isServed) {
  byId("spans").hidden = !report.spans.some(([name]) => name);
  showTable(byId("spans"), ["Span", withUnit("Total", report)], breakdown(report, "span.name", report.spans, isServed));
  byId("breakdown").hidden = byId("by").length === 1 && !values.some(([value]) => value);
  byId("counted").textContent = countedIn(report.valueType) && `in ${countedIn(report.valueType)}`;
  showTable(byId("values"), [], breakdown(report, key, values, isServed));
}

export function drawWallTime({ wallTime }, isServed) {
  const hasWaits = wallTime.some(({ waiting }) => waiting !== null);
  const columns = [["Wall time", "wall"], ["On a CPU", "onCpu"], ...(hasWaits ? [["Waiting", "waiting"], ["Suspended", "suspended"]] : [["Waiting or suspended", "suspended"]])];
  const rowOf = (times, whole) => {
    const isPart = times !== whole;
    const name = !isPart ? `${times.service}: ${times.name}` : times.name === whole.name ? `${times.name}, outside its children` : times.name;
    const key = isPart ? "span.name" : "span.root.name";
    const onclick = () => update({ where: [...state().getAll("where").filter((each) => keyOf(each) !== key), `${key}=${times.name}`] });
    const button = make("button", { onclick, title: name, disabled: !isServed || Boolean(whole.parts && !isPart) }, name);
    const cells = columns.map(([, key]) => valueCell(times[key] / whole.spans, { valueType: "wall/nanoseconds", totals: [whole.wall / whole.spans] }));
    return make("tr", { className: isPart ? "part" : "" }, make("td", {}, button), make("td", {}, plain(times.spans)), ...cells);
  };
  const heads = ["Where the time of one span went, on average", "Spans", ...columns.map(([title]) => title)];
  const rows = wallTime.flatMap((whole) => [whole, ...(whole.parts ?? [])].map((times) => rowOf(times, whole)));
  byId("wall-time").hidden = !rows.length;
  showTable(byId("wall-time"), heads, rows);
}
