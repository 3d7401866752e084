// What the address says is shown: #/ for a new chat, #/chat/ID, or #/store.

export const STORE_ADDRESS = "#/store";

export const chatAddress = (id) => (id === null ? "#/" : `#/chat/${id}`);

export const shownChat = () => location.hash.match(/^#\/chat\/([\w-]+)$/)?.[1] ?? null;

/** Unlike a change of `location.hash`, it has taken effect when it returns. */
export function go(address, { isReplacing = false } = {}) {
  history[isReplacing ? "replaceState" : "pushState"](null, "", address);
  window.dispatchEvent(new Event("hashchange"));
}
