// Calls the server's routes with the token.

import { lasting } from "./storage.js";

const PATIENCE_MS = 20_000;
const IMAGE_PATIENCE_MS = 300_000;
const MOST_REMEMBERED = 8;
const GONE = "The server did not answer. Try again when it is back.";

/** Tells when the server is "gone", is "there", or has "refused" the token. */
export const connection = new EventTarget();

let token = lasting.get("token");

export class ApiError extends Error {
  /** `status` is 0 if the server was not reached. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The last few replies by their paths. The browser's own cache would put them on the disk. */
const remembered = new Map();

async function resultOf(response, path, known) {
  if (response.status === 304) return known.result;
  const type = response.headers.get("Content-Type");
  if (type?.startsWith("image/")) return response.blob();
  const result = type?.includes("json") ? await response.json() : null;
  const tag = response.headers.get("ETag");
  if (tag && path) {
    remembered.delete(path);
    remembered.set(path, { tag, result });
    if (remembered.size > MOST_REMEMBERED) remembered.delete(remembered.keys().next().value);
  }
  return result;
}

async function send(method, path, body, key, patience = PATIENCE_MS) {
  const isLook = method === "GET";
  const known = isLook && remembered.get(path);
  let response, result;
  try {
    response = await fetch(`/page/api/${path}`, {
      method,
      headers: {
        ...(key && { Authorization: `Bearer ${key}` }),
        ...(body && { "Content-Type": "application/json" }),
        ...(known && { "If-None-Match": known.tag }),
      },
      body: body && JSON.stringify(body),
      cache: "no-store",
      // A connection can die without a word while a phone sleeps.
      signal: isLook ? AbortSignal.timeout(patience) : null,
    });
    result = await resultOf(response, isLook && path, known);
  } catch {
    response = null;
  }
  // A proxy answers for a server that is gone, but not in JSON.
  const isGone = !response || (!result && [502, 503, 504].includes(response.status));
  connection.dispatchEvent(new Event(isGone ? "gone" : "there"));
  if (isGone) throw new ApiError(0, GONE);
  if (response.status < 400) return result;
  const message =
    result?.error?.message ?? `The server failed with status ${response.status}. Its log says why.`;
  throw new ApiError(response.status, message);
}

export async function call(method, path, body, patience) {
  const used = token;
  try {
    return await send(method, path, body, used, patience);
  } catch (error) {
    if (error.status === 401 && used === token) connection.dispatchEvent(new Event("refused"));
    throw error;
  }
}

export const get = (path) => call("GET", path);

export const getImage = (path) => call("GET", path, null, IMAGE_PATIENCE_MS);

export const chatPath = (id, rest = "") => `chats/${encodeURIComponent(id)}${rest}`;

/** Keeps `candidate` if the server takes it, so that a wrong link cannot displace a good token. */
export async function tryToken(candidate) {
  if (!/^[ -~]+$/.test(candidate)) return false; // No header could carry it.
  try {
    await send("GET", "info", null, candidate);
  } catch (error) {
    if (error.status === 401) return false;
    throw error;
  }
  token = candidate;
  lasting.set("token", token);
  return true;
}
