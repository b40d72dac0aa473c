// A barrier over UCX as machines are added: its time, and the messages that it costs each. The machines are on loopback.
//
//   bun bench/studies/barrier.ts [MACHINES...]
import { init } from "bunccl";
import { UcxNetwork } from "../../src/ucx/network";
import { CLI } from "../compare/entries";
import { freePort, median, printRow } from "../support";

const WIDTHS = [8, 10, 26];

if (process.env.BUNCCL_RANK) {
  using comm = await init();
  const calls = comm.size > navigator.hardwareConcurrency ? Math.ceil(20_000 / comm.size ** 1.5) : 20_000;
  const passes = Array.from({ length: 5 }, () => {
    const start = Bun.nanoseconds();
    for (let i = 0; i < calls; i++) comm.barrier();
    return (Bun.nanoseconds() - start) / 1e3 / calls;
  });
  const { send } = UcxNetwork.prototype;
  let sent = 0;
  UcxNetwork.prototype.send = function (...args: Parameters<typeof send>): ReturnType<typeof send> {
    sent++;
    return send.apply(this, args);
  };
  comm.barrier();
  const most = Math.max(...comm.allGatherValues(sent));
  const x = Int32Array.of(comm.rank + 1);
  comm.allReduce(x);
  if (2 * x[0]! !== comm.size * (comm.size + 1)) throw new Error("The all-reduce gave a wrong result.");
  if (comm.rank === 0) printRow(WIDTHS, comm.size, median(passes).toFixed(1), most);
} else {
  printRow(WIDTHS, "machines", "µs", "messages from each, at most");
  for (const machines of process.argv.length > 2 ? process.argv.slice(2).map(Number) : [2, 4, 8, 14, 64]) {
    const place = ["--nodes", `${machines}`, "--rendezvous", `127.0.0.1:${freePort()}`];
    const nodes = Array.from({ length: machines }, (_, node) =>
      Bun.spawn([process.execPath, CLI, "run", "-n", "1", ...place, "--node-rank", `${node}`, import.meta.path], {
        env: { ...process.env, BUNCCL_HOSTID: `machine${node}` },
        stdout: "inherit",
      }),
    );
    if ((await Promise.all(nodes.map(({ exited }) => exited))).some(Boolean)) process.exit(1);
  }
}
