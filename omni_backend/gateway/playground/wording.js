// Puts the server's errors and warnings, which are written for programs' authors, into the page's own words.

/** An error whose message is fit to be shown. */
export class Problem extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

export const UNREACHABLE = "The server cannot be reached. It may have stopped, or be restarting.";
const FAILED = "The model failed. The server's log says why.";
const REFUSED = "The model could not take this request. Try other settings or files.";
const TOO_LONG = "This is too long for the model. Shorten the prompt, lower the length, or start a new conversation.";

const BY_STATUS = new Map([
  [403, "The server does not take requests from this address."],
  [404, "The server no longer has this model or its result."],
  [408, "The request took too long."],
  [413, "This is more than the server takes at once. Use a smaller file, or start a new conversation."],
  [429, "The server was too busy. Try again in a moment."],
  [503, "The model could not be reached. It may be restarting."],
]);

// What the page calls the API's fields, and the settings that the server's messages mention.
const NAMES = new Map([
  ["prompt", "the prompt"],
  ["input", "the text"],
  ["messages", "the conversation"],
  ["image", "the image"],
  ["input_reference", "the image"],
  ["mask", "the mask"],
  ["audio", "the recording"],
  ["file", "the recording"],
  ["audio_sample", "the recording"],
  ["ref_audio", "the voice's recording"],
  ["ref_text", "the recording's text"],
  ["name", "the name"],
  ["instructions", "the speaking style"],
  ["voice", "the voice"],
  ["size", "the size"],
  ["strength", "the strength"],
  ["seed", "the seed"],
  ["num_frames", "the number of frames"],
  ["num_inference_steps", "the number of steps"],
  ["max_tokens", "the length"],
  ["max_voices", "the server's limit of voices"],
  ["max_model_len", "the model's limit"],
  ["max_num_batched_tokens", "the server's limit"],
]);
const PARAMETER_NAME = /\b[a-z]+(?:_[a-z\d]+)+\b/g;
const STARTS_WITH_VERB = /^(is|was|has|have|must|can|cannot|would|names|needs|takes|makes|leaves|lasts)\b/;

/** Returns what to show for anything that was thrown. */
export function messageOf(error) {
  if (error instanceof Problem) {
    return error.message;
  }
  reportError(error);
  return "The page has failed. Reload it.";
}

/** Returns the Problem for one of the API's error objects. An error in a stream or a job has no status. */
export function problemOf(error, status = null) {
  console.warn("The server said:", error.message);
  return new Problem(errorSentence(error, status), status);
}

function errorSentence(error, status) {
  if (error.code === "context_length_exceeded") {
    return TOO_LONG;
  }
  if (error.code === "voice_not_found") {
    return "The server no longer has this voice.";
  }
  if (BY_STATUS.has(status)) {
    return BY_STATUS.get(status);
  }
  if (error.type !== "invalid_request_error") {
    return FAILED;
  }
  const { subject, cause } = parse(error.message);
  if (!subject || cause.match(PARAMETER_NAME)) {
    return REFUSED;
  }
  return sentence(subject, cause);
}

export function warningSentence(warning) {
  const { subject, cause } = parse(warning);
  return sentence(subject ?? "a setting", cause.replaceAll("_", " "));
}

/** Splits a message such as "image[0]: is corrupt" into the page's name for the field, and the cause. */
function parse(message) {
  const [field] = message.match(/^\w*/);
  const cause = message.slice(message.indexOf(":") + 1).trim();
  return {
    subject: NAMES.get(field),
    cause: cause.replace(PARAMETER_NAME, (name) => NAMES.get(name) ?? name),
  };
}

function sentence(subject, cause) {
  const text = STARTS_WITH_VERB.test(cause) ? `${subject} ${cause}` : `about ${subject}: ${cause}`;
  const ending = text.endsWith(".") ? "" : ".";
  return text[0].toUpperCase() + text.slice(1) + ending;
}
