// Shows an answer's HTML, which the server rendered from Markdown. Nothing else is parsed as HTML.

import { copy } from "./clipboard.js";
import { element, icon, patch } from "./dom.js";

export function showAnswer(target, html) {
  const template = element("template");
  template.innerHTML = html;
  const { content } = template;
  for (const link of content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  }
  for (const table of content.querySelectorAll("table"))
    wrap(table, element("div", { class: "table", tabindex: 0 }));
  for (const block of content.querySelectorAll("pre")) {
    const language = block.firstElementChild?.className.replace("language-", "");
    const button = element(
      "button",
      { class: "tool", "aria-label": "Copy the code", title: "Copy the code" },
      icon("copy"),
    );
    block.tabIndex = 0;
    wrap(
      block,
      element(
        "div",
        { class: "code" },
        element("div", { class: "code-head" }, element("span", {}, language), button),
      ),
    );
  }
  patch(target, [...content.childNodes]);
}

function wrap(node, wrapper) {
  node.replaceWith(wrapper);
  wrapper.append(node);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest(".code-head button");
  // Without the last line break, which would run a command that is pasted into a shell.
  if (button)
    copy(button.closest(".code").querySelector("pre").textContent.replace(/\n$/, ""), button);
});
