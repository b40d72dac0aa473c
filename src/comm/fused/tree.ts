// Nested arrays and plain objects, whose leaves are buffers.
import { isBranch } from "../../core/arguments";
import { accessorOf } from "../../core/clone";
import { show, usageError } from "../../core/error";
import { DeviceArray } from "../../cuda/internal";
import type { AnyBuffer } from "../types";

const [MOST_DEPTH, MOST_SHAPES] = [1000, 32];

/** Where a tree's leaves are. Keys count in sorted order, so ranks may have added them in any. */
export interface Shape {
  /** Such as `.layers[2].bias`. */
  readonly paths: readonly string[];
  readonly hash: number;
}

/** A tree as it is walked: an array's length, an object's keys and then `false`, and `null` for a leaf. */
type Token = number | string | false | null;

interface KnownShape extends Shape {
  readonly tokens: readonly Token[];
  /** For each path, its leaf's position in the walk. */
  readonly order: readonly number[];
}

/** A training loop passes new trees of the same few shapes. */
const known: KnownShape[] = [];

/** `name` is what messages call the tree. */
export function flatten(tree: object, name: string): { shape: Shape; leaves: AnyBuffer[] } {
  const [tokens, found] = [[] as Token[], [] as unknown[]];
  if (!walk(tree, tokens, found, 0)) throw usageError(`${name} holds itself, or is over ${MOST_DEPTH} levels deep.`);
  const shape = known.find((each) => areSame(each.tokens, tokens)) ?? learn(tokens);
  const leaves = Array<AnyBuffer>(found.length);
  for (let i = 0; i < leaves.length; i++) {
    const leaf = found[shape.order[i]!];
    if (!ArrayBuffer.isView(leaf) && !(leaf instanceof DeviceArray)) throw notBuffer(name + shape.paths[i], leaf);
    leaves[i] = leaf as AnyBuffer;
  }
  return { shape, leaves };
}

function walk(branch: object, tokens: Token[], leaves: unknown[], depth: number): boolean {
  if (depth > MOST_DEPTH) return false;
  if (Array.isArray(branch)) {
    tokens.push(branch.length);
    for (let i = 0; i < branch.length; i++) if (!visit(branch[i], tokens, leaves, depth)) return false;
    return true;
  }
  for (const key in branch) {
    tokens.push(key);
    if (!visit(branch[key as never], tokens, leaves, depth)) return false;
  }
  tokens.push(false);
  return true;
}

function visit(node: unknown, tokens: Token[], leaves: unknown[], depth: number): boolean {
  if (isBranch(node)) return walk(node, tokens, leaves, depth + 1);
  tokens.push(null);
  leaves.push(node);
  return true;
}

function areSame(a: readonly Token[], b: readonly Token[]): boolean {
  if (a.length !== b.length) return false;
  for (let i = 0; i < a.length; i++) if (a[i] !== b[i]) return false;
  return true;
}

function learn(tokens: readonly Token[]): KnownShape {
  let [at, leaves] = [0, 0];
  const read = (path: string): [path: string, position: number][] => {
    const first = tokens[at++];
    if (first === null) return [[path, leaves++]];
    if (typeof first === "number") return Array.from({ length: first }, (_, i) => read(`${path}[${i}]`)).flat();
    const children = new Map<string, [string, number][]>();
    for (let key = first; typeof key === "string"; key = tokens[at++] as string | false)
      children.set(key, read(path + accessorOf(key, children)));
    return [...children.keys()].sort().flatMap((key) => children.get(key)!);
  };
  const sorted = read("");
  const paths = sorted.map(([path]) => path);
  const shape = { tokens, paths, order: sorted.map(([, position]) => position), hash: Bun.hash.crc32(paths.join()) };
  if (known.unshift(shape) > MOST_SHAPES) known.pop();
  return shape;
}

function notBuffer(path: string, leaf: unknown): Error {
  const advice =
    typeof leaf === "number" ? " Put numbers in one, as in Float64Array.of(loss). broadcastValue takes any value." : "";
  return usageError(`${path} is ${show(leaf)}, but a leaf must be a typed array or a DeviceArray.${advice}`);
}
