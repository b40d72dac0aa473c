// What a job prints and writes when it fails.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { full } from "../support/needs";
import { newFolder, runJob } from "../support/processes";

setDefaultTimeout(120_000);

describe("the flight recorder", () => {
  const reportOf = async (size, body, env = {}) => {
    const cache = newFolder();
    const { stderr } = await runJob(size, body, { env: { BUNCCL_CACHE: cache, ...env } });
    const [name, ...more] = readdirSync(join(cache, "reports"));
    const path = join(cache, "reports", name);
    expect([more, statSync(path).mode & 0o077, statSync(join(cache, "reports")).mode & 0o077]).toEqual([[], 0, 0]);
    expect(stderr).toContain(path);
    return { stderr, file: readFileSync(path, "utf8") };
  };

  test("shows where a dead rank was, after the launcher has named it, and before the survivors' errors", async () => {
    const { stderr, file } = await reportOf(3, async ({ rank }) => {
      using comm = await init();
      for (let i = 1; i <= 20; i++) comm.allReduce(new Int8Array(i));
      if (rank < 2) comm[rank ? "recv" : "send"](new Float32Array(5), 1 - rank);
      if (rank === 1) killSelf();
      comm.barrier();
    });
    expect(stderr).toStartWith("bunccl run: rank 1 was killed by SIGKILL");
    expect(stderr).toMatch(/rank 1: recv\(5 × float32, from 0\) of communicator \d+; it (died|was killed)/);
    expect(file).toMatch(/Rank 1, oldest first:\n {2}call 6 .*allReduce\(6 × int8, op sum\)\n(.*\n){14} {2}recv/);
  });

  full.test("is read by the launcher if no rank notices a death", async () => {
    const { stderr } = await reportOf(2, async ({ rank }) => {
      using comm = await init();
      comm.barrier();
      if (rank === 1) process.kill(process.pid, "SIGTERM");
      await Bun.sleep(1000);
    });
    expect(stderr).toMatch(/rank 1: call 1 .*barrier\(\); it was killed by SIGTERM/);
  });

  test("shows a mismatch", async () => {
    const { stderr } = await reportOf(3, async ({ rank }) =>
      (await init()).allReduce(new Int8Array(rank === 2 ? 3 : 4)),
    );
    expect(stderr).toMatch(/rank 2: call 1 of communicator 1, allReduce\(3 × int8/);
    expect(stderr).toMatch(/ranks? [01, ]+: call 1 .*\(4 × int8/);
  });

  full.test("shows a timeout, which one rank has announced while it waited", async () => {
    const body = async ({ rank }) => {
      (await init({ timeout: 60_000 })).close();
      using comm = await init();
      comm.barrier();
      if (rank === 0) await Bun.sleep(3500);
      else comm.broadcast(new Int8Array(2));
    };
    const { stderr } = await reportOf(3, body, { BUNCCL_TIMEOUT: "2500" });
    expect(stderr.match(/Rank \d has been waiting .*/g)).toEqual([
      expect.stringMatching(/^Rank [12] .* s for rank 0 in call 2, broadcast.*2.5 s/),
    ]);
    expect(stderr).toMatch(/rank 0: call 1 .*barrier/);
  });
});

test("the launcher prints the error of a rank that threw before those that follow from it", async () => {
  const { stderr } = await runJob(3, async ({ rank }) => {
    const comm = await init();
    if (rank < 2) return comm.barrier();
    comm.close();
    await Bun.sleep(300);
    throw new Error(["the", "cause"].join(" "));
  });
  expect(stderr).toMatch(
    /^(?:(?!Lost rank 2).)*error: the cause.*bunccl run: rank 2 exited with status 1.*Lost rank 2/s,
  );
});
