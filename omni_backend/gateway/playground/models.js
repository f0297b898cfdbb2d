// Loads the list of models, and the capabilities of the chosen model.
import { get } from "./api.js";
import { byId } from "./dom.js";
import { Problem } from "./wording.js";

const list = byId("model");

/** Makes the list show the server's models, and keeps the choice if it is still among them. */
export async function refreshModels() {
  const { data } = await get("v1/models");
  // The page has no task for an embedding model.
  const names = data.filter((model) => model.kind !== "embedding").map((model) => model.id);
  const shown = Array.from(list.options, (option) => option.value);
  // Replacing the options would close the list under a user who is choosing from it.
  if (JSON.stringify(names) !== JSON.stringify(shown)) {
    const chosen = list.value;
    const options = names.map((name) => new Option(name, name));
    list.replaceChildren(...options);
    list.selectedIndex = Math.max(names.indexOf(chosen), 0);
  }
  if (names.length === 0) {
    throw new Problem(data.length === 0 ? "The server has no models loaded." : "This page cannot call embedding models.");
  }
}

export function chosenName() {
  return list.value;
}

/** Returns a model's name, task, inputs, sizes, previews and voices, and its `stored_voices` if it can clone. */
export async function describeModel(name) {
  const capabilities = await get(`capabilities?model=${encodeURIComponent(name)}`);
  return { name, ...capabilities };
}
