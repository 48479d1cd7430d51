// Requests to the ingress, with the key that the user gave. The key lasts as long as the tab.

const STORED_KEY = `rollgraph key ${location.pathname}`;
const TIMEOUT_MS = 10_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    this.needsKey = status === 401 || status === 403;
  }
}

export const hasKey = () => Boolean(sessionStorage.getItem(STORED_KEY));
export const setKey = key => sessionStorage.setItem(STORED_KEY, key.trim());

async function request(route, query, options) {
  // The address is built from the origin, since fetch refuses one that holds a password.
  const url = new URL(`dashboard/api/${route}`, location.origin + location.pathname);
  for (const [name, value] of Object.entries(query)) {
    if (value !== null && value !== undefined) url.searchParams.set(name, value);
  }
  // A header holds bytes, and the server reads the key's as UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(STORED_KEY) ?? "");
  const headers = bytes.length ? {authorization: `Bearer ${String.fromCharCode(...bytes)}`} : {};
  const reply = await fetch(url, {...options, headers, cache: "no-store"});
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null); // A proxy's error may be a page.
  throw new Refusal(reply.status, body?.error?.message ?? `the server answered ${reply.status}`);
}

export async function get(route, query, timeoutMs = TIMEOUT_MS) {
  return (await request(route, query, {signal: AbortSignal.timeout(timeoutMs)})).json();
}

/** Posts `body`, and yields each line of the reply as it comes. */
export async function* stream(route, query, body, signal) {
  const reply = await request(route, query, {method: "POST", body: JSON.stringify(body), signal});
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.map(text => JSON.parse(text))) {
      if (line.error) throw new Refusal(503, line.error.message);
      yield line;
    }
  }
}

/** Why a request failed, in words for the reader. */
export const cause = error => (error instanceof Refusal ? error.message : "the server does not answer");
