// Whatever comes from the user or the server is set as text, never as markup.
import { call, dataUrl, events, formOf } from "./api.js";
import { Speaker, record } from "./sound.js";

const $ = (id) => document.getElementById(id);
const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
const numberIn = (id) => ($(id).value === "" ? null : Number($(id).value));
const EXAMPLES = { image: "a red circle on the left", video: "A cat walks along a wall.", text: "Why is the sky blue?", speech: "What is the capital of France?" };
const STATES = ["in_use", "held", "quarantined", "cached", "free"];
const attached = new Map(); // an image, its mask and a recording, each with its name
let kinds = new Map();
let running = null;
let speaker = null;
let recording = null;
let videoPath = null; // of the job that the server holds for this page

const kind = () => kinds.get($("model").value);

function report(text, error = false) {
  $("status").textContent = text;
  $("status").classList.toggle("error", error);
}

function offer(href, name) {
  Object.assign($("save"), { href, download: name, textContent: `Save ${name}`, hidden: false });
}

function showStats({ stages = {}, warnings = [] }) {
  const longest = Math.max(...Object.values(stages).map((stage) => stage.total_ms), 1);
  const rows = Object.entries(stages).map(([name, stage]) => {
    const times = { queue: stage.queue_ms, transfer: stage.transfer_ms, compute: stage.compute_ms };
    times.waiting = Math.max(stage.total_ms - times.queue - times.transfer - times.compute, 0);
    const [row, bar] = [element("div", { className: "stage" }), element("div", { className: "bar" })];
    for (const [part, ms] of Object.entries(times)) {
      bar.append(element("span", { className: part, title: `${part}: ${ms.toFixed(1)} ms` }));
      bar.lastChild.style.width = `${(100 * ms) / longest}%`;
    }
    const total = `${Math.round(stage.total_ms).toLocaleString()} ms`;
    row.append(element("b", { textContent: name }), element("span", { textContent: total }), bar);
    return row;
  });
  $("stages").replaceChildren(...rows);
  $("no-stages").hidden = rows.length > 0;
  $("warnings").replaceChildren(...warnings.map((textContent) => element("li", { textContent })));
}

async function draw(model, prompt, signal) {
  const body = { model, prompt, stream: true, partial_images: 8, seed: numberIn("seed") };
  Object.assign(body, { size: $("size").value || null, num_inference_steps: numberIn("steps") });
  const send = (fields) => {
    if (!attached.has("image")) return call("v1/images/generations", fields, signal);
    const edit = { image: attached.get("image").file, mask: attached.get("mask")?.file, strength: numberIn("strength") };
    return call("v1/images/edits", formOf({ ...fields, ...edit }), signal);
  };
  const withoutPreviews = (error) => (error.message.startsWith("partial_images") ? send({ ...body, partial_images: null }) : Promise.reject(error));
  for await (const event of events(await send(body).catch(withoutPreviews))) {
    Object.assign($("image"), { src: `data:image/png;base64,${event.b64_json}`, alt: prompt, hidden: false });
    if (event.steps) report(`Step ${event.step} of ${event.steps}`);
    if (!event.stats) continue;
    offer($("image").src, `image-${event.stats.seed}.png`);
    return { stats: event.stats, facts: [event.size] };
  }
}

async function film(model, prompt, signal) {
  const fields = { model, prompt, seed: numberIn("seed"), size: $("size").value || null, num_frames: numberIn("frames") };
  Object.assign(fields, { num_inference_steps: numberIn("steps"), input_reference: attached.get("image")?.file });
  let job = await (await call("v1/videos", formOf(fields), signal)).json();
  videoPath = `v1/videos/${job.id}`;
  try {
    while (job.status !== "completed") {
      if (job.error) throw new Error(job.error.message);
      report(job.status === "queued" ? "Waiting for the first step" : `${job.progress}% done`);
      Object.assign($("progress"), { value: job.progress, hidden: false });
      await new Promise((resolve) => setTimeout(resolve, 300));
      job = await (await call(videoPath, undefined, AbortSignal.any([signal, AbortSignal.timeout(10000)]))).json();
    }
    const file = await (await call(`${videoPath}/content`, undefined, signal)).blob();
    Object.assign($("video"), { src: URL.createObjectURL(file), hidden: false });
    offer($("video").src, `video-${job.stats.seed}.mp4`);
    return { stats: job.stats, facts: [job.size, `${job.seconds} s of video`] };
  } finally {
    $("progress").hidden = true;
    deleteVideo();
  }
}

