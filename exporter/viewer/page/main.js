// Fetches the report that the URL asks for, and ties the controls to the URL.
import { showFilters, showSides, wireFilters } from "./filters.js";
import { drawFlame, wireFlame } from "./flame.js";
import { drawFocus, wireFocus } from "./function.js";
import { amount, byId, change, percent, plain, typeName } from "./show.js";
import { serverQuery, state, update } from "./state.js";
import { drawBreakdowns, drawFunctions, drawWallTime } from "./tables.js";
import { drawTimeline, wireTimeline } from "./timeline.js";

const REFRESH_MILLISECONDS = 3000;

const page = JSON.parse(byId("data").textContent);
const isServed = page.reports === null;
let shown;
let asked;
let pending;
let isPressed = false;
let isStale = false;

function withNamedFields(report) {
  const functions = report.functions.map(([name, kind, home, file, line, own, total], at) => {
    const [rank, cause, isNoise] = report.changes[at] ?? [];
    return { name, kind, home: report.files[home], file: report.files[file], line, own, total, rank, cause, isNoise };
  });
  return { ...report, functions, source: report };
}

// An open list would close if its options were replaced.
function fill(select, values, chosen, label = (value) => value) {
  if (String([...select.options].map((option) => option.value)) !== String(values)) {
    select.replaceChildren(...values.map((value) => new Option(label(value), value)));
  }
  if (chosen !== undefined && select.value !== chosen) select.value = chosen;
}

function showSummary({ totals, samples, scale, valueType, isLevel, functions, incomplete, namedPercent, problems }) {
  const counted = isLevel ? " on average" : samples === null || valueType === "samples/count" ? "" : ` in ${plain(samples)} samples`;
  let text = amount(totals[0], valueType) + counted;
  if (scale !== null) {
    const scaled = scale === 1 ? "" : `, scaled by ${plain(scale)}`;
    text += `, against a baseline of ${amount(totals[1], valueType)}${scaled}: ${change(totals[0] - totals[1] * scale, valueType)}`;
  }
  byId("totals").textContent = text;
  byId("noise").textContent = scale === null ? "" : functions.every(({ isNoise }) => isNoise[0]) ? "No function has changed beyond noise" : "≈ marks noise";
  const cut = incomplete.filter(([, value]) => value);
  const reasons = cut.map(([reason, value]) => `${reason} ${percent(value, totals[0])}`).join(", ");
  const sum = cut.reduce((all, [, value]) => all + value, 0);
  byId("incomplete").textContent = !totals[0] ? "" : sum ? `${percent(sum, totals[0])} in incomplete stacks: ${reasons}` : "No stack is marked incomplete";
  byId("named").textContent = namedPercent === null ? "" : `${namedPercent}% of frames named`;
  byId("problems").textContent = problems.join("\n");
}

function showControls() {
  const now = state();
  byId("search").value = now.get("search") ?? "";
  byId("invert").checked = now.has("invert");
  if (!isServed) return;
  byId("frames").checked = now.get("frames") === "all";
  showFilters();
}

function say(text) {
  byId("notice").hidden = !text;
  byId("notice").textContent = text;
}

// An element that is replaced between the press and the release gets no click.
function draw() {
  isStale = isPressed;
  if (isStale) return;
  const { types, valueType, keys, breakdowns } = shown;
  const breakdown = breakdowns.find(([key]) => key === state().get("by")) ?? breakdowns[0];
  fill(byId("type"), isServed ? types : [...new Set(page.reports.map((report) => report.valueType))], valueType, typeName);
  fill(byId("by"), isServed ? keys : breakdowns.map(([key]) => key), breakdown[0]);
  fill(byId("keys"), keys.map((key) => `${key}=`));
  byId("frames").checked = shown.showsAllFrames;
  byId("frames-label").hidden = !shown.hasFolded && !shown.showsAllFrames;
  // The type is named, since the default can change while the page shows another.
  const query = new URLSearchParams(asked);
  query.set("type", valueType);
  byId("pprof").href = `debug/pprof/profile?${query}`;
  byId("html").href = `profile.html?${query}`;
  showSides(shown, isServed);
  showSummary(shown);
  drawTimeline(shown, isServed);
  drawFunctions(shown);
  drawBreakdowns(shown, breakdown, isServed);
  drawWallTime(shown, isServed);
  if (!drawFocus(shown, isServed)) drawFlame(shown);
  document.body.classList.remove("is-loading");
}

