// Files that are about to be sent: their limits, and their bytes.
// One is {name, bytes, isImage}, with its `data` in base64 or the `key` of its contents. The
// server's check adds `image`, or else `problem`.

import { ApiError, call } from "./api.js";
import { contentsOf, keepContents } from "./contents.js";
import { areDraftsKept } from "./drafts.js";
import { counted, size } from "./format.js";

const IMAGE = /^(\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a)/s;
const HEAD_BYTES = 1024;

const unreadable = (file) =>
  new Error(`${file.name} cannot be read. If it is a folder, attach the files in it.`);

/** Throws a sentence if `file` cannot join those that are `attached`. */
function checkRoom(file, attached, limits) {
  if (attached.length >= limits.files) {
    throw new Error(
      `A question takes at most ${counted(limits.files, "file")}, so ${file.name} was left out.`,
    );
  }
  const alike = attached.filter((each) => !each.isImage === !file.isImage);
  const total = alike.reduce((sum, each) => sum + each.bytes, file.bytes);
  const refusal = (rule) => new Error(`${file.name} is too large: ${rule}`);
  if (!file.isImage && total > limits.file_bytes) {
    const most = size(limits.file_bytes);
    throw refusal(`text files may have ${most} together. Attach a part of it.`);
  }
  if (file.isImage && (total > limits.image_bytes || file.bytes > limits.one_image_bytes)) {
    const [one, all] = [limits.one_image_bytes, limits.image_bytes].map(size);
    throw refusal(`an image may have ${one}, and a question's ${all} together. Scale it down.`);
  }
}

function base64(buffer) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(";base64,")[1] ?? "");
    reader.readAsDataURL(new Blob([buffer]));
  });
}

/** Calls `add` with the file, and gives whether the server should look at it now. */
export async function takeFile(picked, attached, limits, add) {
  const read = (part) => part.arrayBuffer().catch(() => Promise.reject(unreadable(picked)));
  const head = String.fromCharCode(...new Uint8Array(await read(picked.slice(0, HEAD_BYTES))));
  const file = { name: picked.name, bytes: picked.size, isImage: IMAGE.test(head) };
  checkRoom(file, attached, limits);
  const buffer = await read(picked);
  if (areDraftsKept()) file.key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  else file.data = await base64(buffer);
  add(file); // First, or another tab could take its contents for abandoned.
  if (file.key) await keepContents(file.key, buffer);
  return file.isImage || head.includes("\0");
}

async function bufferOf({ name, key, data }) {
  if (!key) return Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  const buffer = await contentsOf(key);
  if (!buffer) throw new ApiError(410, `The browser has not kept ${name}: attach it again.`);
  return buffer;
}

export const blobOf = async (file) =>
  new Blob([await bufferOf(file)], { type: file.image.media_type });

export const asSent = async (file) => ({
  name: file.name,
  data: file.data ?? (await base64(await bufferOf(file))),
});

/** A server that is gone leaves it unchecked until it is sent. */
export async function checkFile(file) {
  try {
    file.image = (await call("POST", "files/check", { file: await asSent(file) })).image;
    file.isImage = Boolean(file.image);
  } catch (error) {
    if (error.status === 400) file.problem = error.message;
    throw error;
  }
}
