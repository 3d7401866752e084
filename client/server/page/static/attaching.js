// The files of the question that is being written: taking them in, and what its images cost.

import { call } from "./api.js";
import { Chip } from "./chips.js";
import { announce, arrange, byId, tool } from "./dom.js";
import { changeDraft, draftOf } from "./drafts.js";
import { blobOf, checkFile, takeFile } from "./files.js";
import { counted } from "./format.js";

export class AttachedFiles {
  #id = null;
  #chips = new Map();
  #model = null;
  #counted = null;
  #isRefused = false;
  /** Until all that were handed over are read and checked. */
  settled = Promise.resolve();

  /** `owner` has `limits()`, `changed()` and `showProblem(text)`. */
  constructor(owner) {
    this.owner = owner;
    const view = byId("chat");
    for (const [button, picker] of [
      ["attach", "picker"].map(byId),
      ["attach-images", "image-picker"].map(byId),
    ]) {
      button.addEventListener("click", () => picker.click());
      picker.addEventListener("change", () => {
        this.#attach(picker.files);
        picker.value = "";
      });
    }
    window.addEventListener("paste", (event) => {
      const isElsewhere = event.target.closest?.("dialog, input, .editor");
      if (!view.offsetParent || isElsewhere || !meansFiles(event.clipboardData)) return;
      event.preventDefault();
      this.#attach(event.clipboardData.files);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      window.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        view.classList.toggle("is-dropping", type === "dragover");
        if (type === "drop" && view.offsetParent) this.#attach(event.dataTransfer.files);
      });
    }
  }

  open(id) {
    this.#id = id;
    this.#model = this.#counted = null;
    this.#isRefused = false;
    this.#show();
  }

  /** `model` is {name, is_loaded}, or null while it is not known. */
  setModel(model) {
    this.#model = model;
    this.#count();
  }

  #show() {
    const { files } = draftOf(this.#id);
    const chipOf = (file) => {
      const remove = tool("close", `Remove ${file.name}`, () => this.#remove(file));
      return new Chip(file, () => blobOf(file), remove);
    };
    this.#chips = new Map(files.map((file) => [file, this.#chips.get(file) ?? chipOf(file)]));
    arrange(
      byId("attached"),
      [...this.#chips.values()].map((chip) => chip.node),
    );
    this.owner.changed();
    this.#count();
  }

  #remove(file) {
    changeDraft(this.#id, { files: draftOf(this.#id).files.filter((each) => each !== file) });
    this.#clearProblem();
    this.#show();
    byId("attach").focus();
  }

  #attach(list) {
    const [id, files] = [this.#id, [...list]];
    this.settled = this.settled.then(async () => {
      this.#clearProblem();
      for (const file of files) await this.#take(id, file);
    });
  }

  async #take(id, picked) {
    let file;
    const add = (taken) => changeDraft(id, { files: [...draftOf(id).files, (file = taken)] });
    try {
      if (await takeFile(picked, draftOf(id).files, this.owner.limits(), add)) {
        this.#show();
        await checkFile(file).finally(() => changeDraft(id, { files: draftOf(id).files }));
      }
      announce(`Attached ${picked.name}`);
    } catch (error) {
      this.owner.showProblem(error.message);
    }
    this.#chips.delete(file); // The check has told what it is.
    this.#show();
    byId("attached").scrollTop = byId("attached").scrollHeight;
  }

  /** A model's refusal comes back if it still holds. */
  #clearProblem() {
    if (this.#isRefused) this.#counted = null;
    this.#isRefused = false;
    this.owner.showProblem();
  }

  /** Asks again only when the images or the model have changed. */
  async #count() {
    const chips = [...this.#chips.values()].filter((chip) => chip.file.image);
    const images = chips.map(({ file: { image } }) => ({
      width: image.width,
      height: image.height,
    }));
    const key = JSON.stringify([this.#model, images]);
    if (key === this.#counted) return;
    this.#counted = key;
    if (!this.#model || !images.length) return;
    const told = await call("POST", "files/rows", { model: this.#model.name, images }).catch(
      (error) => ({ error }),
    );
    if (key !== this.#counted) return;
    chips.forEach((chip, index) => chip.showRows(told.rows?.[index]));
    if (told.error?.status === 0) this.#counted = null;
    else if (told.error || this.#isRefused) this.owner.showProblem(told.error?.message);
    this.#isRefused = Boolean(told.error);
    if (told.rows) {
      const rows = told.rows.reduce((sum, each) => sum + each);
      announce(
        `${counted(images.length, "image")} attached, for ${counted(rows, "row")} of the prompt`,
      );
    }
  }
}

/** Office programs add a picture of the text that was copied. A copied image adds only its name. */
function meansFiles(clipboard) {
  const [files, text] = [[...clipboard.files], clipboard.getData("text/plain").trim()];
  if (!files.length) return false;
  const isName = files.some((file) => text.endsWith(file.name)) || /^https?:\/\/\S+$/.test(text);
  return !text || isName || !files[0].type.startsWith("image/");
}
