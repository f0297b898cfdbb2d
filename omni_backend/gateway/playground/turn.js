// Shows one prompt and its result on the page.
import { fileItem } from "./attachments.js";
import { appendNumbers, byId, element } from "./dom.js";
import { warningSentence } from "./wording.js";

// A reader who has scrolled up by more than this is not pulled back to a result that is still growing.
const SCROLLED_AWAY_PIXELS = 80;

export class Turn {
  node = byId("turn").content.firstElementChild.cloneNode(true);
  answer = "";
  heard = null; // the transcript of the turn's recording, if a stage transcribed it
  #player = null;
  #followedTo = 0;

  constructor(prompt, files) {
    this.prompt = prompt;
    this.files = files;
    this.#part(".asked").textContent = prompt;
    for (const [kind, file] of files) {
      this.#part(".files").append(fileItem(kind, file));
    }
  }

  get hasResult() {
    return this.answer !== "" || this.#part(".thought p").textContent !== "" || this.#player !== null;
  }

  showHeard(words) {
    this.heard = words.trim();
    this.#part(".heard").textContent = this.heard ? `Heard: ${this.heard}` : "No words were heard.";
    this.follow();
  }

  addReasoning(text) {
    this.#part(".thought").hidden = false;
    this.#part(".thought p").append(text);
    this.follow();
  }

  addAnswer(text) {
    this.answer += text;
    this.#part(".answer").append(text);
    this.follow();
  }

  /** Shows a preview, or the finished image. */
  showImage(url) {
    if (!this.#player) {
      this.#showMedia(element("img", { alt: this.prompt }));
    }
    this.#player.src = url;
  }

  showVideo(file) {
    const options = { controls: true, loop: true, muted: true, autoplay: true, playsInline: true };
    this.#showMedia(element("video", { ...options, ariaLabel: this.prompt, src: URL.createObjectURL(file) }));
  }

  showSound(file) {
    this.#showMedia(element("audio", { controls: true, ariaLabel: "Speech", src: URL.createObjectURL(file) }));
    return this.#player;
  }

  offerDownload(name) {
    this.#part(".media").append(element("a", { href: this.#player.src, download: name, textContent: `Save ${name}` }));
  }

  /** Shows a pipeline's further outputs, each under its name. */
  showOutputs(outputs = {}) {
    const list = this.#part(".outputs");
    for (const [name, value] of Object.entries(outputs)) {
      const definition = element("dd");
      definition.append(outputNode(name, value));
      list.append(element("dt", { textContent: name }), definition);
      list.hidden = false;
    }
  }

  addNote(text) {
    this.#part(".notes").append(element("li", { textContent: text }));
  }

  showStats({ stages = {}, warnings = [] }) {
    for (const warning of warnings) {
      this.addNote(warningSentence(warning));
    }
    const totals = Object.values(stages).map((stage) => stage.total_ms);
    const longest = Math.max(1, ...totals);
    for (const [name, stage] of Object.entries(stages)) {
      this.#addStage(name, stage, longest);
    }
    this.#part(".times").hidden = totals.length === 0;
  }

  foldTimes() {
    this.#part(".times").open = false;
  }

  /** Scrolls the result into view, with the buttons below it if both fit. */
  follow() {
    if (!this.node.isConnected || scrollY < this.#followedTo - SCROLLED_AWAY_PIXELS) {
      return;
    }
    byId("composer").scrollIntoView({ block: "nearest" });
    this.node.scrollIntoView({ block: "nearest" });
    this.#followedTo = scrollY;
  }

  remove() {
    URL.revokeObjectURL(this.#player?.src ?? "");
    this.node.remove();
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #showMedia(player) {
    this.#player = player;
    this.#part(".media").append(player);
    this.#part(".media").hidden = false;
    this.follow();
  }

  #addStage(name, stage, longest) {
    const busy = stage.queue_ms + stage.transfer_ms + stage.compute_ms;
    const times = {
      queue: stage.queue_ms,
      transfer: stage.transfer_ms,
      compute: stage.compute_ms,
      waiting: Math.max(stage.total_ms - busy, 0),
    };
    const body = this.#part(".times tbody");
    const numbers = [...Object.values(times), stage.total_ms];
    appendNumbers(body, name, numbers);

    const bar = element("div", { className: "bar" });
    for (const [className, milliseconds] of Object.entries(times)) {
      const part = element("span", { className });
      part.style.width = `${(100 * milliseconds) / longest}%`;
      bar.append(part);
    }
    const cell = element("td", { colSpan: numbers.length + 1 });
    cell.append(bar);
    const row = body.insertRow();
    row.ariaHidden = "true"; // it repeats the numbers above it
    row.append(cell);
  }
}

/** Returns an image or a player for a file, which comes as a data URL, and text for any other output. */
function outputNode(name, value) {
  if (typeof value !== "string") {
    return JSON.stringify(value);
  }
  const kind = /^data:(image|video|audio)\//.exec(value)?.[1];
  if (kind === "image") {
    return element("img", { alt: name, src: value });
  }
  return kind ? element(kind, { controls: true, ariaLabel: name, src: value }) : value;
}
