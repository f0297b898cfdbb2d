// Plays an answer as it comes, keeps it as a file, and records a question.
const RATE = 24000;
const MAX_RECORDING_MS = 119000;

export class Speaker {
  #context = new AudioContext({ sampleRate: RATE });
  #parts = [];
  #playedAt = 0;
  seconds = 0;

  play(base64) {
    const samples = new Int16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
    const buffer = this.#context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    this.#playedAt = Math.max(this.#playedAt, this.#context.currentTime + 0.05);
    source.start(this.#playedAt);
    this.#playedAt += buffer.duration;
    this.seconds += buffer.duration;
    this.#parts.push(samples);
  }

  get file() {
    const size = 2 * Math.round(this.seconds * RATE);
    const words = (...values) => new Uint32Array(values);
    const format = [words(16), new Uint16Array([1, 1]), words(RATE, 2 * RATE), new Uint16Array([2, 16])];
    return new Blob(["RIFF", words(size + 36), "WAVEfmt ", ...format, "data", words(size), ...this.#parts], { type: "audio/wav" });
  }

  close() {
    if (this.#context.state !== "closed") this.#context.close();
  }
}

export async function record() {
  if (!navigator.mediaDevices) throw new Error("A browser gives the microphone only to localhost, or over HTTPS.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(() => null);
  if (!stream) throw new Error("There is no microphone, or this page may not use it.");
  const recorder = new MediaRecorder(stream);
  const file = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  const timer = setTimeout(() => recorder.stop(), MAX_RECORDING_MS);
  recorder.onstop = () => {
    clearTimeout(timer);
    for (const track of stream.getTracks()) track.stop();
  };
  recorder.start();
  return { file, stop: () => recorder.stop() };
}
