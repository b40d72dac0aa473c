import type { AnyBuffer } from "../../comm/types";
import { bytesOf, type TypedArray } from "../../core/element";
import { MiB, newArray } from "../../core/size";
import { DeviceArray } from "../../cuda/internal";
import { checkMemoryIsFree } from "../../host/memory";
import type { BenchBackend, Message, RankData } from "../backends/backend";
import { PERIOD, POISON, TestData } from "./data";
import { bytesPer, storageOf } from "./elements";
import { type Case, PATTERNS, type Role } from "./patterns";

/** The host handles this many elements of a GPU array at a time. */
const PART = 2048 * PERIOD;
/** Each input starts this much further into the data than the last. It is no likely length of a block or chunk. */
const STRIDE = 1013;

/** A case's buffers on the ranks of this process. */
export class Trial implements Disposable {
  readonly rankData: readonly RankData[];
  /** What the backend needs for them goes here too. */
  readonly owned: DisposableStack;
  readonly #data: TestData;
  #start = 0;

  /** Buffers start `unalign` elements into their memory. */
  constructor(backend: BenchBackend, testCase: Case, inPlace: boolean, unalign: number) {
    const dtype = storageOf(testCase.dtype);
    const neighbours = backend.machines.find((ranks) => ranks.includes(backend.ranks[0]!))!.length;
    using owned = new DisposableStack();
    this.#data = TestData.of(testCase, backend.size);
    this.rankData = backend.ranks.map((rank, position): RankData => {
      const role = PATTERNS[testCase.pattern].role(testCase, rank, backend);
      const device = backend.devices[position];
      const allocate = (length: number): AnyBuffer => {
        const whole = length + unalign;
        const array = backend.allocate?.(position, dtype, whole, owned);
        return (array ?? (device ? owned.use(device.alloc(dtype, whole)) : newArray(dtype, whole))).subarray(unalign);
      };
      if (!device) checkRoom(neighbours * (role.input + role.output) * bytesPer(testCase.dtype));
      if (!inPlace) return rankDataOf(rank, role, allocate(role.input), allocate(role.output), false);
      const [memory, [from, to]] = [allocate(Math.max(role.input, role.output)), role.overlay!];
      const output = memory.subarray(to, to + role.output);
      return rankDataOf(
        rank,
        role,
        role.input === role.output ? output : memory.subarray(from, from + role.input),
        output,
        true,
      );
    });
    this.owned = owned.move();
  }

  /** Whether no rank of this process has a part. */
  get isIdle(): boolean {
    return this.rankData.every(({ role }) => role.rounds?.flat().length === 0);
  }

  /** Poisons the results, and gives each rank a new input, so that what a transport kept of earlier calls is wrong. */
  reset(): void {
    this.#start += STRIDE;
    for (const { rank, input, output } of this.rankData) {
      if (output instanceof DeviceArray) output.fillBytes(POISON);
      else bytesOf(output).fill(POISON);
      const host = input instanceof DeviceArray ? newArray(input.dtype, Math.min(input.length, PART)) : input;
      this.#data.fill(host, rank, this.#start);
      if (input instanceof DeviceArray)
        for (const part of partsOf(input)) part.write(host.subarray(0, part.length) as never);
    }
  }

  /** Copies the second half of each host buffer over its first. */
  stir(): void {
    for (const { input, output } of this.rankData)
      for (const array of new Set([input, output] as TypedArray[])) array.copyWithin(0, Math.ceil(array.length / 2));
  }

  countWrong(): number {
    let wrong = 0;
    for (const { role, output } of this.rankData) {
      for (const { at, length, from, offset } of role.results) {
        const result = output.subarray(at, at + length);
        for (const part of result instanceof DeviceArray ? partsOf(result) : [result])
          wrong += this.#data.countWrong(part instanceof DeviceArray ? part.read() : part, from, this.#start + offset);
      }
    }
    return wrong;
  }

  [Symbol.dispose](): void {
    this.owned.dispose();
  }
}

function rankDataOf(rank: number, role: Role, input: AnyBuffer, output: AnyBuffer, inPlace: boolean): RankData {
  const rounds = (role.rounds ?? []).map((moves) =>
    moves.flatMap(({ from, to, source, target, length, forwards, isNear = false }): Message[] => {
      const sent = {
        peer: to,
        sends: true,
        buffer: (forwards ? output : input).subarray(source, source + length),
        isNear,
      };
      const received = { peer: from, sends: false, buffer: output.subarray(target, target + length), isNear };
      if (from === to) return inPlace ? [] : [sent, received];
      return [from === rank ? sent : received];
    }),
  );
  return { rank, role, input, output, rounds };
}

function checkRoom(bytes: number): void {
  // The arrays of earlier trials would otherwise count as taken.
  if (bytes > 64 * MiB) Bun.gc(true);
  checkMemoryIsFree(bytes, "this size, on all the machine's ranks,");
}

function partsOf(array: DeviceArray): DeviceArray[] {
  return Array.from({ length: Math.ceil(array.length / PART) }, (_, i) => array.subarray(i * PART, (i + 1) * PART));
}
