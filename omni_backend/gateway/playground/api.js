// Calls to the gateway.
const UNREACHABLE = "The server cannot be reached. It may have stopped, or be restarting.";

export async function call(path, body, signal, more = {}) {
  const key = document.getElementById("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("An API key has only ASCII characters.");
  const options = { method: body ? "POST" : "GET", headers: key ? { Authorization: `Bearer ${key}` } : {} };
  options.body = body instanceof FormData ? body : JSON.stringify(body);
  const response = await fetch(path, { ...options, ...more, signal: signal ?? AbortSignal.timeout(10000) }).catch(() => null);
  if (!response) throw new Error(UNREACHABLE);
  if (response.status === 401) {
    document.getElementById("key-row").hidden = false;
    throw new Error(key ? "That API key is wrong." : "This server needs an API key.");
  }
  if (!response.ok) throw new Error((await response.json().catch(() => null))?.error?.message ?? UNREACHABLE);
  return response;
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => Promise.reject(new Error(UNREACHABLE)));
  for (let rest = "", part; !(part = await read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value != null) form.append(name, value);
  return form;
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(`data:;base64,${reader.result.split(",").pop()}`); // a type may have commas
    reader.onerror = () => reject(new Error("The file cannot be read."));
    reader.readAsDataURL(blob);
  });
}
