import { ELEMENT_TYPES } from "../../core/element";

/** What ranks must agree on about a tree: each leaf's path, and its type's number and its bytes. */
export interface Layout {
  readonly paths: readonly string[];
  readonly types: Uint8Array;
  readonly bytes: Float64Array;
}

/** The first leaf in which two trees differ, as a sentence. Each has its owner's name. */
export function differenceOf(...both: [[owner: string, Layout], [owner: string, Layout]]): string | undefined {
  const [first, second] = both.map(([, { paths, types, bytes }]) => {
    const describe = (i: number): string => {
      const type = ELEMENT_TYPES[types[i]!]!;
      return `${bytes[i]! / type.bytes} × ${type.name}`;
    };
    return new Map(paths.map((path, i) => [path, describe(i)]));
  }) as [Map<string, string>, Map<string, string>];
  const path = [...first.keys(), ...second.keys()].find((path) => first.get(path) !== second.get(path));
  if (path === undefined) return undefined;
  const [a, b] = [first, second].map((leaves, i) => `${leaves.get(path) ?? "not a leaf"} on ${both[i]![0]}`);
  return `The trees differ at x${path}, which is ${a}, and ${b}.`;
}
