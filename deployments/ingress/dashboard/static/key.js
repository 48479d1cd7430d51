// The form that asks for a key.

import {hasKey, setKey} from "./api.js";
import {byId} from "./dom.js";

const form = byId("key-form");

export function askForKey(reason) {
  byId("key-reason").textContent = reason;
  byId("forget-key").hidden = !hasKey();
  if (!form.hidden) return;
  form.hidden = false;
  byId("key").focus();
}

function use(key) {
  setKey(key);
  // Nothing that the last key opened may stay on the page.
  location.reload();
}

form.addEventListener("submit", event => {
  event.preventDefault();
  use(byId("key").value);
});
form.addEventListener("keydown", event => {
  if (event.key === "Escape") form.hidden = true;
});
byId("forget-key").addEventListener("click", () => use(""));

byId("ask-key").hidden = !hasKey();
byId("ask-key").addEventListener("click", () => {
  if (form.hidden) askForKey("Give another key, or forget the one in use.");
  else form.hidden = true;
});
