// After `bunccl tune`, `auto` beside every transport, at sizes between those that were tuned.
//
//   bun bench/studies/tuned.ts group 2                      ranks in one process
//   bunccl run -n 2 bench/studies/tuned.ts gpu              a process for each
//   mpirun -n 2 bun bench/studies/tuned.ts host
import { Device, DeviceGroup, init } from "bunccl";
import { communicatorSubject, countFor, groupSubject, type Pattern, type Subject, warmUp } from "bunccl/measure";
import { formatBytes, KiB, MiB } from "../../src/core/size";
import { Stopwatch } from "../../src/measure/timing/stopwatch";
import { openGpuPath } from "../../src/measure/timing/subjects";
import { timeInTurns } from "../../src/measure/tune";
import { printRow } from "../support";

const SIZES = [64, 1.5 * KiB, 20 * KiB, 96 * KiB, 640 * KiB, 3 * MiB, 20 * MiB, 64 * MiB];
const PATTERNS: Pattern[] = ["all_reduce", "broadcast", "all_gather"];
const [where, ranks] = process.argv.slice(2) as ["group" | "gpu" | "host", string];
const TURNS = 25;

using owned = new DisposableStack();
const subjects = new Map<string, Subject>();
const names = { group: ["ipc", "nccl"], gpu: ["ipc", "nccl", "staged"], host: ["shm", "mpi"] } as const;
for (const transport of ["auto", ...names[where]] as const) {
  if (where === "group") {
    const members = Array.from({ length: Number(ranks) }, (_, rank) => rank % Device.count());
    subjects.set(
      transport,
      groupSubject(owned.use(await DeviceGroup.open(members, { transport: transport as "auto" }))),
    );
  } else {
    const comm = owned.use(await init({ transport }));
    if (where === "gpu") openGpuPath(comm);
    subjects.set(transport, communicatorSubject(comm, where));
  }
}

const { backend } = subjects.get("auto")!;
const say = (...cells: string[]): unknown => backend.ranks[0] === 0 && printRow([12, 10], ...cells);
say("µs", "size", ...subjects.keys(), "auto ÷ best", "auto takes");
for (const pattern of PATTERNS) {
  for (const subject of subjects.values()) warmUp(subject, { pattern, dtype: "float32" }, 100);
  for (const bytes of SIZES) {
    using stack = new DisposableStack();
    const testCase = { pattern, dtype: "float32", count: countFor(pattern, "float32", bytes, backend.size) } as const;
    const stopwatches = [...subjects.values()].map((subject) => stack.use(new Stopwatch(subject, testCase, {}, false)));
    if (stopwatches.some((stopwatch) => stopwatch.check() > 0)) throw new Error(`${pattern} gave a wrong result.`);
    const times = timeInTurns(stopwatches, TURNS);
    const ratio = (times[0]! / Math.min(...times.slice(1))).toFixed(2);
    say(
      pattern,
      formatBytes(bytes),
      ...times.map((time) => time.toFixed(2)),
      ratio,
      backend.algorithm(testCase).split(" ").at(-1)!,
    );
  }
}
