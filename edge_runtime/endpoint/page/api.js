// The page's requests to the endpoint. An error that it sends back has a `status`.

let key = sessionStorage.getItem("key") ?? "";

export const hasKey = () => key !== "";

export function setKey(given) {
  key = given;
  sessionStorage.setItem("key", key);
}

/** A value for `user`. Requests share caches and remembered text only if they have the same one. */
export const newScope = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function modelName() {
  return (await (await request("v1/models")).json()).data[0].id;
}

/** "ok", or why the endpoint cannot answer. */
export async function readiness() {
  try {
    return (await (await fetch("ready")).json()).status;
  } catch {
    return "unreachable";
  }
}

/** Yield the chunks of a chat completion: one for each token, and then one with the stats. */
export async function* chunks(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_sources: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = async () => (await reader.read().catch(() => ({}))).value;
  let unfinished = "";
  for (let text; (text = await next()) !== undefined; ) {
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection to sqs-edge serve was lost");
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("sqs-edge serve is out of reach");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  const { status } = response;
  throw Object.assign(new Error(body?.error?.message ?? `the server answered ${status}`), { status });
}
