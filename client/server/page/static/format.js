// Numbers, sizes and times in words, as the commands print them.

export const number = (value) => value.toLocaleString("en");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const listed = (...parts) => parts.filter(Boolean).join(" · ");

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function size(bytes) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  let value = Math.round(bytes);
  for (; value >= 999.5 && units.length > 1; units.shift()) value /= 1000;
  return `${Number(value.toPrecision(3))} ${units[0]}`;
}

export function duration(seconds) {
  for (const [unit, length] of [
    ["days", 86400],
    ["h", 3600],
    ["min", 60],
  ]) {
    if (seconds >= 2 * length) return `${Math.round(seconds / length)} ${unit}`;
  }
  return `${Math.max(1, Math.round(seconds))} s`;
}

/** Only none is 0%, and only all is 100%. */
export function percent(part, whole) {
  if (!part || part >= whole) return part ? "100%" : "0%";
  return `${Math.min(99, Math.max(1, Math.round((100 * part) / whole)))}%`;
}

export function speed(secondsPerToken) {
  const rounded = (value) => number(Number(value.toPrecision(2)));
  return secondsPerToken > 1
    ? `${rounded(secondsPerToken)} s a token`
    : `${rounded(1 / secondsPerToken)} tokens/s`;
}

/** The last part of a repo's name or of a folder's path. */
export const shortName = (model) => model.split("/").findLast(Boolean) ?? model;
