// Defines the requests that the page sends for each kind of model.
//
// A task's `run` takes the model, the turn to fill, the earlier turns, the settings, a signal that stops it, and a
// function that reports progress. It returns the server's stats, the details for the status line, and, where speech is
// still being played, a promise of its end.
import { call, connected, dataUrl, events, get, postForm, postJson } from "./api.js";
import { Speaker } from "./sound.js";
import { Problem, problemOf } from "./wording.js";

const PREVIEWS = 8;
const VIDEO_POLL_MS = 300;
const BROKE_OFF = "The connection ended before the result was complete.";

export const TASKS = {
  image: {
    run: generateImage,
    welcome: "Describe an image, and the model generates it.",
    example: "a red circle on the left",
    settings: ["steps", "seed"],
  },
  video: {
    run: generateVideo,
    welcome: "Describe a video, and the model generates it.",
    example: "A cat walks along a wall.",
    settings: ["frames", "steps", "seed"],
  },
  chat: {
    run: chat,
    welcome: "Ask a question. The model sees the whole conversation.",
    example: "What is the capital of France?",
    settings: ["length", "seed"],
    converses: true,
  },
  completion: {
    run: complete,
    welcome: "Begin a text, and the model continues it.",
    example: "Once upon a time",
    settings: ["length", "seed"],
  },
  speech: {
    run: synthesize,
    welcome: "Write a text, and the model reads it aloud.",
    example: "Good morning.",
    settings: [],
  },
  transcription: {
    run: transcribe,
    welcome: "Record something or add an audio file, and the model writes down its words.",
    example: "",
    settings: [],
    hasNoPrompt: true,
  },
};

async function generateImage({ model, turn, settings, signal, report }) {
  if (turn.files.has("audio")) {
    return generateImageFromSpeech({ model, turn, settings, signal });
  }
  const fields = {
    ...diffusionFields(model, turn, settings),
    stream: true,
    partial_images: model.previews ? PREVIEWS : null,
  };
  let response;
  if (turn.files.has("image")) {
    const edit = { image: imagesOf(turn), mask: turn.files.get("mask"), strength: settings.strength };
    response = await postForm("v1/images/edits", { ...fields, ...edit }, signal);
  } else {
    response = await postJson("v1/images/generations", fields, signal);
  }
  for await (const event of events(response)) {
    if (event.b64_json) {
      turn.showImage(`data:image/png;base64,${event.b64_json}`);
    }
    if (event.steps) {
      report(`Step ${event.step} of ${event.steps}`);
    }
    if (event.stats) {
      turn.offerDownload(`image-${event.stats.seed}.png`);
      turn.showOutputs(event.outputs);
      return { stats: event.stats, details: [event.size] };
    }
  }
  throw new Problem(BROKE_OFF);
}

/** Uses the chat route, which is the only route for images that takes a recording. */
async function generateImageFromSpeech({ model, turn, settings, signal }) {
  const fields = { ...diffusionFields(model, turn, settings), prompt: null, messages: [await questionOf(turn)] };
  const response = await postJson("v1/chat/completions", fields, signal);
  const { choices, stats } = await connected(response.json());
  const [image] = choices[0].message.content;
  turn.showImage(image.image_url.url);
  turn.offerDownload(`image-${stats.seed}.png`);
  turn.showOutputs(image.outputs);
  return { stats, details: [] };
}

function diffusionFields(model, turn, settings) {
  return {
    model: model.name,
    prompt: turn.prompt,
    size: settings.size,
    num_inference_steps: settings.steps,
    seed: settings.seed,
  };
}

function imagesOf(turn) {
  return [turn.files.get("image"), turn.files.get("second_image")];
}

async function generateVideo({ model, turn, settings, signal, report }) {
  const fields = {
    ...diffusionFields(model, turn, settings),
    num_frames: settings.frames,
    input_reference: imagesOf(turn),
  };
  const created = await postForm("v1/videos", fields, signal);
  let job = await connected(created.json());
  const path = `v1/videos/${job.id}`;
  // Only this page knows the job, which would keep running or use disk. If this fails, it expires by itself.
  const deleteJob = () => call(path, { method: "DELETE", keepalive: true }).catch(() => null);
  addEventListener("pagehide", deleteJob);
  try {
    while (job.status !== "completed") {
      if (job.error) {
        throw problemOf(job.error);
      }
      report(job.status === "queued" ? "Waiting for the first step" : `${job.progress}% done`, job.progress);
      await new Promise((resolve) => setTimeout(resolve, VIDEO_POLL_MS));
      job = await get(path, signal);
    }
    const content = await call(`${path}/content`, { signal });
    turn.showVideo(await connected(content.blob()));
    turn.offerDownload(`video-${job.stats.seed}.mp4`);
    turn.showOutputs(job.outputs);
    return { stats: job.stats, details: [job.size, `${job.seconds} s of video`] };
  } finally {
    removeEventListener("pagehide", deleteJob);
    deleteJob();
  }
}

