// Runs the form's prompt on the chosen model, keeps each model's turns, and watches the server.
import { hasFiles, offerInputs, readFiles, setFiles, takesWithFiles, toggleRecording } from "./attachments.js";
import { byId, setUsable, showMessage } from "./dom.js";
import { chosenName, describeModel, refreshModels } from "./models.js";
import { hidePools, refreshPools } from "./pools.js";
import { chooseVoice, listChoices, readSettings, showSettings } from "./settings.js";
import { TASKS } from "./tasks.js";
import { Turn } from "./turn.js";
import { offerCloning } from "./voices.js";
import { Problem, messageOf } from "./wording.js";

const IDLE_WATCH_MS = 1000;
const BUSY_WATCH_MS = 200;
const LEFT = "left"; // why a run was stopped, if the user went on to another model or conversation

const promptField = byId("prompt");
const turnsByModel = new Map();
let model = null; // the model that the form is set up for
let modelIsStale = false; // its voices have changed, or the server may have restarted with another checkpoint
let isRunning = false;
let lastRun = new AbortController(); // it also stops speech that is played after the run's end
let promptIsExample = true;

// What the page shows.

function report(text, percent = null) {
  byId("status").textContent = text;
  byId("progress").hidden = percent === null;
  byId("progress").value = percent ?? 0;
}

function showProblem(error) {
  showMessage(byId("problem"), messageOf(error));
  byId("problem").scrollIntoView({ block: "nearest" });
}

function clearProblem() {
  showMessage(byId("problem"), "");
}

function turnsOf(name) {
  return turnsByModel.get(name) ?? [];
}

/** Shows the controls that apply to the model, its attached files and its turns. */
function showControls() {
  if (!model) {
    return;
  }
  const task = TASKS[model.task];
  const settings = [...task.settings];
  if (model.voices.length > 0) {
    settings.push("voice");
  }
  if (model.takes_instructions && model.task === "speech") {
    settings.push("style");
  }
  if (model.sizes.length > 0) {
    settings.push("size");
  }
  if (takesWithFiles("strength")) {
    settings.push("strength");
  }
  showSettings(settings);

  const hasTurns = turnsOf(model.name).length > 0;
  showMessage(byId("welcome"), hasTurns ? "" : task.welcome);
  byId("new-conversation").hidden = !(task.converses && hasTurns);
  byId("prompt-field").hidden = Boolean(task.hasNoPrompt);
}

/** Sets the form up for the chosen model, if it is not yet. */
async function adoptChosenModel() {
  const name = chosenName();
  const isAdopted = () => model?.name === name && !modelIsStale;
  byId("form").ariaBusy = String(!isAdopted());
  if (isAdopted()) {
    return;
  }
  const described = await describeModel(name);
  if (name !== chosenName() || isAdopted()) {
    return; // another call has overtaken this one
  }
  const isAnother = model?.name !== name;
  model = described;
  modelIsStale = false;
  if (isAnother) {
    showTurns();
  }
  listChoices(model);
  offerCloning(model);
  offerInputs(model.inputs);
  showControls();
  byId("form").ariaBusy = "false";
}

function showTurns() {
  const nodes = turnsOf(model.name).map((turn) => turn.node);
  byId("turns").replaceChildren(...nodes);
  if (promptIsExample) {
    promptField.value = TASKS[model.task].example;
  }
}

function dropTurns(name) {
  for (const turn of turnsOf(name)) {
    turn.remove();
  }
  turnsByModel.delete(name);
}

// Running a prompt.

async function submit() {
  if (isRunning) {
    return;
  }
  stop();
  silence();
  clearProblem();
  const run = new AbortController();
  lastRun = run;
  setRunning(true);
  let outcome = null;
  try {
    // The key may have been pasted, or the model chosen, a moment ago.
    if (!model) {
      await refreshModels();
    }
    await adoptChosenModel();
    outcome = await runPrompt(run.signal);
  } catch (error) {
    if (!run.signal.aborted) {
      report("");
      showProblem(error);
    } else if (run.signal.reason !== LEFT) {
      report("Stopped");
    }
  }
  setRunning(false);
  showControls();
  if (outcome?.playing) {
    setUsable(byId("stop"), true);
    await outcome.playing;
  }
  if (lastRun === run) {
    stop();
  }
}

