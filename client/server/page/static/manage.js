// Names, exports and deletes a conversation.

import { call, chatPath, get } from "./api.js";
import { confirmLoss, showDialog } from "./dialogs.js";
import { byId, element, patch, sentence } from "./dom.js";
import { counted } from "./format.js";

export const titleOf = (chat) => (chat.is_named ? chat.name : chat.title) || "Untitled";

export function rename(chat) {
  byId("name").value = chat.is_named ? chat.name : "";
  patch(byId("naming-error"));
  return showDialog(byId("naming"), () =>
    call("PATCH", chatPath(chat.id), { name: byId("name").value.trim() }).then(
      () => true,
      (error) => patch(byId("naming-error"), sentence(error.message)),
    ),
  );
}

export async function download(chat) {
  const { name, markdown } = await get(chatPath(chat.id, "/export"));
  const href = URL.createObjectURL(new Blob([markdown], { type: "text/markdown" }));
  element("a", { href, download: `${name}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Tells whether it was deleted. */
export async function remove(chat) {
  const text = `“${titleOf(chat)}” has ${counted(chat.turns, "turn")}. This cannot be undone.`;
  if (!(await confirmLoss("Delete this conversation?", text, "Delete"))) return false;
  await call("DELETE", chatPath(chat.id));
  return true;
}
