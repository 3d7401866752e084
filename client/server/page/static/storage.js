// What this browser remembers. It may refuse, when it is full or the user forbids it.

const PREFIX = "deltafin.";

function shelf(name) {
  const attempt = (work) => {
    try {
      return work(window[name]);
    } catch {
      return null;
    }
  };
  return {
    get: (key) => attempt((items) => JSON.parse(items.getItem(PREFIX + key))),
    /** Null removes it. So does a value that does not fit, rather than leave an older one. */
    set(key, value) {
      const store = (items) => items.setItem(PREFIX + key, JSON.stringify(value)) ?? true;
      if (value == null || !attempt(store)) attempt((items) => items.removeItem(PREFIX + key));
    },
    keys: () =>
      (attempt(Object.keys) ?? [])
        .filter((key) => key.startsWith(PREFIX))
        .map((key) => key.slice(PREFIX.length)),
  };
}

export const lasting = shelf("localStorage");
export const thisTab = shelf("sessionStorage");

export function forgetAll() {
  for (const items of [lasting, thisTab]) for (const key of items.keys()) items.set(key, null);
}
