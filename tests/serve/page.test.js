// Tests of the preview page in Chromium. Screenshots are written to target/screenshots/.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempDisposableSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import path from "node:path";
import { after, test } from "node:test";
import * as support from "./support.js";

const { EXECUTABLE, SAMPLE, TARGET_DIRECTORY, launchBrowser, runFfmpeg, startServer, waitForPreview } = support;
const PHONE = { viewport: { width: 360, height: 740 }, deviceScaleFactor: 2, hasTouch: true, isMobile: true };

const directory = mkdtempDisposableSync(path.join(tmpdir(), "tnet-page-"));
const [server, browser] = await Promise.all([startServer(), launchBrowser()]);
after(async () => {
  server[Symbol.dispose]();
  directory.remove();
  await browser.close();
});

/** Converts the sample with ffmpeg's `filter`, and returns the new file's path. */
function createPhoto(name, filter, ...options) {
  runFfmpeg("-y", "-i", SAMPLE, "-vf", filter, ...options, path.join(directory.path, name));
  return path.join(directory.path, name);
}

const createUpload = (name, buffer) => ({ name, buffer, mimeType: "application/octet-stream" });

function runInfer(photo, ...options) {
  return execFileSync(EXECUTABLE, ["infer", photo, "-q", "--device=cpu", "-o-", ...options], {
    maxBuffer: Infinity,
    stdio: "pipe",
  });
}

/** Decodes `photo`, which is a path or a file's bytes, to RGBA. */
function decodePixels(photo, filter = "null") {
  const input = typeof photo === "string" ? photo : path.join(directory.path, "decoded");
  if (input !== photo) writeFileSync(input, photo);
  return runFfmpeg("-i", input, "-vf", `format=rgba,${filter}`, "-f", "rawvideo", "-");
}

/** The test fails on a script error, a blocked resource, a dialog, or a request to another origin. */
async function openPage(context, options = {}, url = server.url) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 720 }, ...options });
  const problems = [];
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("dialog", (dialog) => problems.push(dialog.message()));
  page.on("console", (message) => /Content Security Policy/.test(message.text()) && problems.push(message.text()));
  page.on("request", (request) => request.url().includes(url) || problems.push(request.url()));
  context.after(async () => {
    await page.close();
    assert.deepEqual(problems, []);
  });
  await page.goto(url);
  return page;
}

async function addPhotos(page, files) {
  await page.locator("#file-input").setInputFiles(files);
  await waitForPreview(page);
}

function saveScreenshot(page, name) {
  return page.screenshot({ path: path.join(TARGET_DIRECTORY, "screenshots", `${name}.png`) });
}

async function saveSelectedPhoto(page) {
  const [download] = await Promise.all([page.waitForEvent("download"), page.locator("#save").click()]);
  await page.locator('#save[aria-disabled="false"]').waitFor();
  return { name: download.suggestedFilename(), bytes: readFileSync(await download.path()) };
}

/** Returns the RGBA pixels of the central `size` of the viewer's canvas. */
async function readViewerPixels(page, size) {
  const encoded = await page.locator("#viewer canvas").evaluate(async (canvas, [width, height]) => {
    await new Promise((resolve) => requestAnimationFrame(resolve));
    const corner = [canvas.width - width, canvas.height - height].map((slack) => Math.round(slack / 2));
    return new Uint8Array(canvas.getContext("2d").getImageData(...corner, width, height).data.buffer).toBase64();
  }, size);
  return Buffer.from(encoded, "base64");
}

function computeMeanError(actual, expected) {
  assert.equal(actual.length, expected.length);
  // One sample in four is alpha.
  return actual.reduce((sum, value, index) => sum + Math.abs(value - expected[index]), 0) / (0.75 * actual.length);
}

test("a dropped photo is saved with the bytes of infer", async (context) => {
  const page = await openPage(context, { viewport: { width: 1280, height: 680 } });
  await saveScreenshot(page, "empty");
  const devTools = await page.context().newCDPSession(page);
  const files = [
    SAMPLE,
    createPhoto("peaks.tif", "crop=800:450:400:0,format=rgb48"),
    createPhoto("shore.png", "crop=560:720:0:0"),
  ];
  for (const type of ["dragEnter", "dragOver", "drop"]) {
    await devTools.send("Input.dispatchDragEvent", {
      type,
      x: 600,
      y: 300,
      data: { items: [], files, dragOperationsMask: 1 },
    });
  }
  await page.getByText("560 × 720").waitFor();
  await waitForPreview(page);
  await saveScreenshot(page, "wide");

  await page.locator("#strength-slider").fill("0.7");
  assert.deepEqual(await saveSelectedPhoto(page), {
    name: "hazy.dehazed.jpg",
    bytes: runInfer(SAMPLE, "--strength=0.7"),
  });
  await page.getByLabel("Keep brightness").check();
  await page.getByRole("button", { name: "Apply to all" }).click();
  await page.locator(".select", { hasText: "peaks.tif" }).click();
  await page.getByLabel("File format").selectOption("JPEG");
  const bytes = runInfer(files[1], "--strength=0.7", "--keep-brightness", "--format=jpg");
  assert.deepEqual(await saveSelectedPhoto(page), { name: "peaks.dehazed.jpg", bytes });
});

