import { note } from "../../core/error";
import { SharedFile } from "../../host/shared-file";
import { decodeValue, encodeValue } from "../../job/control/control-plane";
import type { Nodes } from "../../job/launch/nodes";
import { align, clockName, type Interval, now, ROUNDS, SAME_CLOCK } from "./clock";
import type { ProcessTrace } from "./log";
import { resolveOptions, type TraceOptions } from "./options";
import { mapLog, slotBytes, type TraceOrder } from "./shared-logs";
import { type SavedTrace, Timeline } from "./timeline";

/** How long the first launcher waits for an answer. Another may still be ending its ranks. */
const ANSWER_MS = 30_000;
/** How long the others wait for their turn. They hear at once if the first has gone. */
const TURN_MS = 10 * 60_000;

/** What the first launcher asks another: the time, or for the trace of one of its ranks. */
type Question = "time" | number;

interface Time {
  readonly time: number;
  readonly clock: string;
  readonly ranks: number;
}

/** A launcher's trace of its job. It holds its ranks' logs itself, so it has even those of ranks that were killed. */
export class JobTrace implements Disposable {
  /** Tells the ranks to record. */
  readonly environment: Record<string, string>;
  /** The descriptors that the ranks need for that. */
  readonly files: readonly number[];
  readonly #ranks: number;
  readonly #limit: number;
  readonly #logs: SharedFile;
  readonly #timeline: Timeline | undefined;
  readonly #clock = clockName();

  /** Only the first machine's launcher has a file. It is made now, so that a bad name costs no run. */
  constructor(file: string | undefined, ranks: number, given: TraceOptions) {
    const options = resolveOptions(given);
    this.#ranks = ranks;
    this.#limit = options.limit;
    this.#timeline = file === undefined ? undefined : new Timeline(file, now());
    this.#logs = SharedFile.create(ranks * slotBytes(options.limit));
    const order: TraceOrder = { ...this.#logs.place, options };
    this.environment = { BUNCCL_TRACE: JSON.stringify(order) };
    this.files = [this.#logs.fd];
  }

  /** Every launcher calls it once its ranks have ended, and the first gets a result. */
  save(nodes: Nodes | undefined): SavedTrace | undefined {
    const timeline = this.#timeline;
    if (!timeline) return void this.#answer(nodes!);
    const endedAt = now();
    for (let rank = 0; rank < this.#ranks; rank++) timeline.add(this.#partOf(rank, 0, endedAt), SAME_CLOCK);
    for (const node of nodes?.others ?? []) {
      if (!this.#fetch(nodes!, node, timeline))
        note(`The trace lacks ranks of node ${node}, which has gone or was not given --trace.`);
    }
    const saved = timeline.finish();
    if (saved.events === 0) note("No rank made a call.");
    return saved;
  }

  [Symbol.dispose](): void {
    using _logs = this.#logs;
    this.#timeline?.[Symbol.dispose]();
  }

  #partOf(localRank: number, firstRank: number, endedAt: number): ProcessTrace {
    return mapLog(this.#logs, localRank, this.#limit).read(firstRank + localRank, endedAt);
  }

  /** Returns whether the node gave all that it has. */
  #fetch(nodes: Nodes, node: number, timeline: Timeline): boolean {
    const ask = <T>(question: Question): T | undefined => {
      nodes.sendBlob(node, encodeValue(question));
      const answer = nodes.takeBlob(node, ANSWER_MS);
      return answer && decodeValue<T>(answer);
    };
    const [ours, answers]: [Interval[], Time[]] = [[], []];
    for (let round = 0; round < ROUNDS; round++) {
      const start = now();
      const answer = ask<Time>("time");
      if (!answer) return false;
      ours.push([start, now()]);
      answers.push(answer);
    }
    const { clock, ranks } = answers[0]!;
    const theirs = answers.map(({ time }): Interval => [time, time]);
    const alignment = clock === this.#clock ? SAME_CLOCK : align(ours, theirs);
    for (let rank = 0; rank < ranks; rank++) {
      const part = ask<ProcessTrace>(rank);
      if (!part) return false;
      timeline.add(part, alignment);
    }
    return true;
  }

  #answer(nodes: Nodes): void {
    const endedAt = now();
    for (let question: Question | undefined; question !== this.#ranks - 1; ) {
      const blob = nodes.takeBlob(0, TURN_MS);
      if (!blob) {
        note("Node 0 did not take this machine's trace: it has gone, or was not given --trace.");
        return;
      }
      question = decodeValue<Question>(blob);
      const answer: Time | ProcessTrace =
        question === "time"
          ? { time: now(), clock: this.#clock, ranks: this.#ranks }
          : this.#partOf(question, nodes.firstRank, endedAt);
      nodes.sendBlob(0, encodeValue(answer));
    }
  }
}
