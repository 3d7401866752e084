// Shows how far a running request has come.

import { element } from "./dom.js";
import { counted, duration, listed, number, speed } from "./format.js";

const PHASES = {
  loading: "Loading the model",
  queued: "Waiting for its turn",
  prompt: "Reading the prompt",
  thinking: "Thinking",
  answer: "Writing",
  parked: "Parked until its client returns",
};

export const phaseName = (activity) => PHASES[activity?.phase] ?? "Starting";

export function activityView(activity) {
  const { phase, layer, layers, seconds_left: left, seconds_per_token: pace } = activity ?? {};
  const [isReading, isWriting] = [phase === "prompt", phase === "thinking" || phase === "answer"];
  // With several tokens a second the layer would only flicker.
  const hasLayer = layers > 0 && (isReading || (isWriting && !(pace && pace < 1)));
  const read = activity?.read_tokens ? `${number(activity.read_tokens)} of ` : "";
  const details = listed(
    hasLayer && `layer ${Math.min(layer + 1, layers)} of ${layers}`,
    isReading && `${read}${counted(activity.prompt_tokens, "token")}`,
    isWriting && counted(activity.output_tokens, "token"),
    isWriting && pace && speed(pace),
    left != null && (isWriting ? `at most ${duration(left)} left` : `about ${duration(left)} left`),
  );
  return element(
    "div",
    { class: "activity" },
    element("span", { class: "phase" }, phaseName(activity)),
    element("span", { class: "muted" }, details),
    hasLayer && element("progress", { max: layers, value: layer, "aria-hidden": "true" }),
  );
}
