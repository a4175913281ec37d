// Stacked bars by service, on which a range is picked.
import { amount, byId, clock, make, plain, replace, swatch, unitOf } from "./show.js";
import { addFilter, pickedSide, prefixOf, state, update } from "./state.js";

const SERIES_COLOURS = ["#4e8fd9", "#f09a3e", "#55b06a", "#d9646b", "#9a7fd1", "#45b5bd", "#cdb53c", "#8d95a3"];

let times;
let dragStart;

const isDragging = () => dragStart !== undefined;

function mark(from, to, className) {
  const element = make("div", { className: `range ${className}` });
  const share = (time) => Math.min(100, Math.max(0, (100 * (time - times.start)) / (times.end - times.start)));
  element.style.cssText = `left:${share(from)}%;right:${100 - share(to)}%`;
  return element;
}

function pickedRange() {
  const prefix = prefixOf(pickedSide());
  const [from, to, seconds] = ["from", "to", "seconds"].map((name) => Number(state().get(prefix + name)));
  if (seconds) return [times.end - 1000 * seconds, times.end];
  return from || to ? [from, to || times.end] : undefined;
}

function rate(value, type) {
  if (times.isLevel) return amount(value, type);
  const perSecond = (value * 1000) / times.step;
  if (type === "cpu/nanoseconds") return `${plain(perSecond / 1e9)} cores`;
  return unitOf(type) === "nanoseconds" ? `${amount(perSecond, type)} per second` : `${amount(value, type)} per bar`;
}

export function drawTimeline({ timeline, valueType, isLevel, sides }, isServed) {
  byId("times").hidden = byId("range-label").hidden = !timeline?.series.length;
  if (!timeline?.series.length) return;
  const { start, step, series } = timeline;
  const sums = series[0][1].map((_, at) => series.reduce((sum, [, values]) => sum + values[at], 0));
  const peak = Math.max(...sums);
  times = { start, step, isLevel, end: start + step * sums.length };
  const steps = sums.map((sum, at) => {
    const parts = series.map(([, values], rank) => {
      const part = make("div");
      part.style.cssText = `height:${(100 * values[at]) / peak}%;background:${SERIES_COLOURS[rank]}`;
      return part;
    });
    return make("div", { className: "step", title: `${clock(start + at * step)}  ${rate(sum, valueType)}` }, ...parts);
  });
  const ranges = sides.flatMap((side, at) => (side.isPicked && side.times ? [mark(...side.times, at ? "base" : "subject")] : []));
  byId("timeline").replaceChildren(...steps, make("span", { className: "peak" }, rate(peak, valueType)), ...ranges);
  const hint = !isServed ? "" : pickedSide() === "base" ? "drag to pick the baseline" : "drag to pick a range";
  byId("axis").replaceChildren(...[clock(start), hint, clock(times.end)].map((text) => make("span", {}, text)));
  const entries = series.map(([name], rank) => {
    const onclick = () => addFilter(`service=${name}`);
    return make("button", { onclick, disabled: name === null || !isServed }, swatch(SERIES_COLOURS[rank]), name === null ? "others" : name || "no service");
  });
  replace(byId("legend"), ...entries);
}

export function pickTime(from, to, seconds) {
  const prefix = prefixOf(pickedSide());
  update({ [`${prefix}from`]: from && String(Math.round(from)), [`${prefix}to`]: to && String(Math.round(to)), [`${prefix}seconds`]: seconds });
}

export function wireTimeline() {
  const timeline = byId("timeline");
  const timeAt = ({ clientX }) => {
    const { left, width } = timeline.getBoundingClientRect();
    return times.start + (times.end - times.start) * Math.min(1, Math.max(0, (clientX - left) / width));
  };
  const dragged = (event) => [timeAt(dragStart), timeAt(event)].sort((a, b) => a - b);
  timeline.onpointerdown = (event) => {
    dragStart = event;
    timeline.setPointerCapture(event.pointerId);
  };
  timeline.onpointermove = (event) => {
    if (!isDragging()) return;
    timeline.querySelector(`.${pickedSide()}`)?.remove();
    timeline.append(mark(...dragged(event), pickedSide()));
  };
  timeline.onpointerup = (event) => {
    if (!isDragging()) return;
    const range = Math.abs(event.clientX - dragStart.clientX) < 3 ? [] : dragged(event);
    dragStart = undefined;
    pickTime(...range);
  };
  timeline.onpointercancel = () => (dragStart = undefined);
  timeline.onkeydown = ({ key, shiftKey }) => {
    const stride = (times.end - times.start) / 20;
    const move = { ArrowLeft: -stride, ArrowRight: stride }[key];
    const range = pickedRange();
    if (key === "Escape") pickTime();
    if (!move) return;
    if (!range) pickTime(...(move < 0 ? [times.end - stride, times.end] : [times.start, times.start + stride]));
    else if (shiftKey) pickTime(range[0] + Math.min(move, 0), range[1] + Math.max(move, 0));
    else pickTime(range[0] + move, range[1] + move);
  };
}