function deleteVideo() {
  if (videoPath) call(videoPath, undefined, undefined, { method: "DELETE", keepalive: true }).catch(() => null);
  videoPath = null;
}

async function chat(model, prompt, signal) {
  const [speaks, content] = [kind() === "speech", prompt ? [{ type: "text", text: prompt }] : []];
  if (attached.has("image")) content.unshift({ type: "image_url", image_url: { url: await dataUrl(attached.get("image").file) } });
  if (attached.has("audio")) content.unshift({ type: "audio_url", audio_url: { url: await dataUrl(attached.get("audio").file) } });
  const body = { model, messages: [{ role: "user", content }], stream: true, max_tokens: numberIn("length"), seed: numberIn("seed") };
  if (speaks) body.audio = { voice: $("voice").value || null, format: "pcm16" };
  speaker = speaks ? new Speaker() : null;
  const own = speaker;
  try {
    for await (const event of events(await call("v1/chat/completions", body, signal))) {
      const { delta, finish_reason } = event.choices[0];
      $("answer").append(delta.content ?? "");
      $("reasoning").append(delta.reasoning_content ?? "");
      $("thought").hidden &&= !delta.reasoning_content;
      if (delta.audio?.data) own.play(delta.audio.data);
      if (!finish_reason) continue;
      const facts = own?.seconds ? [`${own.seconds.toFixed(1)} s of speech`] : [];
      return { stats: event.stats, facts, cutAt: finish_reason === "length" && (body.max_tokens ?? "the model's limit of") };
    }
  } finally {
    if (own?.seconds) {
      Object.assign($("sound"), { src: URL.createObjectURL(own.file), hidden: false });
      offer($("sound").src, "answer.wav");
    }
  }
}

function stop() {
  running?.abort();
  speaker?.close();
  $("sound").pause();
  $("stop").disabled = true;
}

function clearResult(prompt) {
  $("video").pause();
  for (const id of ["sound", "video"]) URL.revokeObjectURL($(id).src);
  for (const id of ["image", "video", "sound", "save", "thought"]) $(id).hidden = true;
  for (const id of ["answer", "reasoning"]) $(id).replaceChildren();
  $("asked").textContent = [...[...attached.values()].map((each) => `[${each.name}]`), prompt].join(" ").trim();
  $("result").hidden = false;
  showStats({});
}

async function run(submission) {
  submission.preventDefault();
  stop();
  const { signal } = (running = new AbortController());
  $("run").disabled = true;
  $("stop").disabled = false;
  try {
    if (!kinds.size) await listModels(); // the key may have been pasted just now
    recording?.stop();
    await recording?.attached;
    const prompt = $("prompt").value.trim();
    if (!prompt && !attached.has("audio")) throw new Error("Write a prompt first.");
    clearResult(prompt);
    report("Working");
    const started = performance.now();
    const outcome = await ({ image: draw, video: film }[kind()] ?? chat)($("model").value, prompt, signal);
    if (!outcome) throw new Error("The answer broke off.");
    showStats(outcome.stats);
    const seconds = `${((performance.now() - started) / 1000).toFixed(2)} s`;
    const heading = outcome.cutAt ? `Cut off at ${outcome.cutAt} tokens, after ${seconds}` : `Done in ${seconds}`;
    report([heading, ...outcome.facts, `seed ${outcome.stats.seed}`].join(" · "));
  } catch (error) {
    report(signal.aborted ? "Stopped" : error.message, !signal.aborted);
  }
  $("run").disabled = false;
  $("stop").disabled = !speaker?.seconds || signal.aborted;
}

