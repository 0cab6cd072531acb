// Compares the throughput of `serve` under 64 clients with that of `infer` on a directory, and checks every reply.
// Requires Linux, ffmpeg, `npm ci` and `cargo build --release`.
//
// Usage: node benches/serve/throughput.js [SIZE [PHOTO_COUNT [ROUND_COUNT [MEMORY]]]]

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempDisposableSync, readFileSync, readdirSync, rmSync } from "node:fs";
import { Agent, request } from "node:http";
import { tmpdir } from "node:os";
import path from "node:path";
import { EXECUTABLE, SAMPLE, runFfmpeg, startServer } from "../../tests/serve/support.js";

const CLIENT_COUNT = 64;
const [size = "4000x3000", photoCount = "64", roundCount = "3", memory = "500MB"] = process.argv.slice(2);

async function measureSeconds(run) {
  const startTime = performance.now();
  await run();
  return (performance.now() - startTime) / 1000;
}

async function checkReply(url, agent, { name, input, expected }) {
  const response = await new Promise((resolve, reject) => {
    request(`${url}dehaze`, { method: "POST", agent }, resolve).on("error", reject).end(input);
  });
  assert.equal(response.statusCode, 200, name);
  let offset = 0;
  for await (const chunk of response) {
    assert.ok(chunk.equals(expected.subarray(offset, (offset += chunk.length))), `${name} differs from infer's result`);
  }
  assert.equal(offset, expected.length, name);
}

async function runClients(url, photos) {
  const [agent, pendingPhotos] = [new Agent({ keepAlive: true }), photos.values()];
  const runClient = async () => {
    for (const photo of pendingPhotos) await checkReply(url, agent, photo);
  };
  await Promise.all(Array.from({ length: CLIENT_COUNT }, runClient));
  agent.destroy();
}

using directory = mkdtempDisposableSync(path.join(tmpdir(), "tnet-serve-"));
const [inputs, outputs] = ["inputs", "outputs"].map((name) => path.join(directory.path, name));
mkdirSync(inputs);
// The noise differs in each photo, so a swapped reply fails the check.
const filter = `scale=${size},loop=-1:1,noise=alls=6:allf=t,hue=h=n`;
runFfmpeg("-i", SAMPLE, "-vf", filter, "-frames:v", photoCount, "-q:v", "3", path.join(inputs, "%d.jpg"));

using server = await startServer("--memory", memory);
const [inferTimes, serveTimes] = [[], []];
for (let round = 0; round < roundCount; round++) {
  rmSync(outputs, { recursive: true, force: true });
  const options = ["infer", inputs, "-o", outputs, "--quiet", "--device=cpu", "--memory", memory];
  inferTimes.push(await measureSeconds(() => execFileSync(EXECUTABLE, options)));
  const photos = readdirSync(inputs).map((name) => {
    return { name, input: readFileSync(path.join(inputs, name)), expected: readFileSync(path.join(outputs, name)) };
  });
  serveTimes.push(await measureSeconds(() => runClients(server.url, photos)));
}
const [inferRate, serveRate] = [inferTimes, serveTimes].map((times) => photoCount / Math.min(...times));
const peakKibibytes = readFileSync(`/proc/${server.child.pid}/status`, "utf8").match(/VmHWM:\s*(\d+)/)[1];
console.log(
  `${photoCount} photos of ${size}: infer ${inferRate.toFixed(1)}/s, serve ${serveRate.toFixed(1)}/s, ` +
    `ratio ${(serveRate / inferRate).toFixed(2)}, peak memory ${Math.round(peakKibibytes * 1.024e-3)} MB of ${memory}`,
);
