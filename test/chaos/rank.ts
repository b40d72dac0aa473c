// One rank of a chaos job. At the first error it may refill its buffers and shrink, and then it closes and leaves.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { warmUp } from "../../src/comm/rank/fast-path";
import { BuncclError, Device, init } from "../../src/index";
import { assertSameBits, inputOf, reduced } from "../support/reference";
import { newAlarm } from "./alarm";
import { StepBuffers } from "./buffers";
import { diaryWriter, REPORTED, readDiary } from "./diary";
import { upTo } from "./dice";
import { statOf } from "./leftovers";
import { STEPS } from "./steps";

const folder = process.argv[2];
const job = JSON.parse(readFileSync(join(folder, "job.json"), "utf8"));
const rank = Number(process.env.BUNCCL_RANK);
// Jobs are short, so most ranks get the fast path from the start.
if ((job.steps.length + rank) % 4 > 0) warmUp.callsLeft = 0;
const note = diaryWriter(folder, rank);
const fault = job.fault?.rank === rank ? job.fault : undefined;
const signal = { kill: "SIGKILL", stop: "SIGSTOP", pause: "SIGSTOP", suspend: "SIGSTOP" }[fault?.kind];
const alarm = signal && newAlarm(signal);
/** By group. */
const comms = new Map();
const deliberate = new Error("A chaos rank throws on purpose");
const facts = ({ code, ranks, message }) => ({ code, ranks, message });
/** Those of the current step. */
let buffers = new StepBuffers();
/** A GPU of the script's own, whose arrays outlive the communicators. */
const device = job.onGpu && job.refills ? new Device(rank % Device.count()) : undefined;

/** The call must be refused, and leave the communicator as it was. */
function passStaleView(comm) {
  const x = new Float32Array(1024);
  x.buffer.transfer();
  assert.throws(() => comm.allReduce(x), { code: "usage" });
}

function strike() {
  note("struck");
  if (signal) process.kill(process.pid, signal);
  else if (fault.how === "stale") passStaleView(comms.get(job.steps[fault.step].group));
  else if (fault.how) buffers.detach(fault.how, fault.choice);
  else if (fault.kind === "exit") process.exit(fault.status);
  else throw deliberate;
}

/** Makes a call with the fault inside it. A script can exit, throw or detach only while an asynchronous one is pending. */
async function interrupted(call) {
  if (!signal) {
    const pending = Promise.resolve(call());
    pending.catch(() => {});
    if (fault.after >= 1000) await Bun.sleep(fault.after / 1000);
    strike();
    return await pending;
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
    const patient = await init({ timeout: patience, device });
    comms.set("patient", patient);
    if (job.onGpu && job.fault.step > 0) patient.gpu.synchronize();
    patient.barrier();
  }
  if (fault?.step === 0 && fault.after === undefined) strike();
  comms.set(0, await call(() => init({ transport, algorithm, timeout, device })));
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
  const [odd, detaches] = [isFaulty ? fault.odd : undefined, isInterrupted && fault.kind === "detach"];
  await STEPS[step.kind](step, comms.get(step.group), { call, isAsync, keep, odd, buffers, detaches });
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

/** Goes on with whichever ranks do the same. The others have died, or failed in another communicator and closed. */
function shrink() {
  for (const [group, comm] of [...comms].reverse()) if (group !== 0) comm.close();
  using comm = comms.get(0).shrink();
  const survivors = comm.allGatherValues(rank);
  const inputs = survivors.map((survivor) => inputOf("int32", 5000, survivor));
  const x = device ? device.alloc("int32", 5000).write(inputs[comm.rank]) : inputs[comm.rank].slice();
  comm.allReduce(x, { op: "max" });
  assertSameBits(device ? x.read() : x, reduced("int32", "max", inputs), "the survivors' result");
  note("shrank", { survivors });
}

/** Returns whether a failed call's buffers were refilled. */
async function takeSteps() {
  for (const [index, step] of job.steps.entries()) {
    if (!step.ranks.includes(rank)) continue;
    note("began", { step: index });
    buffers = new StepBuffers();
    try {
      await take(step, index);
    } catch (error) {
      if (!(error instanceof BuncclError)) throw error;
      const hasRefilled = job.refills && buffers.refill();
      note("failed", { step: index, ...facts(error) });
      if (comms.has(step.group)) await tryLaterCalls(comms.get(step.group));
      if (job.shrinks && step.group === 0) shrink();
      else process.exitCode = REPORTED;
      return hasRefilled;
    }
  }
  return false;
}

/** Waits until no peer can be in a call any more, however late it was resumed. */
async function outwaitPeers() {
  const isOver = (other) => {
    const { closed, started } = readDiary(folder, other);
    return closed || (statOf(started.pid)?.state ?? "Z") === "Z";
  };
  while (!upTo(job.size).every(isOver)) await Bun.sleep(20);
}

note("started", { pid: process.pid });
// On a busy machine a rank may need more than the launcher's first grace. SIGKILL still follows.
process.on("SIGTERM", () => {});
// Any NCCL lets two "machines" use one GPU.
if (job.isApart) process.env.NCCL_HOSTID = `host${rank}`;

try {
  const hasRefilled = await takeSteps().finally(closeAll);
  note("closed");
  if (hasRefilled) {
    await outwaitPeers();
    note("checked", { changed: buffers.countChanged() });
  }
  if (job.onGpu && process.exitCode && job.fault?.step > 0) {
    using gpu = new Device(0);
    assert.equal(gpu.alloc("uint8", 1).fillBytes(9).read()[0], 9, "the GPU after a failure");
  }
  device?.close();
  note("ended");
} catch (error) {
  if (error !== deliberate) note("broke", { message: Bun.inspect(error) });
  throw error;
}
