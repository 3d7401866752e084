// What is typed, attached and chosen but not yet sent, for each conversation.

import { dropContentsExcept } from "./contents.js";
import { forgetAll, lasting, thisTab } from "./storage.js";

const KEY = /^draft\.\w+\.(.+)$/;

const held = new Map();
let shelf = lasting;

/** Where the server keeps nothing, a draft ends with its tab. */
export function keepDrafts(isKept) {
  shelf = isKept ? lasting : thisTab;
}

export const areDraftsKept = () => shelf === lasting;

/** A new conversation's `id` is null. `settings` is null until the user changes one. */
export function draftOf(id) {
  const stored = (part) => shelf.get(`draft.${part}.${id ?? ""}`);
  if (!held.has(id))
    held.set(id, {
      text: stored("text") ?? "",
      files: stored("files") ?? [],
      settings: stored("settings"),
    });
  return held.get(id);
}

/** Each part is stored apart, so that files which do not fit cannot take the text with them. */
export function changeDraft(id, parts) {
  Object.assign(draftOf(id), parts);
  for (const [part, value] of Object.entries(parts)) {
    shelf.set(`draft.${part}.${id ?? ""}`, value?.length === 0 ? null : value);
  }
  if (parts.files) dropUnusedContents();
}

export const clearDraft = (id) => changeDraft(id, { text: "", files: [], settings: null });

/** Those of conversations that were deleted or forgotten. */
export function dropDraftsExcept(ids) {
  for (const key of shelf.keys()) {
    const id = key.match(KEY)?.[1];
    if (id && !ids.has(id)) shelf.set(key, null);
  }
  dropUnusedContents();
}

/** With the token. */
export function forgetDrafts() {
  held.clear();
  forgetAll();
  return dropUnusedContents();
}

/** Other tabs' drafts count too. */
const dropUnusedContents = () =>
  dropContentsExcept(() => {
    const stored = lasting.keys().filter((key) => key.startsWith("draft.files."));
    const lists = [...stored.map(lasting.get), ...[...held.values()].map((draft) => draft.files)];
    return new Set(lists.flat().map((file) => file?.key));
  });
