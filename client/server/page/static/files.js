// Attached files: reading them, and their chips.

import { element, icon } from "./dom.js";
import { counted, size } from "./format.js";

export const fileChip = (file, ...more) =>
  element(
    "li",
    {},
    icon("file"),
    element("bdi", { title: file.name }, file.name),
    element("span", { class: "muted" }, size(file.bytes)),
    ...more,
  );

/** Throws a sentence if `file` cannot join those that are `attached`. */
export function checkRoom(file, attached, limits) {
  if (attached.length >= limits.files) {
    throw new Error(
      `A question takes at most ${counted(limits.files, "file")}, so ${file.name} was left out.`,
    );
  }
  if (attached.reduce((sum, each) => sum + each.bytes, file.size) > limits.file_bytes) {
    const most = size(limits.file_bytes);
    throw new Error(
      `${file.name} is too large: the files may have ${most} together. Attach a part of it.`,
    );
  }
}

export function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () =>
      resolve({
        name: file.name,
        bytes: file.size,
        data: reader.result.split(";base64,")[1] ?? "",
      });
    reader.onerror = () =>
      reject(new Error(`${file.name} cannot be read. If it is a folder, attach the files in it.`));
    reader.readAsDataURL(file);
  });
}
