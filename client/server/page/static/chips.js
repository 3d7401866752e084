// Shows an attached file: a text by its name, and an image with a thumbnail that opens it.

import { connection } from "./api.js";
import { showDialog } from "./dialogs.js";
import { byId, element, icon, patch } from "./dom.js";
import { counted, listed, number, size } from "./format.js";

const AHEAD = "600px";

const loaders = new WeakMap();
// A long conversation's photos are fetched only when they come near the screen.
const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      watcher.unobserve(target);
      loaders.get(target)();
    }
  },
  { scrollMargin: AHEAD },
);

const factsOf = ({ image, bytes, problem }, rows = image?.rows) =>
  image
    ? listed(`${number(image.width)} × ${number(image.height)}`, rows && counted(rows, "row"))
    : problem
      ? "cannot be sent"
      : size(bytes);

export class Chip {
  /** `load` gives an image's Blob. `more` are further elements, such as a button. */
  constructor(file, load, ...more) {
    this.file = file;
    this.facts = element("span", { class: "muted" }, factsOf(file));
    const name = element("bdi", { title: file.problem ?? file.name }, file.name);
    const parts = file.image
      ? [this.#thumbnail(load), element("span", { class: "caption" }, name, this.facts)]
      : [icon(file.problem ? "alert" : "file"), name, this.facts];
    const kind = file.image ? "image" : file.problem && "refused";
    this.node = element("li", { class: kind }, parts, more);
  }

  showRows(rows) {
    if (!this.node.classList.contains("refused")) patch(this.facts, factsOf(this.file, rows));
  }

  #thumbnail(load) {
    const { name, image } = this.file;
    // With its size, the page does not move when it arrives.
    const { width, height } = image;
    const picture = element("img", { alt: "", width, height, draggable: "false" });
    const button = element(
      "button",
      {
        type: "button",
        class: "thumbnail",
        "aria-label": `View ${name}`,
        "aria-haspopup": "dialog",
      },
      picture,
    );
    picture.style.setProperty("--ratio", width / height);
    picture.onload = picture.onerror = () => URL.revokeObjectURL(picture.src);
    button.onclick = () => this.#loaded(load, (blob) => enlarge(this.file, blob));
    const show = () =>
      this.#loaded(load, (blob) => (picture.src = URL.createObjectURL(blob)), show);
    loaders.set(button, show);
    watcher.observe(button);
    return button;
  }

  /** `again` is called when a server that was gone is back. */
  async #loaded(load, use, again) {
    try {
      await use(await load());
    } catch (error) {
      if (error.status !== 410) return connection.addEventListener("there", again, { once: true });
      this.node.className = "refused";
      this.node.querySelector(".thumbnail")?.replaceWith(icon("alert"));
      patch(this.facts, error.message);
    }
  }
}

async function enlarge(file, blob) {
  const src = URL.createObjectURL(blob);
  patch(byId("viewer-title"), file.name);
  byId("viewed").replaceChildren(element("img", { src, alt: file.name }));
  await showDialog(byId("viewer"));
  byId("viewed").replaceChildren();
  URL.revokeObjectURL(src);
}
