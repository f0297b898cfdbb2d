// The card that records a voice and stores it on the server. It fires "voiceschanged" after it stores or deletes one.
import { call, connected, postForm } from "./api.js";
import { byId, element, setUsable, showMessage } from "./dom.js";
import { record } from "./sound.js";
import { Problem, messageOf } from "./wording.js";

const MAX_RECORDING_MS = 29_000; // The server takes 30 s.

const card = byId("cloning");
const nameField = byId("clone-name");
const textField = byId("clone-text");
let model = null;
let sample = null; // the recording or the file that is to be stored
let recording = null;
let isBusy = false; // the page waits for the microphone or the server

/** Shows the card if the model can clone voices. */
export function offerCloning(described) {
  model = described;
  card.hidden = !model.stored_voices;
  if (card.hidden) {
    recording?.stop();
  }
  render();
}

function render() {
  const chosen = byId("voice").value;
  byId("clone-delete").hidden = !model.stored_voices?.includes(chosen);
  byId("clone-delete").textContent = `Delete ${chosen}`;
  byId("clone-record").textContent = recording ? "End the recording" : "Record a voice";
  setUsable(byId("clone-store"), !isBusy);
}

/** Runs one of the card's actions, and shows the message that it returns, or its problem. */
async function perform(action) {
  if (isBusy) {
    return;
  }
  isBusy = true;
  showMessage(byId("clone-problem"), "");
  byId("clone-status").textContent = "";
  render();
  try {
    byId("clone-status").textContent = (await action()) ?? "";
  } catch (error) {
    showMessage(byId("clone-problem"), messageOf(error));
  }
  isBusy = false;
  render();
}

function setSample(file) {
  sample = file;
  const earlier = byId("clone-sample").firstChild;
  if (earlier) {
    earlier.remove();
    URL.revokeObjectURL(earlier.src);
  }
  if (file) {
    const src = URL.createObjectURL(file);
    byId("clone-sample").append(element("audio", { src, controls: true, ariaLabel: "The recording" }));
  }
}

async function toggleRecording() {
  if (recording) {
    await endRecording();
    return null;
  }
  setSample(null);
  // A browser's noise suppression changes a voice, and the model would copy that.
  const plainSound = { noiseSuppression: false, echoCancellation: false };
  recording = await record(MAX_RECORDING_MS, plainSound);
  recording.ended = recording.file.then((file) => {
    recording = null;
    byId("clone-status").textContent = "";
    setSample(file);
    render();
  });
  return "Recording. Speak for 3 to 15 seconds.";
}

async function endRecording() {
  recording?.stop();
  await recording?.ended;
}

async function store() {
  await endRecording();
  const name = nameField.value.trim();
  if (!sample) {
    throw new Problem("Record a voice or choose a file first.");
  }
  if (!name) {
    nameField.focus();
    throw new Problem("Give the voice a name first.");
  }
  const isTaken = model.stored_voices.some((other) => other.toLowerCase() === name.toLowerCase());
  if (isTaken && !confirm(`Replace the stored voice ${name}? This cannot be undone.`)) {
    return null;
  }
  const fields = { model: model.name, name, ref_text: textField.value.trim(), audio_sample: sample };
  const response = await postForm("v1/audio/voices", fields);
  const { voice } = await connected(response.json());
  setSample(null);
  nameField.value = "";
  textField.value = "";
  card.dispatchEvent(new CustomEvent("voiceschanged", { detail: voice.name }));
  return `${voice.name} is stored.`;
}

async function deleteChosen() {
  const name = byId("voice").value;
  if (!confirm(`Delete the stored voice ${name} from the server? This cannot be undone.`)) {
    return null;
  }
  const path = `v1/audio/voices/${encodeURIComponent(name)}?model=${encodeURIComponent(model.name)}`;
  try {
    await call(path, { method: "DELETE" });
  } finally {
    card.dispatchEvent(new CustomEvent("voiceschanged")); // Somebody else may have deleted it already.
  }
  return `${name} is deleted.`;
}

byId("clone-record").addEventListener("click", () => perform(toggleRecording));
byId("clone-choose").addEventListener("click", () => byId("clone-file").click());
byId("clone-store").addEventListener("click", () => perform(store));
byId("clone-delete").addEventListener("click", () => perform(deleteChosen));
byId("voice").addEventListener("input", render);

byId("clone-file").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  target.value = ""; // so that the same file can be chosen again
  if (file) {
    perform(async () => {
      await endRecording();
      setSample(file);
      return file.name;
    });
  }
});

nameField.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.isComposing) {
    event.preventDefault(); // It would run the prompt.
    perform(store);
  }
});