async function chat({ model, turn, earlier, settings, signal }) {
  const messages = [];
  for (const each of earlier) {
    messages.push(await questionOf(each));
    messages.push({ role: "assistant", content: each.answer });
  }
  messages.push(await questionOf(turn));
  const fields = { model: model.name, messages, max_tokens: settings.length, seed: settings.seed, stream: true };
  if (model.voices.length === 0) {
    const response = await postJson("v1/chat/completions", fields, signal);
    return { stats: await readAnswer(response, turn, null), details: [] };
  }

  fields.audio = { voice: settings.voice, format: "pcm16" };
  const speaker = new Speaker();
  signal.addEventListener("abort", () => speaker.close());
  try {
    const response = await postJson("v1/chat/completions", fields, signal);
    const stats = await readAnswer(response, turn, speaker);
    return { stats, details: [`${speaker.seconds.toFixed(1)} s of speech`], playing: speaker.finish() };
  } finally {
    if (speaker.seconds > 0) {
      turn.showSound(speaker.file);
      turn.offerDownload("answer.wav");
    }
  }
}

/** Returns a turn's question as a chat message. Once a recording has been transcribed, its words replace it. */
async function questionOf(turn) {
  const content = [];
  if (turn.files.has("image")) {
    content.push({ type: "image_url", image_url: { url: await dataUrl(turn.files.get("image")) } });
  }
  if (turn.files.has("audio") && turn.heard === null) {
    content.push({ type: "audio_url", audio_url: { url: await dataUrl(turn.files.get("audio")) } });
  }
  const text = `${turn.heard ?? ""}\n${turn.prompt}`.trim();
  content.push({ type: "text", text });
  return { role: "user", content };
}

async function complete({ model, turn, settings, signal }) {
  const fields = {
    model: model.name,
    prompt: turn.prompt,
    max_tokens: settings.length,
    seed: settings.seed,
    stream: true,
  };
  const response = await postJson("v1/completions", fields, signal);
  return { stats: await readAnswer(response, turn, null), details: [] };
}

/** Shows the stream of a chat or a completion, and returns its stats. */
async function readAnswer(response, turn, speaker) {
  let stats = null;
  for await (const event of events(response)) {
    const [choice] = event.choices;
    const delta = choice.delta ?? { content: choice.text };
    if ("input_transcript" in choice) {
      turn.showHeard(choice.input_transcript);
    }
    if (delta.reasoning_content) {
      turn.addReasoning(delta.reasoning_content);
    }
    if (delta.content) {
      turn.addAnswer(delta.content);
    }
    if (delta.audio?.data) {
      speaker.play(delta.audio.data);
    }
    if (choice.finish_reason === "length") {
      turn.addNote("The answer reached the length limit, and was cut off.");
    }
    turn.showOutputs(choice.outputs);
    stats = event.stats ?? stats;
  }
  if (!stats) {
    throw new Problem(BROKE_OFF);
  }
  return stats;
}

async function synthesize({ model, turn, settings, signal }) {
  if (model.stored_voices && model.voices.length === 0) {
    throw new Problem("This model has no voice of its own. Clone a voice first.");
  }
  const { voice, style: instructions } = settings;
  const fields = { model: model.name, input: turn.prompt, voice, instructions, response_format: "flac" };
  const response = await postJson("v1/audio/speech", fields, signal);
  const player = turn.showSound(await connected(response.blob()));
  player.autoplay = true;
  turn.offerDownload("speech.flac");
  turn.showOutputs(JSON.parse(response.headers.get("X-Outputs") ?? "{}"));
  return { stats: statsInHeaders(response), details: [] };
}

async function transcribe({ model, turn, signal }) {
  const fields = { model: model.name, file: turn.files.get("audio") };
  const response = await postForm("v1/audio/transcriptions", fields, signal);
  const { text, outputs } = await connected(response.json());
  if (text.trim()) {
    turn.addAnswer(text.trim());
  } else {
    turn.addNote("No words were heard.");
  }
  turn.showOutputs(outputs);
  return { stats: statsInHeaders(response), details: [] };
}

function statsInHeaders(response) {
  return { warnings: JSON.parse(response.headers.get("X-Warnings") ?? "[]") };
}
