// The open conversation: keeps it in step with the server, and sends what the user does to it.

import { phaseName } from "./activity.js";
import { ApiError, call, chatPath, get, getImage } from "./api.js";
import { Composer, showProblem } from "./composer.js";
import { confirmLoss } from "./dialogs.js";
import { announce, byId, patch, sentence, setTitle } from "./dom.js";
import { changeDraft, clearDraft, draftOf } from "./drafts.js";
import { asSent } from "./files.js";
import { counted } from "./format.js";
import { download, remove, rename, titleOf } from "./manage.js";
import { Poller } from "./poller.js";
import { chatAddress, go } from "./routes.js";
import { Transcript } from "./transcript.js";
import { ENDINGS } from "./turn.js";

const RUNNING_MS = 250;
const IDLE_MS = 2000;
const MOST_TURNS = 100;
const MOST_SPOKEN = 1500;

export class ChatView {
  id = null;
  #chat = null;
  #isBusy = false;
  #phase = null;

  /** `changed` is called when the list of conversations is out of date. */
  constructor(changed) {
    this.changed = changed;
    this.poller = new Poller(
      (isOutdated) => this.#look(isOutdated),
      (error) => this.#showError(error),
    );
    this.transcript = new Transcript({
      replace: (position, changes) => this.#replace(position, changes),
      resume: () => this.#change(() => this.#post("/continue")),
      image: (digest) => getImage(chatPath(this.id, `/images/${digest}`)),
    });
    this.composer = new Composer({
      send: () => this.#send(),
      stop: () => this.#change(() => this.#post("/stop")),
      editLast: () => this.#chat?.state !== "running" && this.transcript.last?.edit(),
    });
    byId("rename").addEventListener("click", () => this.#change(() => rename(this.#chat)));
    byId("export").addEventListener("click", () => this.#change(() => download(this.#chat)));
    byId("delete").addEventListener("click", () => this.#change(() => this.#delete()));
  }

  setInfo(info) {
    this.composer.info = info;
    this.composer.show();
    byId("not-kept").hidden = info.is_kept;
  }

  /** A new conversation's `id` is null. */
  open(id) {
    this.close();
    this.id = id;
    byId("chat").hidden = false;
    byId("welcome").hidden = id !== null;
    patch(byId("chat-note"), id !== null && "Loading…");
    setTitle(id === null ? "New chat" : "Conversation");
    showProblem();
    this.composer.open(id);
    this.composer.show(null);
    this.composer.focus();
    if (id !== null) this.poller.start();
  }

  close() {
    this.poller.stop();
    this.id = this.#chat = this.#phase = null;
    this.transcript.clear();
    byId("chat").hidden = byId("chat-tools").hidden = true;
  }

  async #look(isOutdated) {
    const [id, known] = [this.id, this.#chat];
    let chat = known && (await get(chatPath(id, `?start=${Math.max(0, known.turns - 1)}`)));
    const isRevised = !known || chat.revision !== known.revision;
    if (isRevised) chat = await get(chatPath(id));
    if (isOutdated()) return;
    this.transcript.showLatest(chat, isRevised);
    this.#show(chat);
    if (known && (isRevised || chat.state !== known.state)) this.changed();

    // Earlier turns follow in the background, so that the browser's own search finds them.
    const end = this.transcript.start;
    if (end > 0) {
      const earlier = await get(chatPath(id, `?start=${Math.max(0, end - MOST_TURNS)}&end=${end}`));
      if (!isOutdated() && earlier.revision === chat.revision) this.transcript.showEarlier(earlier);
      return 0;
    }
    return chat.state === "running" ? RUNNING_MS : IDLE_MS;
  }

  #show(chat) {
    this.#chat = chat;
    setTitle(titleOf(chat));
    patch(byId("chat-note"));
    byId("chat-tools").hidden = false;
    byId("turns").classList.toggle("is-running", chat.state === "running");
    this.composer.show(chat);
    this.#announce();
  }

  /** Each phase once, and the answer when it is whole. */
  #announce() {
    const { turn, answer } = this.transcript.last ?? {};
    const phase = turn?.state === "running" ? phaseName(turn.activity) : null;
    if (phase && phase !== this.#phase) announce(phase);
    if (turn && !phase && this.#phase) {
      announce(
        turn.error ||
          ENDINGS[turn.state] ||
          `Answered: ${answer.textContent.slice(0, MOST_SPOKEN)}`,
      );
    }
    this.#phase = phase;
  }

  #showError(error) {
    if (error.status === 404) {
      const [old, moved] = [this.id, draftOf(null)];
      const { text, files } = draftOf(old);
      changeDraft(null, {
        text: [moved.text, text].filter(Boolean).join("\n\n"),
        files: [...moved.files, ...files],
      });
      clearDraft(old);
      go(chatAddress(null), { isReplacing: true });
      showProblem("That conversation is no longer there. Ask here to start a new one.");
      this.changed();
    } else if (error.status) {
      patch(byId(this.#chat ? "problem" : "chat-note"), sentence(error.message));
    }
  }

  #post(rest, body) {
    return call("POST", chatPath(this.id, rest), body);
  }

  /** Does one thing at a time, and then catches up. Tells whether it worked. */
  async #change(work) {
    if (this.#isBusy) return false;
    this.#isBusy = true;
    byId("composer").setAttribute("aria-busy", true);
    showProblem();
    try {
      await work();
      return true;
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      showProblem(error.message);
      return false;
    } finally {
      this.#isBusy = false;
      byId("composer").removeAttribute("aria-busy");
      this.changed();
      this.poller.now();
    }
  }

  /** Posts a question. Its answer is announced even if it is whole by the first look. */
  async #ask(id, body) {
    const chat = await call("POST", id === null ? "chats" : chatPath(id, "/turns"), {
      ...this.composer.settings,
      ...body,
    });
    changeDraft(id, { settings: null });
    if (id === this.id && !byId("chat").hidden) {
      if (id === null) go(chatAddress(chat.id), { isReplacing: true });
      this.#phase = phaseName(null);
      this.transcript.showLatest(chat, true);
      this.#show(chat);
      this.transcript.toEnd();
    }
  }

  #send() {
    const [id, chat] = [this.id, this.#chat];
    if (id !== null && !chat) return showProblem("Wait until the conversation has loaded.");
    if (chat?.state === "running")
      return showProblem("Wait for the answer, or stop it. Your question stays here.");
    const { text, files } = draftOf(id);
    const place = chat && { revision: chat.revision, position: chat.turns };
    return this.#change(async () => {
      this.composer.box.readOnly = true;
      try {
        await this.#ask(id, {
          question: text,
          files: await Promise.all(files.map(asSent)),
          ...place,
        });
      } finally {
        this.composer.box.readOnly = false;
      }
      changeDraft(id, {
        text: "",
        files: draftOf(id).files.filter((file) => !files.includes(file)),
      });
      this.composer.open(this.id);
      this.composer.show();
    });
  }

  /** With no `changes` to the question or its files, it is a retry. */
  async #replace(position, changes) {
    const { id, revision, turns } = this.#chat;
    const later = turns - position - 1;
    const lost = later > 1 ? counted(later, "turn") : "turn";
    const text = `The ${lost} after this one will be deleted.`;
    if (later > 0 && !(await confirmLoss("Ask again from here?", text, "Delete and ask")))
      return false;
    const isAsked = await this.#change(() => this.#ask(id, { ...changes, revision, position }));
    if (isAsked) this.composer.focus();
    return isAsked;
  }

  async #delete() {
    const chat = this.#chat;
    if (!(await remove(chat))) return;
    clearDraft(chat.id);
    go(chatAddress(null), { isReplacing: true });
    announce("Deleted");
  }
}
