// Measures the page on a 24 MP photo in Chromium, without a GPU: the time to load a view, and the time from a key
// press on the strength slider until the frame that shows it has been rendered.
// Requires ffmpeg, Chromium, `npm ci` and `cargo build --release`.

import { mkdtempDisposableSync } from "node:fs";
import { tmpdir } from "node:os";
import path from "node:path";
import { SAMPLE, launchBrowser, runFfmpeg, startServer, waitForPreview } from "../../tests/serve/support.js";

const KEY_PRESS_COUNT = 30;
const SCREENS = [
  { viewport: { width: 1920, height: 1080 }, deviceScaleFactor: 1 },
  { viewport: { width: 1440, height: 900 }, deviceScaleFactor: 2 },
];

/** Runs in the page. A task that an animation frame posts runs after that frame's rendering. */
function recordLatency({ timeStamp }) {
  const { promise, resolve } = Promise.withResolvers();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp)));
  globalThis.latency = promise;
}

async function measureView(page, label, openView) {
  const startTime = performance.now();
  await openView();
  await waitForPreview(page);
  const loadTime = Math.round(performance.now() - startTime);
  // The worst case: the result fills the view.
  await page.locator(".divider").press("Home");
  await page.locator("#strength-slider").focus();
  const latencies = [];
  for (let index = 0; index < KEY_PRESS_COUNT; index++) {
    await page.keyboard.press(index < KEY_PRESS_COUNT / 2 ? "ArrowLeft" : "ArrowRight");
    latencies.push(Math.round(await page.evaluate(() => globalThis.latency)));
  }
  latencies.sort((first, second) => first - second);
  console.log(
    `${label}: loads in ${loadTime} ms; slider median ${latencies[KEY_PRESS_COUNT / 2]} ms, maximum ${latencies.at(-1)} ms`,
  );
}

using directory = mkdtempDisposableSync(path.join(tmpdir(), "tnet-slider-"));
const photo = path.join(directory.path, "photo.jpg");
runFfmpeg("-i", SAMPLE, "-vf", "scale=6000x4000,noise=alls=8", "-q:v", "2", photo);
using server = await startServer();
await using browser = await launchBrowser();
for (const screen of SCREENS) {
  await using page = await browser.newPage(screen);
  await page.goto(server.url);
  await page.evaluate(`addEventListener("keydown", ${recordLatency})`);
  const label = `${screen.viewport.width}x${screen.viewport.height} at ${screen.deviceScaleFactor}x`;
  await measureView(page, `${label}, fit`, () => page.locator("#file-input").setInputFiles(photo));
  await measureView(page, `${label}, 100%`, () => page.keyboard.press("z"));
}
