// Shows the page's modal dialogs.

import { byId, patch } from "./dom.js";

/** Tells whether it was submitted. It stays open for as long as `accept` gives false. */
export function showDialog(dialog, accept = () => true) {
  dialog.returnValue = "";
  dialog.querySelector("[data-cancel]").onclick = () => dialog.close();
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    if (await accept()) dialog.close("submitted");
  };
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "submitted");
  });
}

export function confirmLoss(title, text, verb) {
  patch(byId("confirm-title"), title);
  patch(byId("confirm-text"), text);
  patch(byId("confirm-button"), verb);
  return showDialog(byId("confirm"));
}
