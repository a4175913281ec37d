// Numbers and elements. Text from a profile only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// New content must not take the keyboard's place away. A button is the same if its name or text is.
export function replace(container, ...children) {
  const focused = container.contains(document.activeElement) && document.activeElement;
  const position = [...container.querySelectorAll("button")].indexOf(focused);
  container.replaceChildren(...children);
  if (position < 0) return;
  const buttons = [...container.querySelectorAll("button")];
  const nameOf = (button) => button.dataset.name ?? button.textContent;
  (buttons.find((each) => nameOf(each) === nameOf(focused)) ?? buttons[position] ?? buttons.at(-1))?.focus({ preventScroll: true });
}

export const place = (file, line) => (line ? `${file}:${line}` : file);
export const path = (tag, text) => make(tag, { className: "path", title: text }, make("bdi", {}, text));

export function swatch(colour) {
  const element = make("i", { className: "swatch" });
  element.style.background = colour;
  return element;
}

const SCALES = {
  nanoseconds: [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]],
  microseconds: [[1e6, "s"], [1e3, "ms"], [1, "µs"]],
  milliseconds: [[1e3, "s"], [1, "ms"]],
  bytes: [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]],
};
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });

export const unitOf = (type) => type.slice(type.lastIndexOf("/") + 1);
export const plain = (value) => NUMBER.format(value);

// What a number of this type counts, where `number` gives it no unit.
export function countedIn(type) {
  const kind = type.slice(0, type.lastIndexOf("/"));
  if (Object.hasOwn(SCALES, unitOf(type))) return "";
  if (!["count", "millionths", ""].includes(unitOf(type))) return unitOf(type);
  return kind.match(/_(objects|contentions)$/)?.[1] ?? (kind === "goroutine" ? "goroutines" : kind);
}

export function number(value, type) {
  if (unitOf(type) === "millionths") return String(Math.round(value) / 1e6);
  if (value === 0 || countedIn(type) || !SCALES[unitOf(type)]) return plain(value);
  const scales = SCALES[unitOf(type)];
  const [size, name] = scales.find(([each]) => Math.abs(value) >= each) ?? scales.at(-1);
  return `${plain(value / size)} ${name}`;
}

export const amount = (value, type) => `${number(value, type)} ${countedIn(type)}`.trimEnd();
export const change = (value, type, show = amount) => (value > 0 ? "+" : "") + show(value, type);
export const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
export function clock(milliseconds) {
  const date = new Date(milliseconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleTimeString("en-GB", isToday ? {} : { day: "numeric", month: "short" });
}

// A page is read on other days and in other places.
export const period = ([from, to]) => new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" }).formatRange(from, Math.max(from, to));

const TYPE_NAMES = new Map([
  ["cpu/nanoseconds", "CPU time"],
  ["samples/count", "Samples"],
  ["off_cpu/nanoseconds", "Waiting time"],
  ["cpu+off_cpu/nanoseconds", "Running and waiting"],
]);
export const typeName = (type) => TYPE_NAMES.get(type) ?? type;

// Each has a colour of that name in the style sheet.
export function family({ name, kind }) {
  if (name.startsWith("[incomplete: ")) return "cut";
  if (kind === "cpython") return "python";
  if (kind === "jvm") return "java";
  if (kind === "v8js") return "javascript";
  if (kind === "" && name.startsWith("[")) return "plain";
  return ["kernel", "go", "ruby", "php", "perl", "luajit", "beam", "dotnet"].includes(kind) ? kind : ["", "native"].includes(kind) ? "native" : "jit";
}
