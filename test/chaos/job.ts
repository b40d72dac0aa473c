// A job as plain data, made from a seed. Every rank takes its steps in the one order, so a sound job cannot deadlock.
import { ARRAYS, DTYPES, OPS } from "../support/reference";
import { SHAPES } from "../support/sweep";
import { diceOf, upTo } from "./dice";
import { addFault } from "./fault";

/** Each pair costs a compilation on a GPU. None is a float's `avg`, which NCCL rounds in its own way. */
const GPU_ARITHMETIC = [
  ["float32", "sum"],
  ["int32", "max"],
  ["bfloat16", "sum"],
  ["uint8", "avg"],
];
const MOST_BYTES = 4 * 2 ** 20;

export const TRANSPORTS = { host: ["auto", "shm"], gpu: ["ipc", "nccl", "staged"] };

/**
 * `groups` are the job's communicators, with their `members` and `helpers` as ranks of the job, and the `names` that
 * errors give those. Each step has the `group` that it calls, and the `ranks` that take it.
 */
export function jobOf(seed, { onGpu = false, transport: wanted, fault } = {}) {
  const dice = diceOf(seed);
  const drawn = dice.pick(TRANSPORTS[onGpu ? "gpu" : "host"]);
  const transport = wanted ?? drawn;
  // Opening a GPU takes a second for each rank, so large jobs are rare there.
  const gpuSizes = transport === "nccl" ? [2, 2, 2, 3, 3, 4] : [2, 2, 2, 2, 3, 3, 3, 4, 4, 5 + dice.below(4)];
  const size = onGpu ? dice.pick(gpuSizes) : 2 + dice.below(7);
  const job = {
    seed,
    size,
    onGpu,
    transport,
    algorithm: !onGpu && dice.chance(0.1) ? "planned" : "auto",
    gpus: dice.pick([1, size]),
    groups: [{ members: upTo(size), helpers: [], names: upTo(size) }],
    steps: [],
  };
  const writer = new StepWriter(job, dice);
  writer.add(0, { kind: "init" });
  for (let left = 3 + dice.below(onGpu ? 5 : 14); left > 0; left--) writer.addAny();
  // Through this every rank needs every other, so no earlier fault may go unnoticed.
  writer.add(0, { kind: "barrier" });
  writer.add(0, { kind: "finish" });
  if (dice.chance(2 / 3) || fault) addFault(job, dice, fault);
  return job;
}

class StepWriter {
  #job;
  #dice;
  #open = [0];
  #arithmetic;
  /** How many more steps may open connections. Over NCCL, each takes seconds. */
  #openings;

  constructor(job, dice) {
    this.#job = job;
    this.#dice = dice;
    this.#arithmetic = job.onGpu ? dice.pick(GPU_ARITHMETIC) : undefined;
    this.#openings = job.transport === "nccl" ? dice.below(2) : Infinity;
  }

  add(group, step) {
    const dice = this.#dice;
    const ranks = step.ranks ?? this.#job.groups[group].members;
    const delays = Object.fromEntries(ranks.filter(() => dice.chance(0.08)).map((rank) => [rank, dice.spread(60)]));
    const asyncRanks = ranks.filter(() => dice.chance(0.35));
    this.#job.steps.push({ group, ranks, delays, asyncRanks, seed: dice.below(10_000), ...step });
  }

