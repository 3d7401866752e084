// The bytes of files that are attached but not sent. A photo is too large for `localStorage`.

const STORE = "contents";

const held = new Map();
let opened;

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** Gives undefined if the browser refuses, as when it is full. They then last as long as the tab. */
async function inStore(work) {
  try {
    if (!opened) {
      const request = indexedDB.open("deltafin");
      request.onupgradeneeded = () => request.result.createObjectStore(STORE);
      opened = outcome(request);
    }
    const transaction = (await opened).transaction(STORE, "readwrite");
    const ended = new Promise(
      (resolve) => (transaction.oncomplete = transaction.onabort = resolve),
    );
    const result = await outcome(work(transaction.objectStore(STORE)));
    await ended;
    return result;
  } catch {
    return undefined;
  }
}

/** An ArrayBuffer, since Safari's private windows store no Blob. */
export function keepContents(key, buffer) {
  held.set(key, buffer);
  return inStore((store) => store.put(buffer, key));
}

export const contentsOf = async (key) => held.get(key) ?? inStore((store) => store.get(key));

/** `inUse` gives the keys to keep. It is asked late, since a file may be attached meanwhile. */
export async function dropContentsExcept(inUse) {
  const stored = (await inStore((store) => store.getAllKeys())) ?? [];
  const used = inUse();
  for (const key of new Set([...stored, ...held.keys()])) {
    if (used.has(key)) continue;
    held.delete(key);
    await inStore((store) => store.delete(key));
  }
}
