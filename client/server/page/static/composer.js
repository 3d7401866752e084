// The box in which a question is written, with its files and settings.

import { AttachedFiles } from "./attaching.js";
import { byId, patch, sentence } from "./dom.js";
import { changeDraft, draftOf } from "./drafts.js";
import { askOptions, showModels } from "./options.js";
import { fit, isComposing, isTouch, sendOnEnter } from "./textbox.js";

export const showProblem = (text = "") => patch(byId("problem"), sentence(text));

export class Composer {
  #id = null;
  #conversation = null;
  #files;
  info = null;

  /** `actions` has `send()`, `stop()` and `editLast()`. */
  constructor(actions) {
    const box = (this.box = byId("question"));
    sendOnEnter(box);
    box.addEventListener("input", () => {
      changeDraft(this.#id, { text: box.value });
      this.#showButtons();
    });
    box.addEventListener("keydown", (event) => {
      if (event.key !== "ArrowUp" || box.value || isComposing(event)) return;
      event.preventDefault();
      actions.editLast();
    });
    window.addEventListener("resize", () => fit(box));
    byId("composer").addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#files.settled;
      if (!this.#isEmpty()) actions.send();
    });
    // Stop takes the place of Send, and so would get the second half of a double click.
    byId("stop").addEventListener("click", (event) => event.detail < 2 && actions.stop());
    byId("model").addEventListener("change", ({ target }) =>
      this.#choose({ ...this.settings, model: target.value }),
    );
    byId("open-options").addEventListener("click", async () => {
      const thinks = this.info.models.find((model) => model.name === this.settings.model)?.thinks;
      const chosen = await askOptions(this.settings, this.info.defaults, thinks);
      if (chosen) this.#choose(chosen);
    });
    this.#files = new AttachedFiles({
      limits: () => this.info.limits,
      changed: () => this.#showButtons(),
      showProblem,
    });
  }

  /** The user's choice, or else the conversation's own, or else the server's defaults. */
  get settings() {
    const defaults = { ...this.info.defaults, model: this.info.models[0]?.name };
    const { model, system, effort, options } =
      draftOf(this.#id).settings ?? this.#conversation ?? defaults;
    return { model: model ?? defaults.model, system, effort, options };
  }

  open(id) {
    this.#id = id;
    this.box.value = draftOf(id).text;
    this.#files.open(id);
    fit(this.box);
  }

  /** `conversation` is null until there is one. */
  show(conversation = this.#conversation) {
    this.#conversation = conversation;
    const name = this.settings.model;
    showModels(this.info.models, name);
    const model = this.info.models.find((each) => each.name === name) ?? { name };
    this.#files.setModel(this.#id === null || conversation ? model : null);
    this.#showButtons();
  }

  focus() {
    (isTouch() ? byId("title") : this.box).focus();
  }

  #choose(settings) {
    changeDraft(this.#id, { settings });
    this.show();
  }

  #isEmpty() {
    const { text, files } = draftOf(this.#id);
    return !text.trim() && !files.length;
  }

  #showButtons() {
    const isRunning = this.#conversation?.state === "running";
    const [shown, other] = (isRunning ? ["stop", "send"] : ["send", "stop"]).map(byId);
    if (document.activeElement === other) this.focus();
    [shown.hidden, other.hidden] = [false, true];
    byId("send").setAttribute("aria-disabled", this.#isEmpty());
  }
}
