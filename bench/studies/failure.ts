// How long after a rank is killed the last survivor has its error.
//
//   bun bench/studies/failure.ts [host|gpu] [jobs for each row]
import { join } from "node:path";
import { CLI } from "../compare/entries";
import { freePort, median, printRow, scratchFolder } from "../support";
import type { Scene } from "../workers/victim";

const [on = "host", jobs = "10"] = process.argv.slice(2);
const RANKS = 4;
// The jobs share one cache of kernels, and leave their reports there.
const cache = scratchFolder();

/** Each machine has a launcher of its own, and they meet on loopback. */
async function delayOf(scene: Scene, machines: number): Promise<number> {
  const address = `127.0.0.1:${freePort()}`;
  const outputs = Array.from({ length: machines }, async (_, node) => {
    const place = machines > 1 ? ["--nodes", machines, "--node-rank", node, "--rendezvous", address] : [];
    const launcher = [process.execPath, CLI, "run", "-n", RANKS / machines, ...place].map(String);
    const { stdout, stderr } = Bun.spawn(
      [...launcher, join(import.meta.dir, "../workers/victim.ts"), JSON.stringify(scene)],
      {
        env: { ...process.env, BUNCCL_CACHE: cache, BUNCCL_SECRET: cache, BUNCCL_HOSTID: `machine${node}` },
        stderr: "pipe",
      },
    );
    return (await Promise.all([stdout.text(), stderr.text()])).join("");
  });
  const text = (await Promise.all(outputs)).join("");
  const [died, heard] = [/^died (.*)/gm, /^heard (.*)/gm].map((line) =>
    Array.from(text.matchAll(line), ([, time]) => Number(time)),
  );
  if (heard!.length !== RANKS - 1) throw new Error(`Not every survivor named the lost rank.\n${text}`);
  return Math.max(...heard!) - died![0]!;
}

const ROWS: Record<string, [name: string, work: Scene["work"], transport: Scene["transport"], machines: number][]> = {
  host: [
    ["allReduce over shm", "host", "auto", 1],
    ["async.allReduce over shm", "async", "auto", 1],
    ["barrier on 2 machines", "barrier", "auto", 2],
    ["allReduce on 4 machines", "host", "auto", 4],
  ],
  gpu: [
    ["allReduce over ipc", "gpu", "ipc", 1],
    ["allReduce over nccl", "gpu", "nccl", 1],
  ],
};

const WIDTHS = [26, 12];
printRow(WIDTHS, `${RANKS} ranks`, "survivors", "median, ms", "worst, ms");
for (const [name, work, transport, machines] of ROWS[on]!) {
  for (const isBusy of [true, false]) {
    const delays: number[] = [];
    for (let job = 0; job < Number(jobs); job++)
      delays.push(await delayOf({ work, transport, isBusy, after: 200 + 37 * job }, machines));
    printRow(WIDTHS, name, isBusy ? "working" : "waiting", median(delays).toFixed(1), Math.max(...delays).toFixed(1));
  }
}
