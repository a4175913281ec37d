// Fetches the report that the URL asks for, and ties the controls to the URL.
import { drawFlame, wireFlame } from "./flame.js";
import { amount, byId, change, clock, make, percent, plain, typeName } from "./show.js";
import { SELECTORS, addFilter, serverQuery, state, update } from "./state.js";
import { drawBreakdowns, drawFunctions, drawWallTime } from "./tables.js";
import { drawTimeline, isDragging, wireTimeline } from "./timeline.js";

const REFRESH_MILLISECONDS = 3000;

const page = JSON.parse(byId("data").textContent);
const isServed = page.reports === null;
let shown;
let asked;
let pending;

function withNamedFields(report) {
  const functions = report.functions.map(([name, kind, file, own, total]) => ({ name, kind, file: report.files[file], own, total }));
  return { ...report, functions };
}

// An open list would close if its options were replaced.
function fill(select, values, chosen, label = (value) => value) {
  if (String([...select.options].map((option) => option.value)) !== String(values)) {
    select.replaceChildren(...values.map((value) => new Option(label(value), value)));
  }
  select.value = chosen;
}

function showSummary({ totals, samples, scale, valueType, isLevel, incomplete, namedPercent, problems }) {
  const counted = valueType === "samples/count" ? " samples" : isLevel ? " on average" : ` in ${plain(samples[0])} samples`;
  let text = amount(totals[0], valueType) + counted;
  if (scale !== null) {
    const scaled = scale === 1 ? "" : `, scaled by ${plain(scale)}`;
    text += `, against a baseline of ${amount(totals[1], valueType)}${scaled}: ${change(totals[0] - totals[1] * scale, valueType)}`;
  }
  byId("totals").textContent = text;
  const cut = incomplete.filter(([, value]) => value);
  const reasons = cut.map(([reason, value]) => `${reason} ${percent(value, totals[0])}`).join(", ");
  const sum = cut.reduce((all, [, value]) => all + value, 0);
  byId("incomplete").textContent = !totals[0] ? "" : sum ? `${percent(sum, totals[0])} in incomplete stacks: ${reasons}` : "No stack is marked incomplete";
  byId("named").textContent = namedPercent === null ? "" : `${namedPercent}% of frames named`;
  byId("problems").textContent = problems.join("\n");
}

function chipsOf(prefix) {
  const get = (name) => state().get(prefix + name);
  const chips = state().getAll(`${prefix}where`).map((condition, _, all) => [condition, { [`${prefix}where`]: all.filter((each) => each !== condition) }]);
  if (get("from") && get("to")) chips.push([`${clock(Number(get("from")))} to ${clock(Number(get("to")))}`, { [`${prefix}from`]: "", [`${prefix}to`]: "" }]);
  for (const name of ["seconds", "function", "trace"].filter(get)) {
    chips.push([name === "seconds" ? `last ${get(name)} s` : `${name} ${get(name)}`, { [prefix + name]: "" }]);
  }
  return chips.map(([text, changes]) => make("button", { className: prefix && "base", title: "Remove this filter", onclick: () => update(changes) }, `${text}  ✕`));
}

function showControls() {
  const now = state();
  for (const name of ["function", "trace", "search"]) byId(name).value = now.get(name) ?? "";
  byId("invert").checked = now.has("invert");
  if (!isServed) return;
  byId("range").value = now.has("from") ? "picked" : (now.get("seconds") ?? "");
  byId("compare").textContent = now.has("compare") ? "Stop comparing" : "Compare with this";
  byId("pprof").href = `debug/pprof/profile?${serverQuery()}`;
  byId("html").href = `profile.html?${serverQuery()}`;
  const chips = chipsOf("");
  if (now.has("compare")) {
    const base = chipsOf("base.");
    const onchange = ({ target }) => update({ normalize: target.checked ? "1" : "" });
    const normalize = make("label", {}, make("input", { type: "checkbox", checked: now.has("normalize"), onchange }), " Scale it to the same total");
    chips.push(make("label", {}, base.length ? "Baseline:" : "Baseline: everything"), ...base, normalize);
  }
  byId("chips").replaceChildren(...chips);
}

function say(text) {
  byId("notice").hidden = !text;
  byId("notice").textContent = text;
}

function draw() {
  fill(byId("type"), isServed ? shown.types : page.reports.map((report) => report.valueType), shown.valueType, typeName);
  fill(byId("by"), isServed ? shown.keys : [shown.breakdownKey], shown.breakdownKey);
  byId("keys").replaceChildren(...shown.keys.map((key) => new Option(`${key}=`)));
  showSummary(shown);
  drawTimeline(shown, isServed);
  drawFunctions(shown);
  drawBreakdowns(shown, isServed);
  drawWallTime(shown, isServed);
  drawFlame(shown);
}

async function load() {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  asked = serverQuery();
  try {
    const response = await fetch(`api/report?${asked}`, { signal });
    if (!response.ok) throw new Error(await response.text());
    shown = withNamedFields(await response.json());
    say(shown.notice);
    if (!isDragging()) draw();
  } catch (error) {
    if (signal.aborted) return;
    say(error instanceof TypeError ? "profcol does not answer. This is the last view that it gave." : error.message);
  }
  pending = undefined;
  document.body.classList.remove("is-loading");
}

function follow() {
  showControls();
  if (!isServed) {
    const report = page.reports.find((each) => each.valueType === state().get("type")) ?? page.reports[0];
    if (shown?.valueType !== report.valueType) shown = withNamedFields(report);
    say(shown.notice);
    draw();
  } else if (asked !== serverQuery()) {
    document.body.classList.add("is-loading");
    load();
  } else if (shown) {
    draw();
  }
}

function toggleComparison() {
  const isOn = state().has("compare");
  const base = SELECTORS.map((name) => [`base.${name}`, isOn ? "" : state().getAll(name)]);
  const cleared = isOn ? [] : SELECTORS.map((name) => [name, ""]);
  update({ ...Object.fromEntries([...base, ...cleared]), compare: isOn ? "" : "1", normalize: "" });
}

function wireControls() {
  for (const name of ["type", "function", "trace", "by"]) byId(name).onchange = ({ target }) => update({ [name]: target.value.trim() });
  byId("trace").onpaste = () => setTimeout(() => update({ trace: byId("trace").value.trim() }));
  byId("range").onchange = ({ target }) => update({ seconds: target.value, from: "", to: "" });
  byId("where").onkeydown = ({ key, target }) => {
    if (key !== "Enter" || !target.value) return;
    addFilter(target.value.trim());
    target.value = "";
  };
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("search").oninput = ({ target }) => update({ search: target.value }, { replaces: true });
  byId("invert").onchange = ({ target }) => update({ invert: target.checked ? "1" : "", zoom: "" });
  byId("compare").onclick = toggleComparison;
  byId("theme").onclick = () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input")) return;
    event.preventDefault();
    byId("search").focus();
  });
}

// Waits ten times as long as an answer took, so that an open page costs its server little.
async function keepFresh() {
  const started = performance.now();
  if (byId("follow").checked && !document.hidden && !pending && !isDragging()) await load();
  setTimeout(keepFresh, Math.max(REFRESH_MILLISECONDS, 10 * (performance.now() - started)));
}

byId("title").textContent = page.title;
if (page.title) document.title = `${page.title} - profcol`;
document.body.classList.toggle("standalone", !isServed);
document.body.classList.toggle("is-live", page.isLive);
wireControls();
wireFlame();
if (isServed) wireTimeline();
addEventListener("popstate", follow);
follow();
if (page.isLive) keepFresh();
