// Starts the server and Chromium, and creates photos, for the page's tests and the benchmarks.

import { execFileSync, spawn } from "node:child_process";
import { existsSync } from "node:fs";
import path from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

export const ROOT = path.resolve(import.meta.dirname, "../..");
export const TARGET_DIRECTORY = path.resolve(ROOT, process.env.CARGO_TARGET_DIR ?? "target");
export const EXECUTABLE = path.join(TARGET_DIRECTORY, "release/tnet-engine");
export const SAMPLE = path.join(ROOT, "samples/hazy.jpg");

/** Starts `tnet-engine serve` on a free loopback port. Disposing of the result stops it. */
export async function startServer(...options) {
  const commandLine = ["serve", "--quiet", "--listen=0", "--device=cpu", ...options];
  const child = spawn(EXECUTABLE, commandLine, { stdio: ["ignore", "pipe", "inherit"] });
  for await (const url of createInterface(child.stdout)) {
    return { url, child, [Symbol.dispose]: () => child.kill("SIGKILL") };
  }
  throw new Error("the server exited before it printed its address");
}

/** Launches the browser that `CHROMIUM` names, or else the `chromium` on `PATH`. */
export function launchBrowser() {
  const candidates = process.env.PATH.split(path.delimiter).map((directory) => path.join(directory, "chromium"));
  const executablePath = process.env.CHROMIUM ?? candidates.find((candidate) => existsSync(candidate));
  if (!executablePath) throw new Error("chromium is not on PATH; install it, or set CHROMIUM");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

export function runFfmpeg(...options) {
  return execFileSync("ffmpeg", ["-nostdin", "-v", "error", ...options], { maxBuffer: Infinity });
}

/** Waits until the viewer has drawn every preview that it requested. */
export async function waitForPreview(page) {
  await page.locator('#viewer[aria-busy="false"]').waitFor();
  await page.evaluate(() => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve))));
}
