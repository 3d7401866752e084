// The turns on the screen, and the reader's place among them.

import { byId } from "./dom.js";
import { TurnView } from "./turn.js";

const NEAR_PX = 32;

export class Transcript {
  /** By position, with no gap from `start` on. */
  #views = [];
  #wasAtEnd = true;
  start = 0;

  constructor(actions) {
    this.actions = actions;
    this.scroller = byId("scroller");
    // A scroll that is told between a change of height and its observer is not the reader's.
    let height;
    this.scroller.addEventListener(
      "scroll",
      () => this.scroller.clientHeight === height && this.#notePlace(),
    );
    // The question's box grows, or a phone's keyboard opens.
    new ResizeObserver(() => {
      height = this.scroller.clientHeight;
      if (this.#wasAtEnd) this.toEnd();
      else this.#notePlace();
    }).observe(this.scroller);
    byId("to-end").addEventListener("click", () => {
      this.toEnd();
      this.scroller.focus();
    });
  }

  get last() {
    return this.#views.at(-1);
  }

  clear() {
    this.#views = [];
    this.start = 0;
    byId("turns").replaceChildren();
    this.#notePlace();
  }

  /** Shows a conversation's last turns. An edit drops all later ones, so if the first of these is
   * as it was, those before it are too. */
  showLatest({ start, items, turns }, isRevised) {
    const isAtEnd = this.#isAtEnd();
    const known = this.#views[start]?.turn;
    const isSame =
      known && known.asked_at === items[0]?.asked_at && known.question === items[0].question;
    if (isRevised && !isSame && !(known && start === 0)) {
      this.clear();
      this.start = start;
    }
    for (const view of this.#views.splice(turns)) view?.node.remove();
    for (const turn of items) {
      if (!this.#views[turn.position]) byId("turns").append(this.#add(turn));
      else this.#views[turn.position].show(turn);
    }
    if (isAtEnd) this.toEnd();
    else this.#notePlace();
  }

  showEarlier({ start, items }) {
    const fromEnd = this.scroller.scrollHeight - this.scroller.scrollTop;
    byId("turns").prepend(...items.map((turn) => this.#add(turn)));
    this.start = start;
    this.scroller.scrollTop = this.scroller.scrollHeight - fromEnd;
  }

  toEnd() {
    this.scroller.scrollTop = this.scroller.scrollHeight;
    this.#notePlace();
  }

  #add(turn) {
    const view = (this.#views[turn.position] = new TurnView(this.actions));
    view.show(turn);
    return view.node;
  }

  #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.scroller;
    return scrollHeight - scrollTop - clientHeight < NEAR_PX;
  }

  #notePlace() {
    this.#wasAtEnd = byId("to-end").hidden = this.#isAtEnd();
  }
}
