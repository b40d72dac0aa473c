// From the views that a program was composed with to named buffers, which mean the same on every rank.
import { overlaps } from "../../core/arguments";
import type { Memory } from "../../core/bind";
import type { DType, ElementType } from "../../core/element";
import { elementType } from "../../core/element";
import { show, usageError } from "../../core/error";
import { checkTakesType, operatorId } from "../../core/operator";
import { type Device, DeviceArray, GpuArrays } from "../../cuda/internal";
import { HostArrays } from "../../host/arrays";
import { type Primitive, Span } from "../../plan/compose/draft";
import type { Move } from "../../plan/compose/overlaps";
import type { AnyBuffer } from "../types";

interface Named {
  readonly input?: AnyBuffer | undefined;
  readonly output?: AnyBuffer | undefined;
  readonly dtype?: DType | undefined;
}

/** What a program was composed with. Empty views make no primitives, but the first still tells the type and the memory. */
export interface Views {
  readonly primitives: readonly Primitive<AnyBuffer>[];
  readonly sample: AnyBuffer | undefined;
}

/** One rank's memory for a program. */
export interface ProgramBuffers {
  readonly type: ElementType;
  /** Undefined on the host. */
  readonly device: Device | undefined;
  readonly memory: Memory<AnyBuffer>;
  readonly arrays: ReadonlyMap<string, AnyBuffer>;
  /** Whether the input and the output were named as one buffer, which is then "output". */
  readonly isOne: boolean;
  readonly moves: readonly Move[];
}

/**
 * Views of one ArrayBuffer or allocation are one buffer, from the first element that is used to the last, and buffers
 * are numbered in the order first used. So ranks agree, if their views lie alike within each buffer.
 */
export function nameBuffers(
  { primitives, sample }: Views,
  { input, output, dtype }: Named,
  openDevice: () => Device,
): ProgramBuffers {
  if ((input === undefined) !== (output === undefined)) throw usageError("Name both input and output, or neither.");
  const views = new Set([
    ...(input ? [output!, input] : []),
    ...primitives.flatMap(({ source, target }) => [source, target]),
  ]);
  const [first = sample] = views;
  const device = first instanceof DeviceArray ? openDevice() : undefined;
  const memory = (device ? new GpuArrays(device) : new HostArrays()) as Memory<AnyBuffer>;
  const type = first ? memory.typeOf(first, "A buffer", dtype) : elementType("uint8");
  for (const view of views) {
    if (view instanceof DeviceArray !== (device !== undefined))
      throw usageError("A program's buffers must be all on the host or all on the GPU.");
    const other = memory.typeOf(view, "A buffer", dtype);
    if (other !== type)
      throw usageError(`A program has one element type, but this has ${type.name} and ${other.name}.`);
  }

  for (const { op } of primitives) checkTakesType(operatorId(op), type);

  const addresses = new Map(Array.from(views, (view) => [view, memory.addressOf(view)]));
  const meet = (a: AnyBuffer, b: AnyBuffer): boolean =>
    overlaps(addresses.get(a)!, a.byteLength, addresses.get(b)!, b.byteLength);
  const holds = (a: AnyBuffer, b: AnyBuffer): boolean =>
    addresses.get(a)! <= addresses.get(b)! && addresses.get(b)! + b.byteLength <= addresses.get(a)! + a.byteLength;
  const isOne = input !== undefined && holds(input, output!) && holds(output!, input);
  if (input && !isOne && meet(input, output!)) throw usageError("input and output must be the same buffer, or apart.");
  const arrays = new Map<string, AnyBuffer>(
    input ? [...(isOne ? [] : [["input", input] as const]), ["output", output!]] : [],
  );

  const names = new Map<AnyBuffer, string>();
  for (const [name, array] of arrays) {
    for (const view of views) {
      if (holds(array, view) && view.length > 0) names.set(view, name);
      else if (meet(array, view)) throw usageError(`One of the program's views lies partly outside its ${name}.`);
    }
  }
  const unnamed = [...views].filter((view) => !names.has(view) && view.length > 0);
  const ownerOf = (view: AnyBuffer): object => (view instanceof DeviceArray ? view.allocation : view.buffer);
  for (const [i, group] of [...Map.groupBy(unnamed, ownerOf).values()].entries()) {
    const lowest = group.reduce((a, b) => (addresses.get(b)! < addresses.get(a)! ? b : a));
    const end = group.reduce((most, view) => Math.max(most, addresses.get(view)! + view.byteLength), 0);
    const array = extended(lowest, (end - addresses.get(lowest)!) / type.bytes, type);
    arrays.set(`buffer ${i + 1}`, array);
    addresses.set(array, addresses.get(lowest)!);
    for (const view of group) names.set(view, `buffer ${i + 1}`);
  }

  const spans = new Map<AnyBuffer, Span>();
  const spanOf = (view: AnyBuffer): Span =>
    spans.getOrInsertComputed(view, () => {
      const name = names.get(view);
      if (name === undefined)
        throw usageError(`A view's buffer was detached or shrunk: it is now ${show(view)} of length 0.`);
      return new Span(name, view.length, (addresses.get(view)! - addresses.get(arrays.get(name)!)!) / type.bytes);
    });
  const moves = primitives.map((primitive) => ({
    ...primitive,
    source: spanOf(primitive.source),
    target: spanOf(primitive.target),
  }));
  return { type, device, memory, arrays, isOne, moves };
}

function extended(view: AnyBuffer, length: number, type: ElementType): AnyBuffer {
  if (view instanceof DeviceArray) return new DeviceArray(view.allocation, type, length, view.address, true);
  return new type.Array(view.buffer, view.byteOffset, length);
}
