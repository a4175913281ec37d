// The filters, and the two sides of a comparison.
import { byId, clock, make, period, replace } from "./show.js";
import { addFilter, addTo, pickedSide, prefixOf, state, update } from "./state.js";
import { pickTime } from "./timeline.js";

const DAY_MILLISECONDS = 86_400_000;
const OF_A_COMPARISON = ["base.from", "base.to", "base.seconds", "base.where", "base.function", "base.trace", "swap", "picking", "normalize"];

function chipsOf(prefix) {
  const get = (name) => state().get(prefix + name);
  const owner = !state().has("compare") ? "" : prefixOf("base") === prefix ? "baseline: " : "selection: ";
  // A filter holds for both sides, and a time for one.
  const ownerOfFilter = prefix && owner;
  const chips = state().getAll(`${prefix}where`).map((condition, _, all) => [ownerOfFilter + condition, { [`${prefix}where`]: all.filter((each) => each !== condition) }]);
  for (const name of ["function", "trace"].filter(get)) chips.push([`${ownerOfFilter}${name} ${get(name)}`, { [prefix + name]: "" }]);
  const [from, to] = ["from", "to"].map((name) => (get(name) ? clock(Number(get(name))) : "…"));
  if (get("from") || get("to")) chips.push([`${owner}${from} to ${to}`, { [`${prefix}from`]: "", [`${prefix}to`]: "" }]);
  if (get("seconds")) chips.push([`${owner}last ${get("seconds")} s`, { [`${prefix}seconds`]: "" }]);
  return chips.map(([text, changes]) => make("button", { className: text.startsWith("baseline: ") ? "base" : "", title: "Remove this filter", onclick: () => update(changes) }, `${text}  ✕`));
}

export function showFilters() {
  const now = state();
  const prefix = prefixOf(pickedSide());
  for (const name of ["function", "trace"]) byId(name).value = now.get(name) ?? "";
  byId("range").value = now.has(`${prefix}from`) ? "picked" : (now.get(`${prefix}seconds`) ?? "");
  byId("compare").textContent = now.has("compare") ? "Stop comparing" : "Compare with this";
  byId("comparing").hidden = !now.has("compare");
  byId(pickedSide() === "base" ? "pick-base" : "pick-subject").checked = true;
  byId("base-where-label").textContent = `The ${now.has("swap") ? "selection" : "baseline"} differs in`;
  byId("normalize").checked = now.has("normalize");
  replace(byId("chips"), ...chipsOf(""), ...(now.has("compare") ? chipsOf("base.") : []));
}

// What the numbers are of. With one side, a served page's chips say that.
export function showSides({ sides, hasHistory }, isServed) {
  for (const element of document.querySelectorAll(".history")) element.hidden = !hasHistory;
  byId("range").options[0].text = hasHistory ? "The latest" : "Everything";
  for (const button of document.querySelectorAll("[data-days]")) {
    const earlier = (time) => String(time - button.dataset.days * DAY_MILLISECONDS);
    const [prefix, [from, to] = []] = [prefixOf("base"), sides[0].times ?? undefined];
    button.onclick = () => from && update({ [`${prefix}from`]: earlier(from), [`${prefix}to`]: earlier(to), [`${prefix}seconds`]: "" });
  }
  const describe = ({ name, times, filters }) => [name, times && period(times), ...filters].filter(Boolean).join("  ·  ");
  const named = sides.map((side, at) => make("span", {}, make("b", {}, at ? "Baseline " : "Selection "), describe(side)));
  byId("sides").replaceChildren(...(sides.length > 1 ? named : isServed || !describe(sides[0]) ? [] : [make("span", {}, describe(sides[0]))]));
}

export function wireFilters() {
  for (const name of ["function", "trace"]) byId(name).onchange = ({ target }) => update({ [name]: target.value.trim() });
  byId("trace").onpaste = () => setTimeout(() => update({ trace: byId("trace").value.trim() }));
  byId("range").onchange = ({ target }) => pickTime("", "", target.value);
  for (const [id, add] of [["where", addFilter], ["base-where", (condition) => addTo("base.where", condition)]]) {
    byId(id).onkeydown = ({ key, target }) => {
      if (key !== "Enter" || !target.value.trim()) return;
      add(target.value.trim());
      target.value = "";
    };
  }
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("compare").onclick = () => update({ ...Object.fromEntries(OF_A_COMPARISON.map((name) => [name, ""])), compare: state().has("compare") ? "" : "1" });
  byId("swap").onclick = () => update({ swap: state().has("swap") ? "" : "1" });
  byId("normalize").onchange = ({ target }) => update({ normalize: target.checked ? "1" : "" });
  for (const side of ["subject", "base"]) byId(`pick-${side}`).onchange = () => update({ picking: side }, { replaces: true });
}
