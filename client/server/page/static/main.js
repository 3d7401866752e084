// Starts the page, and shows the screen that the address and the token call for.

import { connection, get } from "./api.js";
import { ChatView } from "./chat.js";
import { confirmLoss } from "./dialogs.js";
import { byId, patch, sentence } from "./dom.js";
import { forgetDrafts, keepDrafts } from "./drafts.js";
import { onUnlock, takeFromAddress, tryOffered } from "./gate.js";
import { Poller } from "./poller.js";
import { STORE_ADDRESS, chatAddress, go, shownChat } from "./routes.js";
import { Sidebar } from "./sidebar.js";
import { StoreView } from "./store.js";

const INFO_MS = 10_000;

let version;
const sidebar = new Sidebar();
const store = new StoreView();
const chat = new ChatView(() => {
  sidebar.poller.now();
  info.now();
});
const info = new Poller(lookAtInfo, (error) =>
  patch(byId("splash-text"), error.status ? sentence(error.message) : "Waiting for the server…"),
);

const isOpen = () => !byId("app").hidden;

function showScreen(name) {
  for (const id of ["splash", "gate", "app"]) byId(id).hidden = id !== name;
}

async function lookAtInfo(isOutdated) {
  await tryOffered();
  const told = await get("info");
  if (isOutdated()) return;
  // The routes are the page's own, and may change with a release.
  if ((version ??= told.version) !== told.version) location.reload();
  keepDrafts(told.is_kept);
  chat.setInfo(told);
  patch(byId("version"), `Version ${told.version}`);
  if (!isOpen()) {
    showScreen("app");
    sidebar.poller.start();
    showView();
  }
  return INFO_MS;
}

function showView() {
  sidebar.setOpen(false);
  sidebar.show();
  if (location.hash === STORE_ADDRESS) {
    chat.close();
    store.open();
  } else {
    store.close();
    chat.open(shownChat());
  }
}

const focusContent = () => (byId("chat").hidden ? byId("store") : byId("question")).focus();

function onShortcut(event) {
  if (!isOpen() || document.querySelector("dialog[open]")) return;
  const held = [(event.ctrlKey || event.metaKey) && "Ctrl", event.shiftKey && "Shift"];
  const key = [...held, event.key?.toUpperCase()].filter(Boolean).join("+");
  const action = {
    "Ctrl+Shift+O": () => go(chatAddress(null)),
    "Ctrl+K": () => sidebar.search(),
    "Shift+ESCAPE": focusContent,
  }[key];
  if (!action) return;
  event.preventDefault();
  action();
}

for (const type of ["gone", "there"]) {
  connection.addEventListener(type, () => {
    byId("gone").hidden = type === "there";
    document.body.classList.toggle("is-gone", type === "gone");
  });
}
connection.addEventListener("refused", () => {
  for (const part of [info, sidebar.poller]) part.stop();
  for (const part of [chat, store, ...document.querySelectorAll("dialog")]) part.close();
  document.title = "Deltafin";
  showScreen("gate");
  byId("token").focus();
});
window.addEventListener("hashchange", () => {
  if (takeFromAddress()) info.start();
  if (isOpen()) showView();
});
// Another tab was locked or unlocked.
window.addEventListener("storage", (event) => {
  if (event.key === "deltafin.token" && (!event.newValue || !isOpen())) location.reload();
});
document.addEventListener("keydown", onShortcut);
byId("skip").addEventListener("click", focusContent);
byId("lock").addEventListener("click", async () => {
  const text =
    "It forgets the token and any unsent questions. Your conversations stay on the server.";
  if (!(await confirmLoss("Lock this browser?", text, "Lock"))) return;
  await forgetDrafts();
  location.reload();
});
onUnlock(() => info.start());

takeFromAddress();
info.start();
