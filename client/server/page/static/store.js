// The Store view: what `deltafin status` says, live.

import { activityView } from "./activity.js";
import { get } from "./api.js";
import { arrange, byId, element, patch, sentence, setTitle, shape } from "./dom.js";
import { capitalized, listed, number, percent, shortName, size } from "./format.js";
import { ExpertMap, key } from "./map.js";
import { Poller } from "./poller.js";
import { chatAddress } from "./routes.js";

const BUSY_MS = 500;
const IDLE_MS = 1500;
const TIERS = ["memory", "drive", "remote"];

const muted = (...text) => element("p", { class: "muted" }, ...text);
const alarm = (text) =>
  text && element("p", { class: "notice alarm" }, element("span", {}, sentence(text)));
const rate = (bytes) => `${size(bytes)}/s`;
const meter = (value, max, label) =>
  element("progress", { value, max: max || 1, "aria-label": label });
const card = (title, ...content) =>
  element("section", { class: "card" }, element("h2", {}, title), ...content);
const entries = (items, empty) =>
  items.length ? element("ul", { class: "entries" }, items) : muted(empty);
const entry = (name, aside, ...more) =>
  element("li", {}, element("div", { class: "spread" }, element("bdi", {}, name), aside), ...more);

function headline({ daemon, limit }) {
  if (daemon?.problem) return alarm(daemon.problem);
  const idle = daemon
    ? "Nothing is running. Ask a question, and its experts light up below."
    : "The daemon is not running. It starts with the next question.";
  const text = limit?.text ?? (daemon?.requests?.length ? "It is too early to tell." : idle);
  return element(
    "section",
    { class: "card limit" },
    element("h2", {}, "What limits the speed"),
    element("p", {}, sentence(text)),
  );
}

function tiles({ daemon, rates }) {
  if (daemon?.memory_budget == null) return null;
  const tile = (title, value, ...more) =>
    card(title, element("p", { class: "figure" }, value), ...more);
  const reads = (title, tier) =>
    tile(title, rate(rates[tier]), muted(`${size(daemon.bytes_read[tier] ?? 0)} so far`));
  const { memory_used: used, memory_budget: budget } = daemon;
  return element(
    "div",
    { class: "tiles" },
    tile("Memory", size(used), muted(`of ${size(budget)}`)),
    reads("Drive reads", "drive"),
    reads("Downloads", "remote"),
  );
}

function requests({ daemon, models }) {
  const modelName = (source) => models.find((each) => each.source === source)?.name ?? source;
  const name = (label) => {
    const id = label.match(/^conversation (\w+)/)?.[1];
    return id ? element("a", { href: chatAddress(id) }, label) : label || "A request";
  };
  const request = (each) =>
    entry(
      name(each.label),
      muted(listed(shortName(modelName(each.model)), each.pid && `pid ${each.pid}`)),
      activityView(each),
    );
  return (
    daemon && card("Running requests", entries((daemon.requests ?? []).map(request), "None now."))
  );
}

function drives({ drives, models, rates }) {
  const drive = (each) => {
    const held = models.reduce((sum, model) => sum + (model.bytes_on_drives[each.path] ?? 0), 0);
    const facts = listed(
      !each.problem && `reading ${rate(each.rate)}`,
      each.speed && `can read ${rate(each.speed)}`,
      (held || each.free) && `holds ${size(held)}`,
      (held || each.free) && `${size(each.free)} free`,
    );
    const state = element(
      "span",
      { class: each.state === "ok" ? "badge good" : "badge alarm" },
      each.state,
    );
    return entry(each.is_home ? "The home" : each.path, state, muted(facts), alarm(each.problem));
  };
  // An import's folder is on no drive of the list, so its rate is what those leave over.
  const inPlace = models.reduce((sum, model) => sum + model.bytes_in_place, 0);
  const rest = Math.max(
    0,
    drives.reduce((left, each) => left - each.rate, rates.drive),
  );
  const folders = inPlace
    ? [
        entry(
          "Folders read in place",
          null,
          muted(listed(`reading ${rate(rest)}`, `hold ${size(inPlace)}`)),
        ),
      ]
    : [];
  return card("Drives", entries([...drives.map(drive), ...folders], "None yet."));
}

