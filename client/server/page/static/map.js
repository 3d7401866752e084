// Draws a model's experts on a canvas: layers down, experts across.

import { byId, element, patch } from "./dom.js";
import { counted, number } from "./format.js";

/** Each letter of the map, with its colour's class and its meaning. */
const PLACES = {
  M: ["memory", "In memory"],
  m: ["only-memory", "Only in memory"],
  l: ["drive", "On a drive"],
  ".": ["remote", "Remote"],
};
const GUTTER_PX = 24;
const TALLEST_PX = 380;
const TALLEST_ROW_PX = 14;

const colour = (name) => getComputedStyle(byId("store")).getPropertyValue(`--${name}`);
const countOf = (letters, letter) => letters.split(letter).length - 1;

export const key = (name, ...text) =>
  element("li", {}, element("span", { class: `swatch ${name}` }), ...text);

export class ExpertMap {
  #rows = [];
  #routed = {};
  #pointer = null;
  #drawn = "";
  #tiers = element("canvas");

  constructor() {
    this.canvas = element("canvas", { role: "img" });
    this.legend = element("ul", { class: "legend" });
    this.readout = element("p", { class: "readout muted", "aria-hidden": "true" });
    this.table = element("table");
    const summary = element("summary", {}, "The map as a table");
    this.fold = element(
      "details",
      { toggle: () => this.#showTable() },
      summary,
      element("div", { class: "table" }, this.table),
    );
    this.node = element("div", { class: "map" }, this.canvas, this.readout, this.legend, this.fold);
    for (const type of ["pointermove", "pointerdown", "pointerleave"]) {
      this.canvas.addEventListener(type, (event) => {
        if (type !== "pointerleave") this.#pointer = [event.offsetX, event.offsetY];
        else if (event.pointerType === "mouse") this.#pointer = null;
        this.#showReadout();
      });
    }
    window.addEventListener("resize", () => this.#draw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
  }

  show(map, routed) {
    this.#rows = Object.entries(map);
    this.#routed = routed;
    this.node.hidden = !this.#rows.length;
    const all = Object.values(map).join("");
    const counts = Object.entries(PLACES)
      .map(([letter, place]) => [...place, countOf(all, letter)])
      .filter((each) => each[2]);
    const lit = Object.values(routed).flat().length;
    patch(
      this.legend,
      counts.map(([name, text, count]) => key(name, text, element("b", {}, number(count)))),
      key("routed", "Just routed", element("b", {}, number(lit))),
    );
    const words = counts
      .map(([, text, count]) => `${number(count)} ${text.toLowerCase()}`)
      .join(", ");
    this.canvas.setAttribute(
      "aria-label",
      `Map of ${counted(all.length, "expert")} in ${counted(this.#rows.length, "layer")}: ${words}`,
    );
    this.#draw();
    this.#showReadout();
    this.#showTable();
  }

  get #columns() {
    return Math.max(...this.#rows.map(([, letters]) => letters.length));
  }

  #draw() {
    if (!this.#rows.length || !this.node.clientWidth) return;
    // In the screen's own pixels, since K3 has about one for each expert.
    const scale = devicePixelRatio;
    const [width, left] = [
      Math.round(this.node.clientWidth * scale),
      Math.round(GUTTER_PX * scale),
    ];
    const rowHeight = Math.max(
      1,
      Math.floor(Math.min(TALLEST_ROW_PX, TALLEST_PX / this.#rows.length) * scale),
    );
    const [height, step] = [rowHeight * this.#rows.length, (width - left) / this.#columns];
    const isCoarse = step >= 6 * scale;
    const gap = isCoarse ? Math.round(Math.min(2, step / scale / 8) * scale) : 0;
    const rowGap = isCoarse ? gap : Number(rowHeight >= 4);
    const box = (row, from, to) => {
      const [start, end] = [from, to].map(
        (expert) => left + (isCoarse ? Math.round(expert * step) : expert * step),
      );
      return [start, row * rowHeight, end - start - gap, rowHeight - rowGap];
    };

    const look = JSON.stringify([width, height, colour("memory"), this.#rows]);
    if (look !== this.#drawn) {
      this.#drawn = look;
      const context = Object.assign(this.#tiers, { width, height }).getContext("2d");
      this.#drawTiers(context, box, isCoarse);
      this.#drawLabels(context, left - 6 * scale, rowHeight, scale);
    }

    const context = Object.assign(this.canvas, { width, height }).getContext("2d");
    context.drawImage(this.#tiers, 0, 0);
    context.fillStyle = colour("routed");
    context.beginPath();
    this.#rows.forEach(([layer], row) => {
      for (const expert of this.#routed[layer] ?? []) {
        const [x, y, wide, high] = box(row, expert, expert + 1);
        // Where there is room, the tier still shows around the light.
        const rim = isCoarse ? Math.min(wide, high) / 5 : 0;
        context.roundRect(
          x + rim,
          y + rim,
          Math.max(wide, 2 * scale) - 2 * rim,
          high - 2 * rim,
          rim,
        );
      }
    });
    context.fill();
  }

  #drawTiers(context, box, isCoarse) {
    // Experts that share a pixel add up to it, rather than let the background through.
    context.globalCompositeOperation = "lighter";
    for (const [letter, [name]] of Object.entries(PLACES)) {
      context.fillStyle = colour(name);
      const pattern = new RegExp(`[${letter}]${isCoarse ? "" : "+"}`, "g");
      this.#rows.forEach(([, letters], row) => {
        for (const run of letters.matchAll(pattern))
          context.fillRect(...box(row, run.index, run.index + run[0].length));
      });
    }
  }

  #drawLabels(context, right, rowHeight, scale) {
    Object.assign(context, {
      fillStyle: colour("muted"),
      font: `${10 * scale}px system-ui, sans-serif`,
      textAlign: "right",
      textBaseline: "top",
    });
    const every = [1, 2, 4, 10, 20].find((count) => count * rowHeight >= 24 * scale) ?? 50;
    this.#rows.forEach(([layer], row) => {
      const top = row * rowHeight + Math.max(0, (rowHeight - 11 * scale) / 2);
      if (row % every === 0 && top + 10 * scale <= context.canvas.height)
        context.fillText(layer, right, top);
    });
  }

  #showReadout() {
    const [x, y] = this.#pointer ?? [-1, -1];
    const [layer, letters] =
      this.#rows[Math.floor((y / this.canvas.clientHeight) * this.#rows.length)] ?? [];
    const expert = Math.floor(
      ((x - GUTTER_PX) / (this.canvas.clientWidth - GUTTER_PX)) * this.#columns,
    );
    const place = PLACES[letters?.[expert]];
    const layers = counted(this.#rows.length, "layer");
    const axes = `${layers} down, ${counted(this.#columns, "expert")} across`;
    patch(
      this.readout,
      place ? `Layer ${layer}, expert ${expert}: ${place[1].toLowerCase()}` : axes,
    );
  }

  #showTable() {
    if (!this.fold.open) return;
    const names = ["Layer", ...Object.values(PLACES).map((place) => place[1])];
    const row = ([layer, letters]) =>
      element(
        "tr",
        {},
        element("th", { scope: "row" }, layer),
        Object.keys(PLACES).map((letter) => element("td", {}, number(countOf(letters, letter)))),
      );
    const head = element(
      "tr",
      {},
      names.map((name) => element("th", { scope: "col" }, name)),
    );
    patch(this.table, element("thead", {}, head), element("tbody", {}, this.#rows.map(row)));
  }
}
