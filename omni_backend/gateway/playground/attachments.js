// The files that go with the next prompt, and the buttons that add them. Each change fires "input" on the form.
import { byId, element } from "./dom.js";
import { record } from "./sound.js";
import { Problem } from "./wording.js";

// The keys are the names that the server gives these inputs.
const KINDS = new Map([
  ["image", { noun: "an image", prefix: "", accept: "image/*" }],
  ["second_image", { noun: "a second image", prefix: "Second image: ", accept: "image/*", needsImage: true }],
  ["mask", { noun: "a mask", prefix: "Mask: ", accept: "image/*", needsImage: true }],
  ["audio", { noun: "a recording", prefix: "", accept: "audio/*,video/*" }],
]);

const addButtons = document.querySelectorAll("[data-adds]");
let attached = new Map(); // a File for each kind
let combinations = []; // each lists inputs that the model takes together
let kindBeingChosen = null;
let recording = null;
let waitsForMicrophone = false;

/** Offers the inputs that a model takes, and removes the files that it does not. */
export function offerInputs(inputs) {
  combinations = inputs;
  const before = attached;
  attached = new Map();
  for (const kind of KINDS.keys()) {
    if (before.has(kind) && canAdd(kind)) {
      attached.set(kind, before.get(kind));
    }
  }
  if (!canAdd("audio")) {
    recording?.stop();
  }
  render();
}

/** Tells whether the model takes an input, such as a strength, with exactly the attached files. */
export function takesWithFiles(input) {
  return fittingCombinations().some((inputs) => inputs.includes(input) && missingFrom(inputs).length === 0);
}

/** Ends a recording that is under way, and returns the files by kind. Throws if the model needs another. */
export async function readFiles() {
  recording?.stop();
  await recording?.attached;
  const missing = fittingCombinations().map(missingFrom);
  if (missing.length > 0 && missing.every((kinds) => kinds.length > 0)) {
    const nouns = missing[0].map((kind) => KINDS.get(kind).noun);
    throw new Problem(`This model needs ${nouns.join(" and ")}.`);
  }
  return new Map(attached);
}

export function setFiles(files) {
  attached = new Map(files);
  render();
}

export function hasFiles() {
  return attached.size > 0;
}

/** Returns a list item with a file's name and, for an image, its thumbnail. */
export function fileItem(kind, file) {
  const item = element("li");
  if (kind !== "audio") {
    const thumbnail = element("img", { className: "thumbnail", alt: "", src: URL.createObjectURL(file) });
    thumbnail.addEventListener("load", () => URL.revokeObjectURL(thumbnail.src));
    thumbnail.addEventListener("error", () => thumbnail.remove());
    item.append(thumbnail);
  }
  item.append(KINDS.get(kind).prefix + file.name);
  return item;
}

/** Starts a recording, or ends the one that is under way. */
export async function toggleRecording() {
  if (recording || waitsForMicrophone) {
    recording?.stop();
    return;
  }
  waitsForMicrophone = true;
  try {
    recording = await record();
  } finally {
    waitsForMicrophone = false;
  }
  recording.attached = attachWhenEnded(recording.file);
  offerInputs(combinations); // the model may have changed while the browser asked for the microphone
}

async function attachWhenEnded(recorded) {
  const started = performance.now();
  const sound = await recorded;
  const seconds = (performance.now() - started) / 1000;
  recording = null;
  attach("audio", new File([sound], `Recording, ${seconds.toFixed(1)} s`));
}

function fittingCombinations() {
  const kinds = Array.from(attached.keys());
  return combinations.filter((inputs) => kinds.every((kind) => inputs.includes(kind)));
}

function missingFrom(inputs) {
  return inputs.filter((input) => KINDS.has(input) && !attached.has(input));
}

function canAdd(kind) {
  if (KINDS.get(kind).needsImage && !attached.has("image")) {
    return false;
  }
  return fittingCombinations().some((inputs) => inputs.includes(kind));
}

function attach(kind, file) {
  attached.set(kind, file);
  changed();
}

function remove(kind) {
  attached.delete(kind);
  changed();
  document.querySelector(`[data-adds=${kind}]`).focus();
}

function changed() {
  offerInputs(combinations);
  byId("form").dispatchEvent(new Event("input"));
}

function render() {
  byId("attached").replaceChildren();
  for (const [kind, file] of attached) {
    const item = fileItem(kind, file);
    const button = element("button", { type: "button", textContent: "Remove", ariaLabel: `Remove ${file.name}` });
    button.addEventListener("click", () => remove(kind));
    item.append(button);
    byId("attached").append(item);
  }
  for (const button of addButtons) {
    button.hidden = !canAdd(button.dataset.adds);
  }
  byId("mask-hint").hidden = !canAdd("mask");
  byId("record").hidden = !canAdd("audio");
  byId("record").textContent = recording ? "End the recording" : "Record";
}

for (const button of addButtons) {
  button.addEventListener("click", () => {
    kindBeingChosen = button.dataset.adds;
    byId("file").accept = KINDS.get(kindBeingChosen).accept;
    byId("file").click();
  });
}

byId("file").addEventListener("change", ({ target }) => {
  if (target.files.length > 0) {
    attach(kindBeingChosen, target.files[0]);
  }
  target.value = ""; // so that the same file can be chosen again
});
