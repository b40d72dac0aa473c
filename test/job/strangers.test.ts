// Another user, and mangled messages, beside a job that the test has started. All of it is on loopback.
import { expect, setDefaultTimeout, test } from "bun:test";
import { once } from "node:events";
import { chmodSync, readdirSync, readlinkSync } from "node:fs";
import { connect, createServer } from "node:net";
import { BuncclError } from "bunccl";
import * as fc from "fast-check";
import { RendezvousClient } from "../../src/job/bootstrap/rendezvous/client";
import { frame, jobDigest, PROTOCOL } from "../../src/job/bootstrap/rendezvous/protocol";
import { RendezvousServer } from "../../src/job/bootstrap/rendezvous/server";
import { mangledJson, mangledText } from "../support/mangle";
import { needs } from "../support/needs";
import { CLI, freePort, newFolder, passAlone, scriptOf, start, writeFile } from "../support/processes";
import { readLines, stop, sumsUntilStopped } from "../support/running";

setDefaultTimeout(120_000);

const DIGEST = "0123456789abcdef".repeat(4);
const claimOf = (rank) => ({ room: "rank", rank, size: 2, info: { host: "here", pid: 100 + rank, fd: 3, ranks: 1 } });

function framed(head) {
  const prefix = Buffer.alloc(8);
  prefix.writeUInt32LE(Buffer.byteLength(head));
  return Buffer.concat([prefix, Buffer.from(head)]);
}

/** Frames with a damaged head, frames with a damaged byte, and noise. */
function mangledFrames(heads) {
  const texts = heads.map((head) => JSON.stringify(head));
  const withByte = ([head, at, byte]) => frame(head).with(at % frame(head).length, byte);
  return fc.oneof(
    mangledJson(texts).map(framed),
    mangledText(texts).map(framed),
    fc.tuple(fc.constantFrom(...heads), fc.oneof(fc.nat(7), fc.nat()), fc.nat(255)).map(withByte),
    fc.uint8Array({ minLength: 1, maxLength: 10_000, size: "max" }),
  );
}

const TO_SERVER = mangledFrames([
  { type: "join", claim: claimOf(1), nonce: DIGEST, proof: DIGEST },
  { type: "message", to: [0, 1], more: false },
  { type: "ask-missing" },
  { type: "ended", rank: 1, exitReason: "exited with status 1" },
]);

/** Sends some bytes after the server's greeting. Returns all that it said before the connection closed. */
async function answerTo(port, bytes) {
  let answer = "";
  const socket = connect(port, "127.0.0.1").on("error", () => {});
  socket.on("data", (data) => (answer += data)).once("data", () => socket.end(bytes));
  await new Promise((closed) => socket.on("close", closed));
  return answer;
}

