// Gets the token: from the address, or by asking for it.

import { tryToken } from "./api.js";
import { byId, patch, sentence } from "./dom.js";

const WRONG = "The server does not take that token. Copy the whole address that it printed.";

const tokenIn = (address) => new URLSearchParams(address.split("#")[1]).get("token");

let offered = null;

/** Takes a token out of the address, where the history and onlookers would see it. */
export function takeFromAddress() {
  const token = tokenIn(location.hash);
  if (token === null) return false;
  offered = token;
  history.replaceState(null, "", location.pathname);
  return true;
}

/** While the server is gone this throws, and the token stays on offer. */
export async function tryOffered() {
  if (offered === null) return;
  patch(byId("gate-error"), (await tryToken(offered)) ? "" : WRONG);
  offered = null;
}

export function onUnlock(unlocked) {
  byId("gate-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const typed = byId("token").value.trim();
    patch(byId("gate-error"));
    try {
      if (!(await tryToken(tokenIn(typed) ?? typed))) throw new Error(WRONG);
    } catch (error) {
      patch(byId("gate-error"), sentence(error.message));
      byId("token").select();
      return;
    }
    byId("token").value = "";
    unlocked();
  });
}
