// The box in which a question is written, with its files and settings.

import { announce, byId, patch, sentence, tool } from "./dom.js";
import { changeDraft, draftOf } from "./drafts.js";
import { checkRoom, fileChip, readFile } from "./files.js";
import { askOptions, showModels } from "./options.js";
import { fit, isComposing, isTouch, sendOnEnter } from "./textbox.js";

export const showProblem = (text = "") => patch(byId("problem"), sentence(text));

export class Composer {
  #id = null;
  #conversation = null;
  #attaching = Promise.resolve();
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
      await this.#attaching;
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
    this.#listenForFiles();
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
    this.#showFiles();
    fit(this.box);
  }

  /** `conversation` is null until there is one. */
  show(conversation = this.#conversation) {
    this.#conversation = conversation;
    showModels(this.info.models, this.settings.model);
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

  #showFiles() {
    const { files } = draftOf(this.#id);
    const remove = (file) => {
      changeDraft(this.#id, { files: files.filter((each) => each !== file) });
      showProblem();
      this.#showFiles();
      byId("attach").focus();
    };
    byId("attached").replaceChildren(
      ...files.map((file) =>
        fileChip(
          file,
          tool("close", `Remove ${file.name}`, () => remove(file)),
        ),
      ),
    );
    this.#showButtons();
  }

  #listenForFiles() {
    const [picker, view] = [byId("picker"), byId("chat")];
    const attach = (list) => {
      const [id, files] = [this.#id, [...list]];
      this.#attaching = this.#attaching.then(() => this.#attach(id, files));
    };
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      attach(picker.files);
      picker.value = "";
    });
    this.box.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs add a picture of the text that was copied.
      if (!files.length || (types.includes("text/plain") && files[0].type.startsWith("image/")))
        return;
      event.preventDefault();
      attach(files);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      window.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        view.classList.toggle("is-dropping", type === "dragover");
        if (type === "drop" && view.offsetParent) attach(event.dataTransfer.files);
      });
    }
  }

  async #attach(id, files) {
    showProblem();
    for (const file of files) {
      try {
        checkRoom(file, draftOf(id).files, this.info.limits);
        const read = await readFile(file);
        changeDraft(id, { files: [...draftOf(id).files, read] });
        announce(`Attached ${file.name}`);
      } catch (error) {
        showProblem(error.message);
      }
    }
    this.#showFiles();
  }
}
