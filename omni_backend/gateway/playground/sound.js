// Plays a spoken answer as it arrives, and records from the microphone.
import { Problem } from "./wording.js";

const SAMPLE_RATE = 24_000; // the rate of OpenAI's pcm16
const BYTES_PER_SAMPLE = 2;
const FULL_SCALE = 32_768;
const LEAD_SECONDS = 0.05;
const MAX_RECORDING_MS = 119_000;

export class Speaker {
  #context = new AudioContext({ sampleRate: SAMPLE_RATE });
  #parts = [];
  #sampleCount = 0;
  #endsAt = 0;
  #lastPartEnded = Promise.resolve();

  /** Plays 16-bit samples after those that came before. */
  play(base64) {
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    const samples = new Int16Array(bytes.buffer);
    this.#parts.push(samples);
    this.#sampleCount += samples.length;

    const buffer = this.#context.createBuffer(1, samples.length, SAMPLE_RATE);
    const scaled = Float32Array.from(samples, (sample) => sample / FULL_SCALE);
    buffer.copyToChannel(scaled, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    const startsAt = Math.max(this.#endsAt, this.#context.currentTime + LEAD_SECONDS);
    source.start(startsAt);
    this.#endsAt = startsAt + buffer.duration;
    this.#lastPartEnded = new Promise((resolve) => source.addEventListener("ended", resolve));
  }

  get seconds() {
    return this.#sampleCount / SAMPLE_RATE;
  }

  /** Returns all that was played as a WAV file. */
  get file() {
    const dataBytes = this.#sampleCount * BYTES_PER_SAMPLE;
    const header = new Blob([
      "WAVEfmt ",
      Uint32Array.of(16), // the size of the next three lines
      Uint16Array.of(1, 1), // PCM, in one channel
      Uint32Array.of(SAMPLE_RATE, SAMPLE_RATE * BYTES_PER_SAMPLE),
      Uint16Array.of(BYTES_PER_SAMPLE, 8 * BYTES_PER_SAMPLE),
      "data",
      Uint32Array.of(dataBytes),
    ]);
    const samples = new Blob(this.#parts);
    return new Blob(["RIFF", Uint32Array.of(header.size + dataBytes), header, samples], { type: "audio/wav" });
  }

  /** Closes the speaker once it has played all that it was given. */
  async finish() {
    await this.#lastPartEnded;
    this.close();
  }

  close() {
    if (this.#context.state !== "closed") {
      this.#context.close();
    }
  }
}

/** Starts to record. Returns a function that stops it, and a promise of the file. */
export async function record(maxMs = MAX_RECORDING_MS, constraints = true) {
  if (!navigator.mediaDevices) {
    throw new Problem("A browser gives the microphone only to localhost, or over HTTPS. Add an audio file instead.");
  }
  let stream;
  try {
    stream = await navigator.mediaDevices.getUserMedia({ audio: constraints });
  } catch {
    throw new Problem("There is no microphone, or this page may not use it.");
  }
  const recorder = new MediaRecorder(stream);
  const file = new Promise((resolve) => {
    recorder.addEventListener("dataavailable", (event) => resolve(event.data));
  });
  const timer = setTimeout(() => recorder.stop(), maxMs);
  recorder.addEventListener("stop", () => {
    clearTimeout(timer);
    for (const track of stream.getTracks()) {
      track.stop();
    }
  });
  recorder.start();
  return { file, stop: () => recorder.stop() };
}