function attach(what, file, name) {
  if (file) attached.set(what, { file, name });
  else attached.delete(what);
  const edits = kind() === "image" && attached.has("image");
  $("add-mask").hidden = $("strength-row").hidden = !edits;
  if (!edits) {
    attached.delete("mask");
    $("strength").value = "";
  }
  const items = [...attached].map(([key, each]) => {
    const item = element("li", { textContent: each.name });
    item.append(element("button", { type: "button", textContent: "Remove", onclick: () => attach(key) }));
    return item;
  });
  $("attached").replaceChildren(...items);
}

async function toggleRecording() {
  if (recording) return recording.stop();
  stop();
  $("record").disabled = true;
  try {
    recording = await record();
  } catch (error) {
    return report(error.message, true);
  } finally {
    $("record").disabled = false;
  }
  const started = performance.now();
  $("record").textContent = "End the recording";
  if ($("prompt").value === EXAMPLES.speech) $("prompt").value = "";
  recording.attached = recording.file.then((file) => {
    attach("audio", file, `Recording, ${((performance.now() - started) / 1000).toFixed(1)} s`);
    $("record").textContent = "Record";
    recording = null;
  });
}

async function chooseModel() {
  for (const each of document.querySelectorAll("[data-for]")) each.hidden = !each.dataset.for.includes(kind());
  if (["", ...Object.values(EXAMPLES)].includes($("prompt").value)) $("prompt").value = EXAMPLES[kind()] ?? "";
  if (kind() !== "image") attach("mask");
  if (kind() !== "speech") {
    recording?.stop();
    await recording?.attached;
    return attach("audio");
  }
  const found = await call(`v1/audio/voices?model=${encodeURIComponent($("model").value)}`).catch(() => null);
  $("voice").replaceChildren(...(found ? (await found.json()).voices : []).map((name) => new Option(name.split("-")[1] ?? name, name)));
}

async function listModels() {
  const found = new Map((await (await call("v1/models")).json()).data.map((model) => [model.id, model.kind]));
  if (JSON.stringify([...found]) === JSON.stringify([...kinds])) return;
  const chosen = $("model").value;
  kinds = found;
  $("model").replaceChildren(...[...kinds.keys()].map((name) => new Option(name, name, false, name === chosen)));
  if (!kinds.has(chosen)) chooseModel();
}

function showPools(pools) {
  $("pools").replaceChildren();
  for (const pool of pools.filter((each) => STATES.some((state) => each.pages[state]))) {
    const row = $("pools").insertRow();
    row.insertCell().textContent = `${pool.pipeline} ${pool.stage}`;
    for (const state of STATES) row.insertCell().textContent = pool.pages[state].toLocaleString();
  }
}

async function watch() {
  let [trouble, aboutPools, pools] = ["", "", []];
  if (!document.hidden) {
    await listModels().catch((error) => (trouble = error.message));
    if (!trouble) await call("pools").then(async (found) => (pools = await found.json())).catch((error) => (aboutPools = error.message));
    Object.assign($("trouble"), { textContent: trouble, hidden: !trouble });
    $("pools-status").textContent = aboutPools;
    showPools(pools);
  }
  setTimeout(watch, $("run").disabled ? 200 : 1000);
}

$("form").addEventListener("submit", run);
$("stop").addEventListener("click", stop);
$("model").addEventListener("change", chooseModel);
$("record").addEventListener("click", toggleRecording);
$("sound").addEventListener("play", () => speaker?.close());
addEventListener("pagehide", deleteVideo);
for (const [what, input, heading] of [["image", $("file"), ""], ["mask", $("mask-file"), "Mask: "]]) {
  $(`add-${what}`).addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const [file] = input.files;
    if (file) attach(what, file, heading + file.name);
    input.value = "";
  });
}
chooseModel();
watch();
