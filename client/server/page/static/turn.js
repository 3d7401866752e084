// One question with its answer.

import { activityView } from "./activity.js";
import { showAnswer } from "./answer.js";
import { Chip } from "./chips.js";
import { copy } from "./clipboard.js";
import { arrange, element, icon, patch, sentence, tool } from "./dom.js";
import { counted, duration, listed, shortName } from "./format.js";
import { fit, isComposing, sendOnEnter } from "./textbox.js";

export const ENDINGS = {
  length: "The answer reached its limit of tokens.",
  stopped: "You stopped this answer.",
  interrupted: "This answer was interrupted.",
  failed: "This answer failed.",
};
const DAMAGED = "This turn was damaged on the drive. Edit its question to ask it again.";

export class TurnView {
  turn = {};
  #editor = null;
  #chips = [];

  /** `actions` has `replace(position, changes)`, `resume()` and `image(digest)`. */
  constructor(actions) {
    this.actions = actions;
    this.files = element("ul", { class: "files", "aria-label": "Files" });
    this.question = element("div", { class: "question", dir: "auto" });
    this.editButton = tool("edit", "Edit the question", () => this.edit());
    this.editButton.classList.add("when-idle");
    this.asked = element("div", { class: "asked" }, this.editButton, this.question);
    this.reasoning = element("div", { dir: "auto" });
    this.fold = element(
      "details",
      { class: "reasoning" },
      element("summary", {}, "Reasoning"),
      this.reasoning,
    );
    this.answer = element("div", { class: "answer", dir: "auto" });
    this.progress = element("div");
    this.notes = element("div", { class: "notes muted" });
    this.ending = element("p");
    this.resumeButton = element(
      "button",
      { class: "button", click: () => actions.resume() },
      icon("play"),
      "Continue",
    );
    this.notice = element("div", {}, this.ending, this.resumeButton);
    this.copyButton = tool("copy", "Copy the answer", () => copy(this.turn.text, this.copyButton));
    const retry = tool("retry", "Retry", () => actions.replace(this.turn.position, {}));
    retry.classList.add("when-idle");
    this.facts = element("span", { class: "muted" });
    this.tools = element("div", { class: "after" }, this.copyButton, retry, this.facts);
    const heading = (text) => element("h2", { class: "unseen" }, text);
    this.node = element(
      "article",
      { class: "turn" },
      [heading("You asked"), this.files, this.asked],
      [
        heading("The model answered"),
        this.fold,
        this.answer,
        this.notes,
        this.progress,
        this.notice,
        this.tools,
      ],
    );
  }

  show(turn) {
    const before = this.turn;
    const isRunning = turn.state === "running";
    this.turn = turn;
    this.node.dataset.state = turn.state;
    this.#showFiles(turn.files);
    if (turn.question !== before.question) patch(this.question, turn.question);
    if (turn.reasoning !== before.reasoning) patch(this.reasoning, turn.reasoning?.trim());
    if (turn.html !== before.html) showAnswer(this.answer, turn.html);
    this.fold.hidden = !turn.reasoning;
    patch(
      this.notes,
      turn.notes.map((note) => element("p", {}, sentence(note))),
    );
    patch(this.progress, isRunning && activityView(turn.activity));

    const ending = turn.is_damaged
      ? DAMAGED
      : (turn.state === "failed" && turn.error) || ENDINGS[turn.state];
    const isEmpty = turn.state === "done" && !turn.text;
    this.notice.hidden = !ending && !isEmpty;
    this.notice.className = turn.is_damaged || turn.state === "failed" ? "notice alarm" : "notice";
    patch(
      this.ending,
      this.notice.hidden ? "" : sentence(ending ?? "The model ended without an answer."),
    );
    this.resumeButton.hidden = turn.is_damaged || isEmpty;

    this.tools.hidden = isRunning || turn.is_damaged;
    this.copyButton.hidden = !turn.text;
    const { model, tokens, seconds } = turn;
    patch(
      this.facts,
      listed(
        model && shortName(model),
        tokens && counted(tokens, "token"),
        seconds && duration(seconds),
      ),
    );
  }

  /** A chip stays for as long as its file does, so that no image is fetched twice. */
  #showFiles(files) {
    const identity = ({ name, bytes, image }) => JSON.stringify([name, bytes, image?.digest]);
    const old = [...this.#chips];
    this.#chips = files.map((file) => {
      const index = old.findIndex((chip) => identity(chip.file) === identity(file));
      const [chip] = index < 0 ? [this.#chipOf(file)] : old.splice(index, 1);
      chip.showRows(file.image?.rows);
      return chip;
    });
    arrange(
      this.files,
      this.#chips.map((chip) => chip.node),
    );
  }

  /** Its button shows while the question is edited. */
  #chipOf(file) {
    const remove = tool("close", `Remove ${file.name}`, () => {
      chip.node.hidden = true;
      this.#editor.querySelector("textarea").focus();
    });
    const chip = new Chip(file, () => this.actions.image(file.image.digest), remove);
    return chip;
  }

  edit() {
    if (this.#editor) return this.#editor.querySelector("textarea").focus();
    const box = element("textarea", { rows: 1, dir: "auto", "aria-label": "Edited question" });
    const close = () => {
      this.#editor.remove();
      this.#editor = null;
      this.asked.hidden = false;
      this.files.classList.remove("is-edited");
      for (const chip of this.#chips) chip.node.hidden = false;
    };
    const cancel = () => {
      close();
      this.editButton.focus();
    };
    const submit = async (event) => {
      event.preventDefault();
      const { position, is_damaged } = this.turn;
      if (
        await this.actions.replace(position, {
          question: box.value,
          dropped: this.#chips.flatMap((chip, index) => (chip.node.hidden ? [index] : [])),
          ...(is_damaged && { files: [] }),
        })
      )
        close();
    };
    this.#editor = element(
      "form",
      {
        class: "editor",
        submit,
        keydown: (event) => event.key === "Escape" && !isComposing(event) && cancel(),
      },
      box,
      element(
        "div",
        { class: "buttons" },
        element("button", { type: "button", class: "button", click: cancel }, "Cancel"),
        element("button", { class: "button primary" }, "Ask again"),
      ),
    );
    this.asked.hidden = true;
    this.files.classList.add("is-edited");
    this.asked.after(this.#editor);
    box.value = this.turn.question;
    sendOnEnter(box);
    fit(box);
    box.focus();
  }
}
