// One rank of a chaos job. It behaves as a plain script would: at the first error it closes everything and leaves.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { BuncclError, Device, init } from "../../src/index";
import { newAlarm } from "./alarm";
import { diaryWriter, REPORTED } from "./diary";
import { STEPS } from "./steps";

const folder = process.argv[2];
const job = JSON.parse(readFileSync(join(folder, "job.json"), "utf8"));
const rank = Number(process.env.BUNCCL_RANK);
const note = diaryWriter(folder, rank);
const fault = job.fault?.rank === rank ? job.fault : undefined;
const signal = { kill: "SIGKILL", stop: "SIGSTOP" }[fault?.kind];
const alarm = signal && newAlarm(signal);
/** By group. */
const comms = new Map();
const deliberate = new Error("A chaos rank throws on purpose");
const facts = ({ code, ranks, message }) => ({ code, ranks, message });

function strike() {
  note("struck");
  if (signal) process.kill(process.pid, signal);
  else if (fault.kind === "exit") process.exit(fault.status);
  else throw deliberate;
}

/** Makes a call with the fault inside it. A script can exit or throw only while an asynchronous one is pending. */
async function interrupted(call) {
  if (!signal) {
    Promise.resolve(call()).catch(() => {});
    if (fault.after > 1000) await Bun.sleep(fault.after / 1000);
    strike();
  }
  note("struck");
  alarm(fault.after);
  const due = performance.now() + fault.after / 1000;
  const result = await call();
  // The call may win the race, and the fault must still fall within this step.
  Bun.sleepSync(Math.max(0, due - performance.now()) + 20);
  return result;
}

async function open(call) {
  const { transport, algorithm, timeout, patience } = job;
  // A short timeout must not count the time that processes take to start, or to open a GPU.
  if (timeout < patience) {
    const patient = await init({ timeout: patience });
    comms.set("patient", patient);
    if (job.onGpu && job.fault.step > 0) patient.gpu.synchronize();
    patient.barrier();
  }
  if (fault?.step === 0 && fault.after === undefined) strike();
  comms.set(0, await call(() => init({ transport, algorithm, timeout })));
  if (!job.onGpu || job.fault?.step === 0) return;
  // Nor must the launcher's grace, which starts with the fault.
  comms.get(0).gpu.synchronize();
  comms.get(0).barrier();
}

function closeAll() {
  using stack = new DisposableStack();
  for (const comm of comms.values()) stack.use(comm);
}

async function take(step, index) {
  const isFaulty = fault?.step === index;
  const isInterrupted = isFaulty && fault.after !== undefined;
  const call = isInterrupted ? interrupted : (go) => go();
  if (step.delays[rank]) await Bun.sleep(step.delays[rank]);
  if (step.kind === "init") return await open(call);
  if (isFaulty && fault.odd) note("struck");
  else if (isFaulty && !isInterrupted) strike();
  if (step.kind === "finish") return await call(closeAll);

  const keep = (comm) => {
    const group = step.kind === "subset" ? step.made[0] : step.made.find((g) => job.groups[g].members.includes(rank));
    const members = job.groups[group]?.members ?? [];
    const place = members.includes(rank) ? [members.indexOf(rank), members.length] : undefined;
    if (comm) comms.set(group, comm);
    assert.deepEqual(comm?.isMember ? [comm.rank, comm.size] : undefined, place, "the new rank and size");
  };
  const isAsync = step.asyncRanks.includes(rank) || (isInterrupted && !signal);
  await STEPS[step.kind](step, comms.get(step.group), { call, isAsync, keep, odd: isFaulty ? fault.odd : undefined });
}

/** What more calls on a failed communicator do, and how long they take. */
async function tryLaterCalls(comm) {
  const x = new Int32Array(3);
  const calls = comm.isMember
    ? [() => comm.barrier(), () => comm.broadcast(x), () => comm.async.allReduce(x), () => comm.send(x, 0)]
    : [() => comm.serve()];
  const [errors, start] = [[], performance.now()];
  for (const call of calls) errors.push(await Promise.try(call).then(() => ({ message: "no error" }), facts));
  note("later", { errors, milliseconds: performance.now() - start });
}

/** Returns whether all steps went through. */
async function takeSteps() {
  for (const [index, step] of job.steps.entries()) {
    if (!step.ranks.includes(rank)) continue;
    note("began", { step: index });
    try {
      await take(step, index);
    } catch (error) {
      if (!(error instanceof BuncclError)) throw error;
      note("failed", { step: index, ...facts(error) });
      if (comms.has(step.group)) await tryLaterCalls(comms.get(step.group));
      return false;
    }
  }
  return true;
}

note("started", { pid: process.pid });
// On a busy machine a rank may need more than the launcher's first grace. SIGKILL still follows.
process.on("SIGTERM", () => {});
// Any NCCL lets two "machines" use one GPU.
if (job.isApart) process.env.NCCL_HOSTID = `host${rank}`;

try {
  {
    using _closing = { [Symbol.dispose]: closeAll };
    if (!(await takeSteps())) process.exitCode = REPORTED;
  }
  if (job.onGpu && process.exitCode && job.fault?.step > 0) {
    using gpu = new Device(0);
    assert.equal(gpu.alloc("uint8", 1).fillBytes(9).read()[0], 9, "the GPU after a failure");
  }
  note("ended");
} catch (error) {
  if (error !== deliberate) note("broke", { message: Bun.inspect(error) });
  throw error;
}
