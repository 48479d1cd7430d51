// What the user has chosen to look at. It is kept in the address, so it outlasts a reload and can be shared.

const query = new URLSearchParams(location.search);

/** The choice of this name, or null if the user has made none. */
export const chosen = name => query.get(name);

/** A value of null takes a choice back. */
export function choose(changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) query.delete(name);
    else query.set(name, value);
  }
  history.replaceState(null, "", `${query.size ? `?${query}` : location.pathname}${location.hash}`);
  redraw();
}

export const redraw = () => dispatchEvent(new Event("redraw"));
