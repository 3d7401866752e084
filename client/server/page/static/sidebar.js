// The list of conversations, which is a drawer on a narrow screen.

import { get } from "./api.js";
import { arrange, byId, element, icon, patch, sentence } from "./dom.js";
import { dropDraftsExcept } from "./drafts.js";
import { titleOf } from "./manage.js";
import { Poller } from "./poller.js";
import { STORE_ADDRESS, chatAddress, shownChat } from "./routes.js";

const LOOK_MS = 3000;
const DAY_MS = 86_400_000;
const MARKS = { running: "answering", failed: "failed", interrupted: "interrupted" };
const month = new Intl.DateTimeFormat("en", { month: "long", year: "numeric" });
const narrow = matchMedia("(max-width: 50rem)");

function period(askedAt, midnight) {
  const days = Math.ceil((midnight - askedAt * 1000) / DAY_MS);
  if (days <= 1) return days === 1 ? "Yesterday" : "Today";
  return days <= 7 ? "Previous 7 days" : month.format(askedAt * 1000);
}

export class Sidebar {
  #chats = null;
  #rows = new Map();

  constructor() {
    const showError = (error) => error.status && patch(byId("list-note"), sentence(error.message));
    this.poller = new Poller((isOutdated) => this.#look(isOutdated), showError);
    byId("search").addEventListener("input", () => this.show());
    byId("open-sidebar").addEventListener("click", () => {
      this.setOpen(true);
      byId("close-sidebar").focus();
    });
    for (const id of ["close-sidebar", "scrim"])
      byId(id).addEventListener("click", () => this.#dismiss());
    narrow.addEventListener("change", () => this.setOpen(false));
    byId("sidebar").addEventListener(
      "click",
      (event) => event.target.closest("a") && this.#dismiss(),
    );
    byId("sidebar").addEventListener("keydown", (event) => this.#onKey(event));
  }

  setOpen(isOpen) {
    byId("app").classList.toggle("has-drawer", isOpen);
    byId("main").inert = isOpen;
    byId("open-sidebar").setAttribute("aria-expanded", isOpen);
  }

  search() {
    this.setOpen(narrow.matches);
    byId("search").focus();
  }

  show() {
    const [shown, isStore] = [shownChat(), location.hash === STORE_ADDRESS];
    const mark = (link, isCurrent) => link.setAttribute("aria-current", isCurrent && "page");
    mark(byId("store-link"), isStore);
    mark(byId("new-link"), !isStore && shown === null);
    if (!this.#chats) return;

    const wanted = byId("search").value.trim().toLowerCase();
    const found = this.#chats.filter((chat) =>
      `${titleOf(chat)}\n${chat.title}`.toLowerCase().includes(wanted),
    );
    // The whole list is one stop for the Tab key, and the arrows move within it.
    const stop = found.find((chat) => chat.id === shown) ?? found[0];
    const [rows, midnight] = [new Map(), new Date().setHours(0, 0, 0, 0)];
    for (const chat of found) {
      const name = period(chat.asked_at, midnight);
      if (!rows.has(name))
        rows.set(name, this.#rows.get(name) ?? element("li", {}, element("h2", {}, name)));
      rows.set(chat.id, this.#row(chat, chat.id === shown, chat === stop));
    }
    this.#rows = rows;
    arrange(byId("chats"), [...rows.values()]);
    const note = this.#chats.length
      ? "No title has these words."
      : "Your conversations will be listed here.";
    patch(byId("list-note"), !found.length && note);
  }

  #row(chat, isCurrent, isStop) {
    const row = this.#rows.get(chat.id) ?? element("li");
    const [title, mark] = [titleOf(chat), MARKS[chat.state]];
    const look = JSON.stringify([title, mark, chat.is_named, isCurrent, isStop]);
    if (row.look === look) return row;
    row.look = look;
    const picture = chat.state === "running" ? element("span", { class: "dot" }) : icon("alert");
    const link = element(
      "a",
      {
        class: "row",
        href: chatAddress(chat.id),
        title,
        tabindex: isStop ? 0 : -1,
        "aria-current": isCurrent && "page",
      },
      element("bdi", {}, title),
      chat.is_named && icon("name"),
      mark &&
        element(
          "span",
          { class: `mark ${mark}`, role: "img", "aria-label": mark, title: mark },
          picture,
        ),
    );
    patch(row, link);
    return row;
  }

  async #look(isOutdated) {
    const { chats } = await get("chats");
    if (isOutdated()) return;
    if (!this.#chats) dropDraftsExcept(new Set([shownChat(), ...chats.map((chat) => chat.id)]));
    this.#chats = chats;
    this.show();
    return LOOK_MS;
  }

  #dismiss() {
    if (!byId("main").inert) return;
    this.setOpen(false);
    byId("open-sidebar").focus();
  }

  #onKey(event) {
    if (event.key === "Escape") return this.#dismiss();
    const stops = [byId("search"), ...byId("chats").querySelectorAll("a")];
    const at = stops.indexOf(event.target);
    const ends = at > 0 ? { Home: 1, End: stops.length - 1 } : {};
    const next = at >= 0 && stops[{ ArrowDown: at + 1, ArrowUp: at - 1, ...ends }[event.key]];
    if (!next || event.isComposing) return;
    event.preventDefault();
    next.focus();
  }
}
