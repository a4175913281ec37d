// The table of functions, and the breakdowns by attribute.
import { amount, byId, change, family, make, percent, plain, swatch } from "./show.js";
import { addFilter, state, update } from "./state.js";

const FUNCTIONS_SHOWN = 200;

const valueCell = (value, { valueType, totals }) => make("td", {}, amount(value, valueType), " ", make("small", {}, percent(value, totals[0])));
const changeCell = (value, { valueType }) => make("td", { className: value > 0 ? "more" : value < 0 ? "less" : "" }, change(value, valueType));

function columnsOf(report) {
  const shift = (values) => values[0] - values[1] * report.scale;
  const name = { key: "name", title: "Function" };
  const own = { key: "self", title: "Self", value: (it) => it.own[0], cell: valueCell };
  if (report.scale === null) return [name, own, { key: "total", title: "Total", value: (it) => it.total[0], cell: valueCell }];
  return [
    name,
    { key: "self-change", title: "Δ self", value: (it) => shift(it.own), cell: changeCell },
    { key: "total-change", title: "Δ total", value: (it) => shift(it.total), cell: changeCell },
    own,
  ];
}

// Replacing a table must not take the keyboard's place away.
function replace(panel, table) {
  const focused = [...panel.querySelectorAll("button")].indexOf(document.activeElement);
  panel.replaceChildren(table);
  panel.querySelectorAll("button")[focused]?.focus();
}

export function drawFunctions(report) {
  const columns = columnsOf(report);
  const [key, isReversed] = (state().get("sort") ?? "").split(".");
  const sorted = columns.find((column) => column.key === key) ?? columns[1];
  const compare = sorted.value ? (a, b) => Math.abs(sorted.value(b)) - Math.abs(sorted.value(a)) : () => 0;
  const text = (state().get("search") ?? "").toLowerCase();
  const functions = report.functions.filter(({ name }) => name.toLowerCase().includes(text));
  functions.sort((a, b) => (isReversed ? -1 : 1) * (compare(a, b) || (a.name < b.name ? -1 : 1)));

  const heads = columns.map((column) => {
    const onclick = () => update({ sort: column === sorted && !isReversed ? `${column.key}.reversed` : column.key });
    const ariaSort = column !== sorted ? null : Boolean(isReversed) === Boolean(column.value) ? "ascending" : "descending";
    return make("th", { ariaSort }, make("button", { onclick }, column.title));
  });
  const rows = functions.slice(0, FUNCTIONS_SHOWN).map((callee) => {
    const onclick = () => update({ search: text === callee.name.toLowerCase() ? "" : callee.name });
    const button = make("button", { onclick, title: `${callee.name}\n${callee.file}` }, swatch(`var(--${family(callee)})`), callee.name);
    return make("tr", {}, make("td", {}, button), ...columns.slice(1).map((column) => column.cell(column.value(callee), report)));
  });
  if (functions.length > FUNCTIONS_SHOWN) rows.push(make("tr", {}, make("td", { colSpan: columns.length }, make("small", {}, "Search to find the others."))));
  replace(byId("functions"), make("table", {}, make("thead", {}, make("tr", {}, ...heads)), make("tbody", {}, ...rows)));
}

function breakdown(report, key, values, isServed) {
  const rows = values.map(([value, sum]) => {
    const onclick = ({ shiftKey }) => addFilter(`${key}${shiftKey ? "!" : ""}=${value}`);
    const title = isServed ? `${value}\nClick to keep only this, or Shift-click to leave it out.` : value;
    return make("tr", {}, make("td", {}, make("button", { onclick, title, disabled: !isServed }, value || "(none)")), valueCell(sum, report));
  });
  return make("tbody", {}, ...rows);
}

export function drawBreakdowns(report, isServed) {
  const { spans, keys, breakdownKey } = report;
  const head = make("thead", {}, make("tr", {}, make("th", {}, "Span"), make("th", {}, "Total")));
  byId("spans").hidden = !spans.some(([name]) => name);
  replace(byId("spans"), make("table", {}, head, breakdown(report, "span.name", spans, isServed)));
  byId("breakdown").hidden = (!isServed || keys.length === 1) && !report.breakdown.some(([value]) => value);
  replace(byId("values"), make("table", {}, breakdown(report, breakdownKey, report.breakdown, isServed)));
}

export function drawWallTime({ wallTime }, isServed) {
  const hasWaits = wallTime.some(({ waiting }) => waiting !== null);
  const columns = [["Wall time", "wall"], ["On a CPU", "onCpu"], ...(hasWaits ? [["Waiting", "waiting"], ["Suspended", "suspended"]] : [["Waiting or suspended", "suspended"]])];
  const rowOf = (times, whole) => {
    const isPart = times !== whole;
    const name = !isPart ? `${times.service}: ${times.name}` : times.name === whole.name ? `${times.name}, outside its children` : times.name;
    const key = isPart ? "span.name" : "span.root.name";
    const onclick = () => update({ where: [...state().getAll("where").filter((each) => !each.startsWith(`${key}=`)), `${key}=${times.name}`] });
    const button = make("button", { onclick, title: name, disabled: !isServed || Boolean(whole.parts && !isPart) }, name);
    const cells = columns.map(([, key]) => valueCell(times[key] / whole.spans, { valueType: "wall/nanoseconds", totals: [whole.wall / whole.spans] }));
    return make("tr", { className: isPart ? "part" : "" }, make("td", {}, button), make("td", {}, plain(times.spans)), ...cells);
  };
  const heads = ["Where the time of one span went, on average", "Spans", ...columns.map(([title]) => title)].map((title) => make("th", {}, title));
  const rows = wallTime.flatMap((whole) => [whole, ...(whole.parts ?? [])].map((times) => rowOf(times, whole)));
  byId("wall-time").hidden = !rows.length;
  replace(byId("wall-time"), make("table", {}, make("thead", {}, make("tr", {}, ...heads)), make("tbody", {}, ...rows)));
}