test("the preview of a TIFF matches the saved result at any strength", async (context) => {
  const [page, size] = [await openPage(context), [480, 270]];
  const photo = createPhoto("small.tif", "scale=480:270,format=rgb24");
  const computeError = async (...options) =>
    computeMeanError(await readViewerPixels(page, size), decodePixels(runInfer(photo, "--format=png", ...options)));
  await addPhotos(page, photo);
  await page.getByRole("slider", { name: "divider" }).press("End");
  assert.equal(computeMeanError(await readViewerPixels(page, size), decodePixels(photo)), 0);
  await page.getByRole("slider", { name: "divider" }).press("Home");
  assert.equal(await computeError(), 0);

  // While the server's replies are withheld, only the blend is displayed.
  await page.route("**/preview?*", () => {});
  for (const strength of ["0.5", "1.4"]) {
    await page.locator("#strength-slider").fill(strength);
    const error = await computeError(`--strength=${strength}`);
    assert.ok(error < 0.5, `the blend at ${strength} has a mean error of ${error} levels`);
  }
  await page.unrouteAll();

  await page.getByLabel("Strength value").fill("3");
  await waitForPreview(page);
  assert.equal(await computeError("--strength=3"), 0);
  await page.getByLabel("Keep brightness").check();
  await waitForPreview(page);
  assert.equal(await computeError("--strength=3", "--keep-brightness"), 0);
});

test("HEIC, AVIF, JPEG XL and RAW are previewed, and saved in their default formats", async (context) => {
  const page = await openPage(context);
  const source = createPhoto("source.png", "scale=128:72");
  const linear = createPhoto("linear.tif", "scale=128:72,format=rgb48", "-compression_algo", "raw");
  const dngTags = ["-DNGVersion=1.4.0.0", "-IFD0:PhotometricInterpretation#=34892", "-Make=Test", "-Model=Test"];
  const cases = [
    ["a.heic", "a.dehazed.jpg", "image/jpeg", "heif-enc", source, "-o"],
    ["b.avif", "b.dehazed.jpg", "image/jpeg", "avifenc", source],
    ["c.jxl", "c.dehazed.jpg", "image/jpeg", "cjxl", source],
    ["d.tif", "d.dehazed.tif", "image/tiff", "exiftool", ...dngTags, linear, "-o"],
  ];
  for (const [encodedName, expectedName, expectedType, encoder, ...options] of cases) {
    execFileSync(encoder, [...options, encodedName], { cwd: directory.path, stdio: "pipe" });
    // exiftool does not write a TIFF under a DNG's name.
    const photo = path.join(directory.path, encodedName.replace(".tif", ".DNG"));
    renameSync(path.join(directory.path, encodedName), photo);
    await addPhotos(page, photo);
    await page.getByRole("slider", { name: "divider" }).press("Home");
    // The previews are sRGB, as is a BMP result.
    const expected = decodePixels(runInfer(photo, "--format=bmp"));
    const error = computeMeanError(await readViewerPixels(page, [128, 72]), expected);
    assert.ok(error < 0.5, `${photo} has a mean error of ${error} levels`);
    const response = page.waitForResponse("**/dehaze?*");
    assert.deepEqual(await saveSelectedPhoto(page), { name: expectedName, bytes: runInfer(photo) });
    assert.equal((await response).headers()["content-type"], expectedType);
  }
});

test("100% shows the result's own pixels, and pans", async (context) => {
  const page = await openPage(context, { viewport: { width: 900, height: 500 } });
  const photo = createPhoto("large.bmp", "scale=2000:1200,noise=alls=12");
  const result = runInfer(photo, "--format=png");
  const assertCentre = async (x, y) => {
    await waitForPreview(page);
    const expected = decodePixels(result, `crop=200:100:${x - 100}:${y - 50}`);
    assert.equal(computeMeanError(await readViewerPixels(page, [200, 100]), expected), 0);
  };
  await addPhotos(page, photo);
  const { x, y, width, height } = await page.locator("#viewer").boundingBox();
  await page.locator(".handle").hover();
  await page.mouse.down();
  await page.mouse.move(x - 5, y + height / 2);
  await page.mouse.up();
  assert.equal(
    await page.getByRole("slider", { name: "divider" }).evaluate(async (divider) => {
      await new Promise((resolve) => requestAnimationFrame(resolve));
      return divider.ariaValueNow;
    }),
    "0",
  );

  await page.getByRole("button", { name: "100%" }).click();
  await assertCentre(1000, 600);
  await page.mouse.move(x + width - 50, y + 50);
  await page.mouse.down();
  await page.mouse.move(x + width - 450, y + 150);
  await page.mouse.up();
  await assertCentre(1400, 500);
  await page.locator("#viewer canvas").press("ArrowDown");
  await assertCentre(1400, 600);
  await saveScreenshot(page, "zoomed");
});

