// The model picker and the dialog of options. Settings are {model, system, effort, options}.

import { showDialog } from "./dialogs.js";
import { byId, element, patch } from "./dom.js";
import { shortName } from "./format.js";

const form = byId("options").querySelector("form");
const numbers = [...form.querySelectorAll("input[type=number]")];

export function showModels(models, chosen) {
  const all = models.some((model) => model.name === chosen)
    ? models
    : [...models, { name: chosen }];
  const isClear = new Set(all.map((model) => shortName(model.name))).size === all.length;
  const option = ({ name, is_loaded }) =>
    element(
      "option",
      { value: name },
      isClear ? shortName(name) : name,
      is_loaded === false && " (not loaded)",
    );
  patch(byId("model"), all.map(option));
  if (byId("model").value !== chosen) byId("model").value = chosen;
}

function fill({ system, effort, options }) {
  form.elements.system.value = system ?? "";
  form.elements.effort.value = effort ?? "";
  for (const input of numbers) input.value = options[input.name] ?? "";
}

/** The changed settings, or null if the user cancels. */
export async function askOptions(settings, defaults, thinks) {
  fill(settings);
  for (const field of form.querySelectorAll(".thinking")) field.hidden = thinks === false;
  byId("reset-options").onclick = () => fill(defaults);
  if (!(await showDialog(byId("options")))) return null;
  const options = { ...settings.options };
  for (const { name, value, valueAsNumber } of numbers) {
    if (value === "") delete options[name];
    else options[name] = valueAsNumber;
  }
  const { system, effort } = form.elements;
  return {
    model: settings.model,
    system: system.value || null,
    effort: effort.value || null,
    options,
  };
}
