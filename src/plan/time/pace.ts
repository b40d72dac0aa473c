// Chooses how many chunks to cut a message into. More chunks fill a pipeline sooner, but each costs a message.
import { MiB } from "../../core/size";
import { scratchBytes } from "../schedule/pieces";
import type { Traffic } from "./traffic";

/** No rank, helper or member, holds more scratch than this. */
const MAX_SCRATCH_BYTES = 32 * MiB;

interface Pace {
  readonly chunks: number;
  /** Microseconds, if the schedule runs in strict rounds. It is quick to work out, and errs on the slow side. */
  readonly time: number;
}

/** What one phase puts on one arc, summed over the stages before each position. */
interface Profile {
  readonly arc: number;
  readonly units: Float64Array;
  readonly messages: Float64Array;
}

interface PhaseProfile {
  readonly stages: number;
  readonly arcs: readonly Profile[];
  /** The longest route's latency in each stage. */
  readonly latencies: Float64Array;
  readonly hasSlots: boolean;
}

function profilesOf(traffic: Traffic): PhaseProfile[] {
  return traffic.schedule.phases.map(({ steps, slots }, p) => {
    const stages = steps.reduce((most, { stage }) => Math.max(most, stage + 1), 0);
    const arcs = new Map<number, Profile>();
    const latencies = new Float64Array(stages);
    const blank = (arc: number): Profile => ({
      arc,
      units: new Float64Array(stages + 1),
      messages: new Float64Array(stages + 1),
    });
    for (const [s, { stage, length }] of steps.entries()) {
      let latency = 0;
      for (const [hop, arc] of traffic.routes[p]![s]!.entries()) {
        const { units, messages } = arcs.getOrInsertComputed(arc, blank);
        units[stage + 1]! += length;
        if (hop === 0) messages[stage + 1]!++;
        latency += traffic.latency[arc]!;
      }
      latencies[stage] = Math.max(latencies[stage]!, latency);
    }
    for (const { units, messages } of arcs.values()) {
      for (const sums of [units, messages]) for (let i = 1; i <= stages; i++) sums[i]! += sums[i - 1]!;
    }
    return { stages, arcs: [...arcs.values()], latencies, hasSlots: slots.length > 0 };
  });
}

/** The best power of two for blocks of this size, among those that keep scratch within its limit. */
export type Pacer = (blockBytes: number) => Pace;

export function pacerFor(traffic: Traffic): Pacer {
  const phases = profilesOf(traffic);
  return (blockBytes) => {
    const paceAt = (chunks: number): Pace => ({ chunks, time: timeOf(traffic, phases, blockBytes, chunks) });
    const scratchAt = (chunks: number): number =>
      scratchBytes(traffic.schedule, { count: blockBytes, elementBytes: 1, chunks });
    let best = paceAt(1);
    for (let chunks = 2; chunks <= blockBytes; chunks *= 2) {
      const next = paceAt(chunks);
      if (next.time < best.time) best = next;
      else if (next.time > 2 * best.time) break;
    }
    let { chunks } = best;
    while (chunks < blockBytes && scratchAt(chunks) > MAX_SCRATCH_BYTES) chunks *= 2;
    return paceAt(chunks);
  };
}

function timeOf(traffic: Traffic, phases: readonly PhaseProfile[], blockBytes: number, chunks: number): number {
  const { schedule, model, perByte } = traffic;
  const unitBytes = blockBytes / schedule.units / chunks;
  let time = model.startup;
  for (const { stages, arcs, latencies, hasSlots } of phases) {
    // A slot's ring lets a sender run only a few chunks ahead of its receiver.
    const shortest = hasSlots && chunks > 1 ? Math.max(...latencies) / 2 : 0;
    const round = (from: number, to: number): number => {
      let longest = shortest;
      for (const { arc, units, messages } of arcs) {
        const busy =
          (units[to]! - units[from]!) * unitBytes * perByte[arc]! + (messages[to]! - messages[from]!) * model.message;
        longest = Math.max(longest, busy);
      }
      return longest;
    };
    // While the pipeline is full, every round is the same.
    const inFlight = Math.min(chunks, stages);
    for (let r = 1; r < stages + inFlight; r++) time += round(Math.max(0, r - inFlight), Math.min(r, stages));
    time += (chunks - inFlight) * round(0, stages) + latencies.reduce((a, b) => a + b, 0);
  }
  return time;
}