test("errors appear beside their photo, names stay text, and Save all saves the rest", async (context) => {
  const page = await openPage(context);
  const buffer = readFileSync(createPhoto("tiny.png", "scale=32:18"));
  const markupName = "<img src=x onerror=alert(1)> &amp; é.png";
  const names = Array.from({ length: 12 }, (_, index) => `${index}.png`);
  await addPhotos(page, [
    createUpload("broken.png", buffer.subarray(0, 200)),
    createUpload(markupName, buffer),
    ...names.map((name) => createUpload(name, buffer)),
  ]);
  assert.match(await page.locator("li").first().locator(".error").textContent(), /corrupt or truncated/);
  assert.match(await page.locator("#viewer-message").textContent(), /corrupt or truncated/);
  assert.equal(await page.locator(".name").nth(1).textContent(), markupName);

  const downloads = [];
  page.on("download", (download) => downloads.push(download.suggestedFilename()));
  await page.getByRole("button", { name: "Save all" }).click();
  await page.getByText("Downloaded 11.dehazed.png").waitFor();
  while (downloads.length < 13) await page.waitForEvent("download");
  assert.match(downloads[0], /é\.dehazed\.png$/);
  assert.deepEqual(new Set(downloads.slice(1)), new Set(names.map((name) => name.replace(".", ".dehazed."))));
  assert.equal(await page.locator("li .error").count(), 1);
  assert.equal(await page.locator("li img").count(), 0);
  await saveScreenshot(page, "errors");
});

test("the keyboard alone adds, adjusts and saves a photo", async (context) => {
  const page = await openPage(context);
  const photos = [createPhoto("first.png", "scale=64:36"), createPhoto("second.png", "scale=96:54")];
  const tabTo = async (selector) => {
    for (let count = 0; !(await page.locator(`${selector}:focus`).count()); count++) {
      assert.ok(count < 20, `Tab does not reach ${selector}`);
      await page.keyboard.press("Tab");
    }
  };
  const fileChooser = page.waitForEvent("filechooser");
  await tabTo("#choose-photos");
  await page.keyboard.press("Enter");
  await (await fileChooser).setFiles(photos);
  await page.keyboard.press("ArrowDown");
  await waitForPreview(page);
  await tabTo(".divider");
  await page.keyboard.press("ArrowRight");
  await page.locator('.divider[aria-valuenow="52"]').waitFor();
  await page.keyboard.press("z");
  await page.locator('#zoom-actual[aria-pressed="true"]').waitFor();
  await tabTo("#strength-slider");
  await page.keyboard.press("ArrowLeft");
  await tabTo("#save");
  const [download] = await Promise.all([page.waitForEvent("download"), page.keyboard.press("Enter")]);
  assert.deepEqual(readFileSync(await download.path()), runInfer(photos[1], "--strength=0.99"));
});

test("every control fits a narrow screen, and photos can be removed", async (context) => {
  const page = await openPage(context, PHONE);
  const notes = createUpload(`${"long_name_".repeat(8)}.txt`, Buffer.from("text"));
  await addPhotos(page, [createUpload("lake.jpg", readFileSync(SAMPLE)), notes]);
  await page.locator("li .error").waitFor();
  await saveScreenshot(page, "narrow");
  for (const control of await page.locator(":is(button, input, select, canvas, .name):visible").all()) {
    const { x, width } = await control.boundingBox();
    assert.ok(x >= 0 && x + width <= PHONE.viewport.width, await control.evaluate((element) => element.outerHTML));
  }
  await page.getByRole("button", { name: "Remove lake.jpg" }).tap();
  await page.getByRole("button", { name: "Remove long" }).tap();
  await page.getByRole("button", { name: "Choose photos" }).waitFor();
});

test("the page asks for the token", async (context) => {
  const [tokenFile, token] = [path.join(directory.path, "token"), "0123456789abcdef"];
  writeFileSync(tokenFile, token);
  using protectedServer = await startServer("--token-file", tokenFile);
  const page = await openPage(context, {}, protectedServer.url);
  const submitToken = async (text) => {
    await page.getByRole("textbox", { name: "Token" }).fill(text);
    await page.keyboard.press("Enter");
  };
  await page.locator("#file-input").setInputFiles(SAMPLE);
  await submitToken("incorrect");
  await page.getByText("That token is incorrect.").waitFor();
  await submitToken(token);
  await page.getByText("1280 × 720").waitFor();
  assert.equal((await saveSelectedPhoto(page)).name, "hazy.dehazed.jpg");
});