async function load() {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  const isRefresh = asked === serverQuery();
  asked = serverQuery();
  try {
    const response = await fetch(`api/report?${asked}`, { signal });
    if (!response.ok) throw new Error(await response.text());
    shown = withNamedFields(await response.json());
    say(shown.notice ?? (state().has("compare") && shown.sides.length === 1 ? "Now pick the baseline: drag on the timeline, or give the attribute in which it differs." : ""));
    document.body.classList.remove("is-refused");
    draw();
  } catch (error) {
    if (signal.aborted) return;
    const isOldView = isRefresh && error instanceof TypeError && !document.body.matches(".is-refused");
    say(error instanceof TypeError ? `profcol does not answer.${isOldView ? " This is the last view that it gave." : ""}` : error.message);
    document.body.classList.toggle("is-refused", !isOldView);
    document.body.classList.remove("is-loading");
  }
  pending = undefined;
}

function follow() {
  showControls();
  if (!isServed) {
    const ofType = page.reports.filter((each) => each.valueType === (state().get("type") ?? page.reports[0].valueType));
    const frames = state().get("frames");
    const report = ofType.find((each) => frames && each.showsAllFrames === (frames === "all")) ?? ofType[0] ?? page.reports[0];
    if (shown?.source !== report) shown = withNamedFields(report);
    say(shown.notice);
    draw();
  } else if (asked !== serverQuery()) {
    document.body.classList.add("is-loading");
    load();
  } else if (shown && !pending) {
    draw();
  }
}

// A sandboxed frame has no storage.
function keptTheme(theme) {
  try {
    if (theme) localStorage.setItem("theme", theme);
    return localStorage.getItem("theme") ?? "";
  } catch {
    return theme ?? "";
  }
}

function wireControls() {
  for (const name of ["type", "by"]) byId(name).onchange = ({ target }) => update({ [name]: target.value });
  byId("search").oninput = ({ target }) => update({ search: target.value }, { replaces: true });
  byId("invert").onchange = ({ target }) => update({ invert: target.checked ? "1" : "", zoom: "" });
  byId("frames").onchange = ({ target }) => update({ frames: target.checked ? "all" : "language", zoom: "" });
  const { style } = document.documentElement;
  style.colorScheme = keptTheme();
  byId("theme").onclick = () => {
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = keptTheme(isDark ? "light" : "dark");
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input")) return;
    event.preventDefault();
    byId("search").focus();
  });
  // A list that opens takes the release for itself.
  addEventListener("pointerdown", ({ button, target }) => (isPressed = button === 0 && !target.closest("select")), true);
  const release = () => {
    isPressed = false;
    setTimeout(() => isStale && draw());
  };
  for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, release);
}

// Waits ten times as long as an answer took, so that an open page costs its server little.
async function keepFresh() {
  const started = performance.now();
  if (byId("follow").checked && !document.hidden && !pending && !isPressed) await load();
  setTimeout(keepFresh, Math.max(REFRESH_MILLISECONDS, 10 * (performance.now() - started)));
}

byId("title").textContent = page.title;
if (page.title) document.title = `${page.title} - profcol`;
document.body.classList.toggle("standalone", !isServed);
document.body.classList.toggle("is-live", page.isLive);
wireControls();
wireFlame();
wireFocus(() => draw());
if (isServed) wireFilters();
if (isServed) wireTimeline();
addEventListener("popstate", follow);
follow();
if (page.isLive) keepFresh();