/** Sends the form, and shows the result. Returns what the task returned. */
async function runPrompt(signal) {
  const task = TASKS[model.task];
  const settings = readSettings();
  const files = await readFiles();
  signal.throwIfAborted();
  const prompt = task.hasNoPrompt ? "" : promptField.value.trim();
  if (!prompt && !files.has("audio")) {
    promptField.focus();
    throw new Problem("Write a prompt first.");
  }

  const name = model.name;
  const turn = new Turn(prompt, files);
  const earlier = beginTurn(task, turn);
  const started = performance.now();
  let outcome;
  try {
    outcome = await task.run({ model, turn, earlier, settings, signal, report });
  } catch (error) {
    endUnfinishedTurn(name, turn);
    throw error;
  }

  const seconds = (performance.now() - started) / 1000;
  const details = [`Done in ${seconds.toFixed(2)} s`, ...outcome.details];
  if ("seed" in outcome.stats) {
    details.push(`seed ${outcome.stats.seed}`);
  }
  report(details.join(" · "));
  turn.showStats(outcome.stats);
  turn.follow();
  return outcome;
}

/** Puts a turn on the page, and returns the turns that it follows. */
function beginTurn(task, turn) {
  if (task.converses) {
    promptField.value = "";
    promptIsExample = true;
    setFiles([]);
  } else {
    dropTurns(model.name);
  }
  const earlier = turnsOf(model.name);
  earlier.at(-1)?.foldTimes();
  turnsByModel.set(model.name, [...earlier, turn]);
  byId("turns").append(turn.node);
  showControls();
  report("Working");
  turn.follow();
  return earlier;
}

/** Keeps a turn that has part of a result. One that has none is taken back, so that it can be sent again. */
function endUnfinishedTurn(name, turn) {
  if (!turnsOf(name).includes(turn)) {
    return; // a new conversation has replaced this turn's conversation
  }
  if (turn.hasResult) {
    turn.addNote("This result is unfinished.");
    return;
  }
  turn.remove();
  turnsByModel.set(name, turnsOf(name).slice(0, -1));
  if (name === chosenName() && promptField.value === "" && !hasFiles()) {
    promptField.value = turn.prompt;
    promptIsExample = false;
    setFiles(turn.files);
  }
}

function setRunning(running) {
  isRunning = running;
  setUsable(byId("run"), !running);
  setUsable(byId("stop"), running);
}

function stop() {
  lastRun.abort();
  setUsable(byId("stop"), false);
}

function silence(except = null) {
  for (const player of byId("turns").querySelectorAll("audio")) {
    if (player !== except) {
      player.pause();
    }
  }
}

/** Stops the run, and forgets what the page said about it. */
function leaveRun() {
  lastRun.abort(LEFT);
  stop();
  report("");
  clearProblem();
}

// Watching the server.

async function checkServer() {
  const hadTrouble = !byId("trouble").hidden;
  try {
    await refreshModels();
    await adoptChosenModel();
  } catch (error) {
    modelIsStale = true;
    showMessage(byId("trouble"), messageOf(error));
    hidePools();
    return;
  }
  if (hadTrouble) {
    showMessage(byId("trouble"), "");
    clearProblem();
  }
  await refreshPools();
}

async function watch() {
  if (!document.hidden) {
    await checkServer();
  }
  setTimeout(watch, isRunning ? BUSY_WATCH_MS : IDLE_WATCH_MS);
}

// What the user does.

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});

byId("form").addEventListener("input", () => {
  clearProblem();
  showControls();
});

promptField.addEventListener("input", () => {
  promptIsExample = promptField.value === "";
});

promptField.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    submit();
  }
});

byId("stop").addEventListener("click", stop);

byId("model").addEventListener("change", () => {
  leaveRun();
  byId("form").ariaBusy = "true";
  checkServer();
});

byId("new-conversation").addEventListener("click", () => {
  leaveRun();
  dropTurns(model.name);
  showControls();
  promptField.focus();
});

byId("record").addEventListener("click", () => {
  // Otherwise the microphone would hear the answer.
  stop();
  silence();
  clearProblem();
  if (promptIsExample) {
    promptField.value = "";
  }
  toggleRecording().catch(showProblem);
});

byId("clone-record").addEventListener("click", () => {
  stop();
  silence();
});

byId("cloning").addEventListener("voiceschanged", ({ detail: storedName }) => {
  if (storedName) {
    chooseVoice(storedName);
  }
  clearProblem();
  modelIsStale = true;
  checkServer();
});

// Only one sound plays at a time. The event does not bubble, so it is handled in the capture phase.
byId("turns").addEventListener("play", onPlay, { capture: true });

function onPlay({ target }) {
  if (!isRunning) {
    stop();
  }
  silence(target);
}

watch();
