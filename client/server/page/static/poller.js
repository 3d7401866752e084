// Repeats a look at the server: rarely while the tab is hidden, and at once when it returns.

import { ApiError } from "./api.js";

const HIDDEN_MS = 30_000;
const RETRY_MS = 1500;

export class Poller {
  #timer;
  #round = 0;
  #isOn = false;

  /** `look` gives the milliseconds until the next. Its argument tells if it is outdated. */
  constructor(look, showError) {
    this.look = look;
    this.showError = showError;
    document.addEventListener("visibilitychange", () => document.hidden || this.now());
    window.addEventListener("online", () => this.now());
  }

  start() {
    this.#isOn = true;
    return this.now();
  }

  stop() {
    this.#isOn = false;
    this.#round++;
    clearTimeout(this.#timer);
  }

  /** A look that is still under way is outdated by this one. */
  async now() {
    if (!this.#isOn) return;
    clearTimeout(this.#timer);
    const round = ++this.#round;
    const isOutdated = () => round !== this.#round;
    let delay = RETRY_MS;
    try {
      delay = await this.look(isOutdated);
    } catch (error) {
      if (!(error instanceof ApiError)) reportError(error);
      else if (!isOutdated()) this.showError(error);
    }
    if (!isOutdated())
      this.#timer = setTimeout(() => this.now(), document.hidden ? HIDDEN_MS : delay);
  }
}
