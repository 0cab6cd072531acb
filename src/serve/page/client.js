// Calls the server, and asks for its token if it has one.

const TOKEN_KEY = "token";
/** Chromium silently drops downloads beyond ten per second. */
const DOWNLOAD_INTERVAL_MS = 150;
const OBJECT_URL_LIFETIME_MS = 30_000;

let pendingTokenPrompt = null;

/** Returns the raw RGB pixels `before` and `after`, their `size`, and the `photoSize`. */
export async function fetchPreview(file, { maxSize, region, strength, keepBrightness }, signal) {
  const parameters = { strength, keep_brightness: keepBrightness, size: maxSize, region };
  const response = await postPhoto("preview", file, parameters, signal);
  const { size, photo_size: photoSize } = JSON.parse(response.headers.get("Tnet-Preview"));
  const pixels = new Uint8Array(await response.arrayBuffer());
  return { size, photoSize, before: pixels.subarray(0, pixels.length / 2), after: pixels.subarray(pixels.length / 2) };
}

/** Downloads the result at full size. Returns its file `name` and the server's `warnings`. */
export async function downloadResult(file, { strength, keepBrightness, format }) {
  const response = await postPhoto("dehaze", file, { strength, keep_brightness: keepBrightness, format });
  const name = decodeURIComponent(response.headers.get("Content-Disposition").match(/filename="(.*?)"/)[1]);
  const url = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), OBJECT_URL_LIFETIME_MS);
  await new Promise((resolve) => setTimeout(resolve, DOWNLOAD_INTERVAL_MS));
  return { name, warnings: JSON.parse(response.headers.get("Tnet-Warnings")) };
}

/** Omits parameters that are undefined. Throws an error whose message is for the user. */
async function postPhoto(path, file, parameters, signal) {
  const entries = Object.entries({ name: file.name, ...parameters }).filter(([, value]) => value !== undefined);
  for (;;) {
    const token = sessionStorage.getItem(TOKEN_KEY);
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const url = `${path}?${new URLSearchParams(entries)}`;
    const response = await fetch(url, { method: "POST", body: file, headers, signal }).catch(() => null);
    if (!response) throw new Error(await describeFetchFailure(file));
    if (response.ok) return response;
    // A reverse proxy's errors are not JSON.
    const { error = `the server replied with status ${response.status}` } = await response.json().catch(() => ({}));
    if (response.status !== 401) throw new Error(error);
    if (token === sessionStorage.getItem(TOKEN_KEY)) await (pendingTokenPrompt ??= promptForToken(token !== null));
  }
}

async function describeFetchFailure(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
    return "the server cannot be reached; check that tnet-engine serve is running";
  } catch {
    return "this is a directory, or a file that has changed since it was added; add the photos again";
  }
}

async function promptForToken(wasRejected) {
  const [dialog, input] = [document.querySelector("#token-dialog"), document.querySelector("#token")];
  document.querySelector("#token-error").textContent = wasRejected ? "That token is incorrect." : "";
  input.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  pendingTokenPrompt = null;
  if (!dialog.returnValue) throw new Error("the server needs its token");
  sessionStorage.setItem(TOKEN_KEY, input.value.trim());
}
