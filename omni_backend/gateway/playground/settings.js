// The settings' fields. One that the model does not take is hidden, and is neither checked nor sent.
import { byId } from "./dom.js";
import { Problem } from "./wording.js";

const fields = Array.from(byId("settings").querySelectorAll("input, select"));
const choices = new Map(); // for each model, the voice and the size that the user chose
let modelName = null;

/** Fills the lists of voices and sizes for a model, with what was last chosen for it. */
export function listChoices(model) {
  modelName = model.name;
  const voices = model.voices.map((voice) => new Option(voice, voice));
  const sizes = model.sizes.map((size) => new Option(size.replace("x", " × "), size));
  fillList(byId("voice"), voices);
  fillList(byId("size"), [new Option("Default", ""), ...sizes]);
}

/** Makes a voice the chosen one, from when the lists are next filled. */
export function chooseVoice(name) {
  choices.set(modelName, { ...choices.get(modelName), voice: name });
}

function fillList(list, options) {
  const chosen = choices.get(modelName)?.[list.id];
  list.replaceChildren(...options);
  if (options.some((option) => option.value === chosen)) {
    list.value = chosen;
  }
}

export function showSettings(names) {
  for (const field of fields) {
    field.closest("label").hidden = !names.includes(field.id);
  }
  byId("settings").hidden = names.length === 0;
}

/** Returns the settings by name, with null for one that is empty or hidden. Throws if a visible one is invalid. */
export function readSettings() {
  const values = {};
  for (const field of fields) {
    values[field.id] = field.closest("label").hidden ? null : valueOf(field);
  }
  return values;
}

function valueOf(field) {
  if (!field.validity.valid) {
    field.setAttribute("aria-invalid", "true");
    field.focus();
    throw new Problem(ruleOf(field));
  }
  if (field.value === "") {
    return null;
  }
  return field.type === "number" ? field.valueAsNumber : field.value;
}

function ruleOf(field) {
  const label = field.closest("label").textContent.trim();
  const kind = field.step === "any" ? "a number" : "a whole number";
  const largest = Number(field.max).toLocaleString("en");
  return `${label} must be ${kind} from ${field.min} to ${largest}.`;
}

byId("settings").addEventListener("input", ({ target }) => {
  target.removeAttribute("aria-invalid");
  if (target instanceof HTMLSelectElement) {
    choices.set(modelName, { ...choices.get(modelName), [target.id]: target.value });
  }
});