  addAny() {
    const dice = this.#dice;
    const group = dice.pick(this.#open);
    const { members } = this.#job.groups[group];
    const kind = dice.chance(0.45) && this.#openings-- > 0 && dice.below(8);
    if (kind === false) this.#addCall(group);
    else if (kind < 3) this.#addTransfers(group);
    else if (kind < 5) this.#addSplit(group);
    else if (kind < 7 && members.length > 2) this.#addSubset(group);
    else if (group === 0 || dice.chance(0.5)) this.#addProgram(group);
    else this.#addClose(group);
  }

  #addCall(group) {
    const dice = this.#dice;
    if (dice.chance(0.15)) return this.add(group, { kind: dice.pick(["barrier", "values"]) });
    const { onGpu, transport, algorithm, groups } = this.#job;
    const { members, isSubset } = groups[group];
    const names = Object.keys(SHAPES).filter(
      (name) => name !== "scan" && (name !== "sendRecv" || transport !== "nccl"),
    );
    const memory = this.#memory();
    const calls = upTo(memory !== "alloc" && dice.chance(0.2) ? 2 + dice.below(2) : 1).map(() => {
      const [name, data] = [dice.pick(names), this.#data()];
      const { splits, joins } = SHAPES[name];
      const length = splits || joins ? Math.ceil(data.length / members.length) : data.length;
      // Plans and NCCL add in an order of their own, so they get numbers for which that does not matter.
      return { name, ...data, length, exact: isSubset || algorithm === "planned" || (onGpu && transport === "nccl") };
    });
    this.add(group, { kind: "collectives", memory, calls });
  }

  #addTransfers(group) {
    const dice = this.#dice;
    const size = this.#job.groups[group].members.length;
    const count = this.#job.transport === "nccl" ? 1 : 1 + dice.below(2 * size);
    const messages = upTo(count).map(() => ({ from: dice.below(size), to: dice.below(size), ...this.#data() }));
    this.add(group, { kind: "transfers", memory: this.#memory(), messages });
  }

  #addProgram(group) {
    const dice = this.#dice;
    const [dtype, ops] = this.#job.onGpu ? ["int32", ["max"]] : [dice.pick(["int32", "uint8", "int64"]), OPS];
    this.add(group, { kind: "program", memory: this.#memory(), dtype, ops, scale: dice.spread(500) });
  }

  #addSplit(group) {
    const dice = this.#dice;
    const { members } = this.#job.groups[group];
    const splitKeys = members.map(() => [dice.pick([0, 0, 0, 1, 1, -7, null]), dice.below(5) - 2]);
    const byKey = upTo(members.length).sort((a, b) => splitKeys[a][1] - splitKeys[b][1]);
    const made = [];
    for (const [color, ranks] of Map.groupBy(byKey, (rank) => splitKeys[rank][0])) {
      if (color === null) continue;
      made.push(this.#newGroup({ members: ranks.map((r) => members[r]), helpers: [], names: upTo(ranks.length) }));
    }
    this.#open.push(...made);
    this.add(group, { kind: "split", splitKeys, made });
  }

  /** Helpers can do nothing else while they serve, so a subset's whole life is written at once. */
  #addSubset(parent) {
    const dice = this.#dice;
    const all = this.#job.groups[parent].members;
    const order = dice.shuffled(upTo(all.length));
    const members = order.splice(0, 2 + dice.below(all.length - 2));
    const helpers = order.splice(0, 1 + dice.below(order.length));
    const paths = [members, ...helpers.map((helper) => members.toSpliced(1, 0, helper))];
    const inJob = (ranks) => ranks.map((rank) => all[rank]);
    const names = [...members, ...helpers];
    const group = this.#newGroup({ members: inJob(members), helpers: inJob(helpers), names, isSubset: true });
    this.add(parent, { kind: "subset", members, options: { helpers, paths }, made: [group] });
    this.add(group, { kind: "serve", ranks: inJob([...helpers, ...order]) });
    for (let left = 1 + dice.below(3); left > 0; left--) this.#addCall(group);
    this.add(group, { kind: "close", ranks: all });
  }

  #addClose(group) {
    this.#open = this.#open.filter((other) => other !== group);
    this.add(group, { kind: "close" });
  }

  #newGroup(group) {
    return this.#job.groups.push(group) - 1;
  }

  #memory() {
    return this.#job.onGpu && this.#dice.chance(0.9)
      ? "gpu"
      : this.#dice.pick(["host", "host", "resizable", "alloc", "alloc"]);
  }

  #data() {
    const dice = this.#dice;
    const [dtype, op] = this.#arithmetic ?? [dice.pick(DTYPES), dice.pick(OPS)];
    const bytes = dice.chance(0.07) ? 0 : dice.chance(0.12) ? dice.below(MOST_BYTES) : dice.spread(MOST_BYTES);
    return { dtype, op, length: Math.ceil(bytes / ARRAYS[dtype].BYTES_PER_ELEMENT), seed: dice.below(10_000) };
  }
}
