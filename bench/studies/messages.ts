// Messages between two processes: beside Workers' postMessage, beside mpi4py if Python has it, and beside `send`. Then what
// an idle rank costs, and how soon it answers.
//
//   bun bench/studies/messages.ts
import { join } from "node:path";
import { type Communicator, spawn } from "bunccl";
import { MiB } from "../../src/core/size";
import { median, printRow, skip } from "../support";

const SMALL = { id: 7, name: "task", args: [1.5, 2, 3], urgent: true };
const [TRIPS, PASSES, IDLE_MS] = [50_000, 5, 10_000];
const FOREVER = { timeout: Number.POSITIVE_INFINITY };

/** The median pass, in µs for each of its calls. */
async function time(calls: number, pass: () => unknown): Promise<number> {
  const times: number[] = [];
  for (let i = 0; i < PASSES; i++) {
    const start = Bun.nanoseconds();
    await pass();
    times.push((Bun.nanoseconds() - start) / 1e3 / calls);
  }
  return median(times);
}

export default async (comm: Communicator): Promise<Record<string, number>> => {
  const { rank } = comm;
  const [peer, long] = [1 - rank, new Float32Array(4 * MiB).fill(rank)];
  const trips = (count: number, send: () => unknown, receive: () => unknown): Promise<number> =>
    time(count, () => {
      for (let i = 0; i < count; i++) for (const half of rank === 0 ? [send, receive] : [receive, send]) half();
    });
  const awaited = async (): Promise<void> => {
    for (let i = 0; i < TRIPS / 5; i++) {
      if (rank === 0) await comm.async.sendValue(SMALL, peer);
      await comm.async.recvValue({ from: peer });
      if (rank === 1) await comm.async.sendValue(SMALL, peer);
    }
  };
  const receive = (): unknown => comm.recvValue({ from: peer });
  const figures: Record<string, number> = {
    small: await trips(TRIPS, () => comm.sendValue(SMALL, peer), receive),
    awaited: await time(TRIPS / 5, awaited),
    long: await trips(20, () => comm.sendValue(long, peer), receive),
    fresh: await trips(
      20,
      () => comm.send(long, peer),
      () => comm.recv(new Float32Array(long.length), peer),
    ),
    send: await trips(
      20,
      () => comm.send(long, peer),
      () => comm.recv(long, peer),
    ),
  };
  const x = new Int32Array(1);
  const waits = {
    recvValue: [() => comm.sendValue(0, 1), () => comm.recvValue(FOREVER)],
    "async.recvValue": [() => comm.sendValue(0, 1), () => comm.async.recvValue(FOREVER)],
    recv: [() => comm.send(x, 1), () => comm.recv(x, 0, FOREVER)],
    "async.recv": [() => comm.send(x, 1), () => comm.async.recv(x, 0, FOREVER)],
  } as const;
  for (const [name, [ask, wait]] of Object.entries(waits)) {
    const [loads, delays] = [[] as number[], [] as number[]];
    for (let i = 0; i < 3; i++) {
      const before = process.cpuUsage();
      if (rank === 0) await Bun.sleep(IDLE_MS);
      const start = Bun.nanoseconds();
      await (rank === 0 ? ask() : wait());
      const { user, system } = process.cpuUsage(before);
      if (rank === 1) comm.sendValue((user + system) / 10 / IDLE_MS, 0);
      else loads.push(comm.recvValue<number>().value);
      delays.push((Bun.nanoseconds() - start) / 1e3);
    }
    Object.assign(figures, { [`${name} load`]: median(loads), [`${name} delay`]: median(delays) });
  }
  return figures;
};

async function timeWorkers(): Promise<number> {
  const worker = new Worker(URL.createObjectURL(new Blob(["self.onmessage = ({ data }) => postMessage(data);"])));
  const pass = (): Promise<void> =>
    new Promise((resolve) => {
      let left = TRIPS / 5;
      worker.onmessage = () => (--left > 0 ? worker.postMessage(SMALL) : resolve());
      worker.postMessage(SMALL);
    });
  return await time(TRIPS / 5, pass).finally(() => worker.terminate());
}

function timeMpi4py(): number | undefined {
  const asRoot = ["env", "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"];
  const cmd = [...asRoot, "mpirun", "-n", "2", "python3", join(import.meta.dir, "../workers/messages.py")];
  const isThere = Bun.which("mpirun") && Bun.spawnSync(["python3", "-c", "import mpi4py"]).success;
  if (!isThere) return void skip("mpi4py", "python3 lacks it, or there is no mpirun");
  return Number(Bun.spawnSync([...cmd, JSON.stringify(SMALL), `${TRIPS}`, `${PASSES}`], { stderr: "inherit" }).stdout);
}

if (import.meta.main) {
  const [workers, mpi4py] = [await timeWorkers(), timeMpi4py()];
  const [ours] = (await spawn(import.meta.path, { ranks: 2 })) as [Record<string, number>];
  const say = (...cells: (string | number)[]): void =>
    printRow([44, 10], ...cells.map((cell) => (typeof cell === "number" ? Number(cell.toPrecision(3)) : cell)));
  say("A round trip", "µs", "peer's µs", "ratio");
  for (const [name, time, peer] of [
    ["a small object, against postMessage", ours.small!, workers],
    ["the same, awaited", ours.awaited!, workers],
    ["a small object, against mpi4py", ours.small!, mpi4py],
    ["16 MiB as a value, against send", ours.long!, ours.send],
    ["the same, against send into new arrays", ours.long!, ours.fresh],
  ] as const)
    if (peer) say(name, time, peer, peer / time);
  say(`After ${IDLE_MS / 1000} s of waiting in`, "% of a core", "answer, µs");
  for (const name of ["recvValue", "async.recvValue", "recv", "async.recv"])
    say(name, ours[`${name} load`]!, ours[`${name} delay`]!);
}
