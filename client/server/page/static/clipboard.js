// Copies text, also over plain HTTP, where a page has no navigator.clipboard.

import { announce } from "./dom.js";

const SHOWN_MS = 1500;

function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  // Safari copies only while something is selected.
  getSelection().selectAllChildren(document.getElementById("title"));
  const isCopied = document.execCommand("copy");
  getSelection().removeAllRanges();
  document.removeEventListener("copy", fill);
  return isCopied;
}

export async function copy(text, button) {
  const isCopied = navigator.clipboard
    ? await navigator.clipboard.writeText(text).then(
        () => true,
        () => copyByCommand(text),
      )
    : copyByCommand(text);
  announce(isCopied ? "Copied" : "The browser does not allow copying. Select the text instead.");
  const picture = button.querySelector("use");
  picture.setAttribute("href", isCopied ? "#icon-check" : "#icon-close");
  setTimeout(() => picture.setAttribute("href", "#icon-copy"), SHOWN_MS);
}
