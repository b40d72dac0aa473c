// What `bunccl run` does with its ranks' output.
import { expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { needs } from "../support/needs";
import { CLI, newFolder, passJob, run, scriptOf, sortedLines, startJob } from "../support/processes";

setDefaultTimeout(120_000);

/** Reads a child's output up to the end of `text`. */
async function readUntil(child, text) {
  const reader = child.stdout.getReader();
  let output = "";
  while (!output.includes(text)) {
    const { value, done } = await reader.read();
    if (done) throw new Error(`It ended after ${JSON.stringify(output)}.`);
    output += Buffer.from(value);
  }
  reader.releaseLock();
  return output;
}

test("one rank's unfinished line is passed on as written", async () => {
  expect(await passJob(2, ({ rank }) => rank === 1 && process.stdout.write("no newline"))).toBe("no newline");
});

needs("full", "the relay", () => {
  test("passes on binary output as written", async () => {
    const job = startJob(2, async ({ rank }) => {
      const floats = Float32Array.from({ length: 100_000 }, (_, i) => i + rank / 4);
      using comm = await init();
      if (rank === 0) await Bun.write(Bun.stdout, floats);
      comm.barrier();
    });
    const expected = Float32Array.from({ length: 100_000 }, (_, i) => i);
    expect(Buffer.from(await job.stdout.bytes()).equals(Buffer.from(expected.buffer))).toBe(true);
    const both = startJob(2, ({ rank }) => Bun.write(Bun.stdout, Int32Array.of(rank + 1)));
    expect([...new Int32Array(await new Response(both.stdout).arrayBuffer())].sort()).toEqual([1, 2]);
  });

  test("parts the unfinished lines of different ranks", async () => {
    expect(sortedLines(await passJob(3, ({ rank }) => process.stdout.write(`rank ${rank}`)))).toEqual([
      "rank 0",
      "rank 1",
      "rank 2",
    ]);
  });

  test("shows a prompt before its answer, and other ranks' lines while it waits", async () => {
    const body = async ({ rank }) => {
      if (rank === 1) process.on("SIGUSR2", () => console.log("still here"));
      else process.on("SIGUSR2", () => {});
      using comm = await init();
      if (rank === 0) console.log(`got ${prompt("Overwrite?")}`);
      await comm.async.barrier();
    };
    const job = startJob(2, body, { stdin: "pipe", timeout: 30_000 });
    expect(await readUntil(job, "? ")).toBe("Overwrite? ");
    job.kill("SIGUSR2");
    expect(await readUntil(job, "here\n")).toBe("\nstill here\n");
    job.stdin.write("yes\n");
    await job.stdin.end();
    expect([await readUntil(job, "\n"), await job.exited]).toEqual(["got yes\n", 0]);
  });

  test("keeps a line whole that is shown in part while another rank prints", async () => {
    const output = await passJob(2, async ({ rank }) => {
      using comm = await init();
      if (rank === 0) await Bun.write(Bun.stdout, "working... ");
      await Bun.sleep(300);
      comm.barrier();
      if (rank === 1) console.log("meanwhile");
      comm.barrier();
      await Bun.sleep(50);
      if (rank === 0) console.log("done");
    });
    expect(sortedLines(output)).toEqual(["meanwhile", "working... done"]);
  });

  test.each([
    ["a full disk", '"$@" >/dev/full', /ENOSPC/],
    ["a write that is cut short", 'ulimit -f 4096; "$@" >"$0"', /EFBIG/],
  ])("reports %s once, lets the job finish, and fails", async (_, line, cause) => {
    const script = scriptOf(async ({ rank }) => {
      if (rank === 0) console.log("x".repeat(5_000_000));
      await Bun.sleep(200);
      if (rank === 0) console.error("finished");
    });
    const shell = ["sh", "-c", line, join(newFolder(), "out")];
    const { status, stderr } = await run([...shell, ...CLI, "run", "-n", "2", script]);
    const [said, ...rest] = sortedLines(stderr);
    expect(said).toMatch(/^bunccl run: the ranks' standard output is being lost: /);
    expect(said).toMatch(cause);
    expect([rest, status]).toEqual([["finished"], 1]);
  });
});
