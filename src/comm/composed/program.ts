import { checkNoOptions, checkShape, type NoOptions, overlaps } from "../../core/arguments";
import { timeoutOf } from "../../core/environment";
import { usageError } from "../../core/error";
import { DeviceArray, type Stream, type StreamOption, streamOn } from "../../cuda/internal";
import type { Shape } from "../../plan/compose/factor";
import type { Schedule } from "../../plan/schedule/format";
import type { AnyBuffer, TimeoutOption } from "../types";
import { type Measurement, type MeasureOptions, measureProgram } from "./measure";
import type { Binding, ProgramRunner } from "./runner";
import { validateProgram } from "./validate";

/** How a program is laid over the ranks, and into how many chunks each range is cut. */
export interface ProgramShape extends Shape {
  readonly pipeline: number;
}

/** In bytes. */
export interface RankMemory {
  readonly rank: number;
  /** The caller's buffers that the program spans. */
  readonly buffers: number;
  /** The rings that relayed and partial results pass through. */
  readonly scratch: number;
}

type RunOptions = StreamOption & TimeoutOption;
type RunArguments = [options?: RunOptions] | [input: AnyBuffer, output: AnyBuffer, options?: RunOptions];

/** A compiled collective. `run`, `validate` and `measure` are collective calls of its communicator. */
export class Program implements Disposable {
  /** What it was compiled with, including all that was chosen for it. */
  readonly shape: ProgramShape;
  /** What all the ranks do, as verified data. `formatSchedule` saves it, and `simulate` predicts its time. */
  readonly schedule: Schedule;
  /** `run` as a promise. The event loop runs while it waits. */
  readonly async: { run(...args: RunArguments): Promise<void> };
  readonly #runner: ProgramRunner;

  /** @internal */
  constructor(runner: ProgramRunner, shape: ProgramShape) {
    this.shape = shape;
    this.schedule = runner.rankSchedule.graph.schedule;
    this.async = { run: async (...args) => runner.start(...this.#bind(args)) };
    this.#runner = runner;
  }

  /**
   * Runs it on the buffers that it was composed with, or on others in place of the `input` and `output` that `compile`
   * was given. Those two may be the same.
   */
  run(...args: RunArguments): void {
    this.#runner.run(...this.#bind(args));
  }

  /**
   * Runs it once on buffers of its own, with different data on every rank, and checks every element against what the
   * program means. Returns how many that was over all ranks, or throws on all of them.
   */
  validate(options?: NoOptions): number {
    checkNoOptions(options);
    return validateProgram(this.#runner);
  }

  /** Times it on buffers of its own. Every rank gets the same figures. */
  measure(options?: MeasureOptions): Measurement {
    return measureProgram(this.#runner, options);
  }

  /** What it takes on each rank. It is not collective. */
  memory(): RankMemory[] {
    const { rankSchedule, buffers, closed } = this.#runner;
    const elements = this.schedule.buffers.reduce((sum, { length }) => sum + length, 0);
    return this.schedule.gpus.map((_, rank) => ({
      rank,
      buffers: elements * buffers.type.bytes,
      scratch: closed ? 0 : rankSchedule.scratchBytesOf(rank),
    }));
  }

  /** Frees its scratch, and waits for no peer. */
  close(): void {
    this.#runner[Symbol.dispose]();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  #bind(args: RunArguments): [Binding, Stream | undefined] {
    this.#runner.checkOpen();
    const { arrays: own, device, memory, type } = this.#runner.buffers;
    const standsIn = args.length > 1 || ArrayBuffer.isView(args[0]) || args[0] instanceof DeviceArray;
    const options = args[standsIn ? 2 : 0] as RunOptions | undefined;
    const timeout = timeoutOf(options, ...(device ? ["stream"] : []));
    const names = this.schedule.buffers.map(({ name }) => name);
    const arrays = names.map((name) => own.get(name)!);
    const copied = standsIn ? this.#standIn(names, arrays, args[0] as AnyBuffer, args[1] as AnyBuffer) : undefined;
    for (const [i, array] of arrays.entries()) {
      memory.typeOf(array, `The program's ${names[i]}`, type.name);
      if (array.length < this.schedule.buffers[i]!.length)
        throw usageError(`The program's ${names[i]} has been detached or shrunk.`);
    }
    return [{ arrays, copied, timeout }, device && streamOn(device, options?.stream)];
  }

  /** Puts the caller's arrays among the program's, and says whether the input must be copied first. */
  #standIn(names: readonly string[], arrays: AnyBuffer[], input: AnyBuffer, output: AnyBuffer): Binding["copied"] {
    const { memory, type, isOne } = this.#runner.buffers;
    const [from, to] = [names.indexOf(isOne ? "output" : "input"), names.indexOf("output")];
    if (to < 0)
      throw usageError("To run on other buffers, name those that they stand in for: compile({ input, output }).");
    for (const [role, array, position] of [
      ["The input", input, from],
      ["The output", output, to],
    ] as const)
      checkShape(
        role,
        memory.typeOf(array, role, type.name),
        array.length,
        type,
        this.schedule.buffers[position]!.length,
      );
    const meet = (a: AnyBuffer, b: AnyBuffer): boolean =>
      overlaps(memory.addressOf(a), a.byteLength, memory.addressOf(b), b.byteLength);
    const moves = names.length > (isOne ? 1 : 2) ? this.#runner.buffers.moves : [];
    const clash = moves
      .flatMap(({ source, target }) => [source, target])
      .find(({ buffer, offset, length }) => {
        const used =
          buffer !== "input" && buffer !== "output" && arrays[names.indexOf(buffer)]!.subarray(offset, offset + length);
        return used && (meet(used, input) || meet(used, output));
      });
    if (clash)
      throw usageError(`The input or the output overlaps the program's ${clash.buffer}. Use separate buffers.`);
    const isSame = memory.addressOf(input) === memory.addressOf(output) && input.length === output.length;
    if (isOne && !isSame && meet(input, output))
      throw usageError("The output overlaps the input. Pass the same buffer, or a separate one.");
    arrays[from] = input;
    arrays[to] = output;
    const needsCopy = isOne ? !isSame : meet(input, output) && !(isSame && this.schedule.inPlace);
    return needsCopy ? { from: input, position: from } : undefined;
  }
}
