// What the boxes for a question share: they grow with their text, and Enter sends.

/** An on-screen keyboard has no Shift+Enter, and covers half of the page when it opens. */
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function fit(box) {
  // The parent keeps its height meanwhile, or the conversation above would lose its place.
  const { style } = box.parentElement;
  style.minHeight = `${box.parentElement.offsetHeight}px`;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  style.minHeight = "";
}

/** An input method's own keys are not ours. Safari tells them only by this key code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export function sendOnEnter(box) {
  box.addEventListener("input", () => fit(box));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (isTouch() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}