function jobs({ daemon }) {
  const job = ({ kind, model, label, done, total }) =>
    entry(
      listed(capitalized(kind), kind !== "drives" && shortName(model)),
      muted(total && `${percent(done, total)} of ${size(total)}`),
      muted(label),
      total && meter(done, total, kind),
    );
  return card(
    "Jobs",
    entries((daemon?.jobs ?? []).map(job), "None now. Downloads, checks and warming show here."),
  );
}

function hits(title, counts) {
  const whole = TIERS.reduce((sum, tier) => sum + (counts?.[tier] ?? 0), 0);
  const used = TIERS.filter((tier) => counts?.[tier]);
  let done = 0;
  const part = (tier) => {
    const [x, width] = [done, (100 * counts[tier]) / whole];
    done += width;
    return shape("rect", { class: tier, x: `${x}%`, width: `${width}%`, height: "100%" });
  };
  const shares = used.map((tier) =>
    key(tier, capitalized(tier), element("b", {}, percent(counts[tier], whole))),
  );
  return element(
    "div",
    {},
    element("h3", {}, title),
    shape("svg", { class: "shares", "aria-hidden": "true" }, used.map(part)),
    whole ? element("ul", { class: "legend" }, shares) : muted("None used"),
  );
}

class ModelCard {
  head = element("div");
  map = new ExpertMap();
  hits = element("div", { class: "hits" });
  node = element("section", { class: "card model" }, this.head, this.map.node, this.hits);

  show(model) {
    const guesses = model.guesses_read;
    const facts = listed(
      model.bytes_total && size(model.bytes_total),
      model.bytes_total && model.mode,
      model.bytes_in_memory && `${size(model.bytes_in_memory)} in memory`,
      model.bytes_missing && `${size(model.bytes_missing)} not local`,
      guesses && `${percent(model.guesses_used, guesses)} of ${number(guesses)} guesses used`,
    );
    patch(
      this.head,
      element("h2", { title: model.name }, shortName(model.name)),
      muted(facts),
      alarm(model.problem),
    );
    this.map.show(model.map, model.routed);
    const isUsed = TIERS.some((tier) => model.bytes_used[tier]);
    patch(
      this.hits,
      isUsed && [
        hits("Experts just now", model.recent_uses),
        hits("Experts so far", model.expert_uses),
        hits("All bytes so far", model.bytes_used),
      ],
    );
  }
}

export class StoreView {
  #cards = new Map();

  constructor() {
    const showError = (error) => error.status && patch(byId("store-summary"), alarm(error.message));
    this.poller = new Poller((isOutdated) => this.#look(isOutdated), showError);
    patch(byId("store-summary"), muted("Loading…"));
  }

  open() {
    byId("store").hidden = false;
    setTitle("Store");
    byId("store").focus();
    this.poller.start();
  }

  close() {
    byId("store").hidden = true;
    this.poller.stop();
  }

  async #look(isOutdated) {
    const state = await get("store");
    if (isOutdated()) return;
    // One that begins to run goes to the top, and stays there when it ends.
    const shown = [...this.#cards.keys()];
    const isIdle = (model) => !TIERS.some((tier) => model.recent_uses[tier]);
    const models = [...state.models].sort(
      (a, b) =>
        isIdle(a) - isIdle(b) ||
        shown.indexOf(a.id) - shown.indexOf(b.id) ||
        b.bytes_in_memory - a.bytes_in_memory,
    );
    this.#cards = new Map(models.map(({ id }) => [id, this.#cards.get(id) ?? new ModelCard()]));
    patch(
      byId("store-summary"),
      element("div", { class: "pair" }, headline(state), requests(state)),
      tiles(state),
    );
    arrange(
      byId("store-models"),
      [...this.#cards.values()].map((each) => each.node),
    );
    for (const model of models) this.#cards.get(model.id).show(model);
    patch(
      byId("store-details"),
      !models.length && card("Models", muted(sentence("None yet. `deltafin setup` installs one."))),
      state.strays.map((stray) => alarm(stray.problem)),
      element("div", { class: "pair" }, drives(state), jobs(state)),
    );
    return state.daemon?.requests?.length || state.daemon?.jobs?.length ? BUSY_MS : IDLE_MS;
  }
}
