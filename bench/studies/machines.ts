// The user's loop between machines, which are network namespaces joined by TCP, beside the same Open MPI from C. It needs root.
//
//   bun bench/studies/machines.ts MACHINES RANKS_ON_EACH [SIZES] [PATTERNS] [EFFORT] [ROUNDS]
import { join } from "node:path";
import { parseSize } from "../../src/measure/timing/sizes";
import { CLI } from "../compare/entries";
import { findMpis } from "../compare/mpis";
import { compare, DEFAULT_PATTERNS, EFFORTS, type Library } from "../loop/compare";
import { scratchFolder } from "../support";

const [count = "2", each = "1", sizes = "8,1K,64K,1M,16M", patterns, effort = EFFORTS.warm, rounds = 1] =
  process.argv.slice(2);
const [machines, ranks] = [Number(count), Number(count) * Number(each)];
const folder = scratchFolder();
const mpi = findMpis([], folder).find(({ name }) => name.startsWith("Open MPI"));
if (!mpi) throw new Error("There is no Open MPI.");

const network = join(import.meta.dir, "../../test/support/network.sh");
const script = join(import.meta.dir, "../loop/rank.ts");
const hosts = Array.from({ length: machines }, (_, i) => `host${i}:${each}`).join();
// With fewer cores than ranks, every library has to yield.
const yields = Number(ranks > navigator.hardwareConcurrency);
const settings = `--mca plm ^isolated --mca plm_rsh_agent "$REMOTE_SHELL" --mca pml ob1 --mca btl tcp,vader,self
  --mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0 --mca mpi_yield_when_idle ${yields} --bind-to none`;
const mpirun = `$ON host0 ${mpi.launcher(ranks).join(" ")} --host ${hosts} ${settings.replace("\n", "")} "$@"`;
const run = `for i in $(seq 0 ${machines - 1}); do
  $ON host$i "$1" "$2" run -n ${each} --nodes ${machines} --node-rank $i --rendezvous host0:29400 "\${@:3}" & pids+=($!)
done; for pid in "\${pids[@]}"; do wait $pid || exit; done`;

const libraries: Library[] = [
  { name: "over mpi", role: "bunccl", command: [network, count, mpirun, process.execPath, script] },
  { name: "over ucx", role: "bunccl", command: [network, count, run, process.execPath, CLI, script] },
  {
    name: mpi.name,
    role: "peer",
    command: [network, count, mpirun, mpi.build(join(import.meta.dir, "../loop/rank.c"))!],
  },
];
compare(libraries, folder, {
  title: `The user's loop on ${machines} machines with ${each} ranks each`,
  ranks,
  effort: Number(effort),
  patterns: patterns?.split(",") ?? DEFAULT_PATTERNS,
  sizes: sizes.split(",").map(parseSize),
  rounds: Number(rounds),
});
