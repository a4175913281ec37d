// The whole view is in the URL's fragment, under the names that the server reads.

const PAGE_ONLY = ["search", "zoom", "sort", "picking"];

export const state = () => new URLSearchParams(location.hash.slice(1));

// Takes names with their new values: an empty one is removed, and a list repeats its name.
export function update(changes, { replaces = false } = {}) {
  const next = state();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) if (value) next.append(name, value);
  }
  if (String(next) === String(state())) return;
  history[replaces ? "replaceState" : "pushState"](null, "", `#${next}`);
  dispatchEvent(new Event("popstate"));
}

export const keyOf = (condition) => condition.split(/!?=|:/)[0].trim();

// The parameters that start with "base." say how the other side differs. It is the baseline unless they are swapped.
export const prefixOf = (side) => ((side === "base") !== state().has("swap") ? "base." : "");
export const pickedSide = () => (state().has("compare") ? (state().get("picking") ?? "base") : "subject");

export function addTo(name, condition) {
  update({ [name]: [...new Set([...state().getAll(name), condition])] });
}

// No sample has two values for a key, so in a comparison a second one is meant for the other side.
export function addFilter(condition) {
  const isRival = (other) => other !== condition && keyOf(other) === keyOf(condition) && !`${other} ${condition}`.includes("!=");
  if (state().has("compare") && state().getAll("where").some(isRival)) update({ "base.where": [...state().getAll("base.where").filter((other) => !isRival(other) && other !== condition), condition] });
  else addTo("where", condition);
}

export const focusOn = (callee) => update({ focus: callee?.name, home: callee?.home });

// The page's own query goes along, because it can hold a token.
export function serverQuery() {
  const asked = [...state()].filter(([name]) => !PAGE_ONLY.includes(name));
  return String(new URLSearchParams([...new URLSearchParams(location.search), ...asked]));
}
