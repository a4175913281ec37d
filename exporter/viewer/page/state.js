// The whole view is in the URL's fragment, under the names that the server reads.

export const SELECTORS = ["from", "to", "seconds", "function", "where", "trace"];
const PAGE_ONLY = ["search", "zoom", "sort"];

export const state = () => new URLSearchParams(location.hash.slice(1));

// Takes names with their new values: an empty one is removed, and a list repeats its name.
export function update(changes, { replaces = false } = {}) {
  const next = state();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) if (value) next.append(name, value);
  }
  history[replaces ? "replaceState" : "pushState"](null, "", `#${next}`);
  dispatchEvent(new Event("popstate"));
}

export function addFilter(condition) {
  update({ where: [...new Set([...state().getAll("where"), condition])] });
}

// The page's own query goes along, because it can hold a token.
export function serverQuery() {
  const asked = [...state()].filter(([name]) => !PAGE_ONLY.includes(name));
  return String(new URLSearchParams([...new URLSearchParams(location.search), ...asked]));
}