/** Tries mangled messages on a server, which must greet each, and tell it nothing but a refusal. */
function sendMangled(port, seed, after = () => {}) {
  const property = fc.asyncProperty(TO_SERVER, async (bytes) => {
    const types = (await answerTo(port, bytes)).match(/(?<="type":")\w+/g);
    expect(types.filter((type) => type !== "refused")).toEqual(["bunccl"]);
    await after();
  });
  return fc.assert(property, { seed, numRuns: 300, endOnFailure: true });
}

/** Two launchers with a rank each, which meet at a port of loopback. */
async function startJoined(env) {
  const [port, script] = [freePort(), scriptOf(sumsUntilStopped)];
  const flags = ["-n", "1", "--nodes", "2", "--rendezvous", `127.0.0.1:${port}`];
  const launchers = ["0", "1"].map((node) =>
    start([...CLI, "run", ...flags, "--node-rank", node, script], { env, stdin: "pipe" }),
  );
  const pids = (await Promise.all(launchers.map((launcher) => readLines(launcher, 1)))).flat().map(Number);
  return { port, launchers, pids, [Symbol.asyncDispose]: () => stop(...launchers) };
}

test("garbage sent to a running job's rendezvous leaves its results right", async () => {
  await using job = await startJoined();
  const silent = connect(job.port, "127.0.0.1").on("error", () => {});
  await sendMangled(job.port, 1);
  silent.destroy();
});

test("the server drops mangled messages, before and after its clients have met, and their own still arrive", async () => {
  using server = await RendezvousServer.open({ address: "127.0.0.1", ports: [0], job: "job", secret: "secret" });
  const join = (rank) =>
    RendezvousClient.join({ host: "127.0.0.1", ports: [server.port], job: "job" }, "secret", claimOf(rank), 1e5);
  const first = join(0);
  await sendMangled(server.port, 2);
  const [from, to] = await Promise.all([first, join(1)]);
  let sent = 0;
  await sendMangled(server.port, 3, () => from.send([1], Buffer.from(`${sent++}`)));
  for (let i = 0; i < sent; i++) {
    let got = to.receive();
    for (; !got && !to.outage; got = to.receive()) await Bun.sleep(1);
    expect([got.from, `${got.message}`]).toEqual([0, `${i}`]);
  }
  expect([from.exitReasonOf(1), to.exitReasonOf(0)]).toEqual([undefined, undefined]);
});

test("a client that is sent mangled messages fails with an error of ours", async () => {
  const greeting = { type: "bunccl", protocol: PROTOCOL, job: jobDigest("job"), nonce: DIGEST };
  const replies = mangledFrames([greeting, { type: "welcome", proof: DIGEST }, { type: "refused", reason: "no" }]);
  const property = fc.asyncProperty(fc.boolean(), replies, async (greets, bytes) => {
    const say = (socket) => socket.resume().end(greets ? Buffer.concat([frame(greeting), bytes]) : bytes);
    const server = createServer((socket) => say(socket.on("error", () => {}))).listen(0, "127.0.0.1");
    await once(server, "listening");
    const rendezvous = { host: "127.0.0.1", ports: [server.address().port], job: "job" };
    const outcome = await RendezvousClient.join(rendezvous, "secret", claimOf(1), 10).catch((error) => error);
    server.close();
    expect(outcome).toBeInstanceOf(BuncclError);
  });
  await fc.assert(property, { seed: 4, numRuns: 80, endOnFailure: true });
});

needs("other-user", "another user", () => {
  test("can open neither a running job's memory nor its secret, and cannot join it", async () => {
    const HOME = newFolder();
    chmodSync(HOME, 0o755);
    chmodSync(writeFile("public", "anyone may read this", HOME), 0o644);
    await using job = await startJoined({ HOME, BUNCCL_SECRET: "" });
    const processes = [...job.launchers.map(({ pid }) => pid), ...job.pids];
    const memory = processes.flatMap((pid) =>
      readdirSync(`/proc/${pid}/fd`)
        .map((fd) => `/proc/${pid}/fd/${fd}`)
        .filter((path) => readlinkSync(path).startsWith("/memfd:bunccl")),
    );
    expect(memory.length).toBeGreaterThan(1);
    // BUNCCL_SECRET, where it is used, is in the environment.
    const paths = ["public", ".bunccl/secret", ...memory, ...processes.map((pid) => `/proc/${pid}/environ`)];

    const tryAll = async ({ paths, memory, id }) => {
      const { closeSync, openSync } = await import("node:fs");
      const opens = (path) => {
        try {
          closeSync(openSync(path, "r"));
          return "opened";
        } catch ({ code }) {
          return code;
        }
      };
      const asOwner = paths.map(opens);
      process.setgroups([]);
      process.setgid(65534);
      process.setuid(65534);
      const BUNCCL_JOB = [...memory[0].match(/\d+/g), id].join(":");
      const place = { BUNCCL_RANK: "0", BUNCCL_SIZE: "1", BUNCCL_LOCAL_RANK: "0", BUNCCL_LOCAL_SIZE: "1" };
      Object.assign(process.env, { BUNCCL_JOB, ...place });
      await assertRejects(init(), "unavailable", /EACCES.*must run as one user/);
      console.log(JSON.stringify([asOwner, paths.map(opens)]));
    };
    expect(
      JSON.parse(
        await passAlone(tryAll, { data: { paths, memory, id: /\w{32}/.exec(readlinkSync(memory[0]))[0] }, cwd: HOME }),
      ),
    ).toEqual([paths.map(() => "opened"), paths.map((path) => (path === "public" ? "opened" : "EACCES"))]);
  });
});
