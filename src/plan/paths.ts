// Paths that were picked by hand, as in Blink+'s experiments, turned into trees for any collective and root.
import { show, usageError } from "../core/error";
import { gpuId } from "../topology/topology";
import { type Group, isPerMember, type PlanTree } from "./lower";
import type { Collective } from "./schedule/format";

/** Each path runs from one member to another, through all the other members and any helpers. */
export interface PickedPaths {
  readonly paths: readonly (readonly number[])[];
  /** In proportion to these, the data is split among the paths. */
  readonly shares: readonly number[];
}

const MAX_PATHS = 64;

/** Reads `0-1,0-2-1`. */
export function parsePaths(text: string): number[][] {
  const paths = text
    .replace(/\s*-\s*/g, "-")
    .trim()
    .split(/\s*,\s*|\s+/);
  const wrong = paths.find((path) => !/^\d{1,9}(-\d{1,9})+$/.test(path));
  if (wrong === undefined) return paths.map((path) => path.split("-").map(Number));
  throw usageError(`${show(wrong)} is not a path. Write paths like 0-1,0-2-1.`);
}

/** The numbers on the paths that are not members, in the order first met. */
export function relaysOf(paths: PickedPaths["paths"], members: readonly number[]): number[] {
  return [...new Set(paths.flat()).difference(new Set(members))];
}

/** `noun` is what the numbers stand for. Shares are equal unless given. */
export function checkPaths(
  paths: PickedPaths["paths"],
  given: readonly number[] | undefined,
  { members, helpers = [] }: Group,
  noun: string,
): PickedPaths {
  const shares = given ?? paths.map(() => 1);
  if (paths.length < 1 || paths.length > MAX_PATHS)
    throw usageError(`There must be 1 to ${MAX_PATHS} paths, but there are ${paths.length}.`);
  if (shares.length !== paths.length)
    throw usageError(`There are ${paths.length} paths, but ${shares.length} shares. Give one share for each.`);
  for (const path of paths) {
    const refuse = (why: string, number: number | undefined): void => {
      if (number !== undefined)
        throw usageError(`The path ${path.join("-")} ${why.replace("#", `${noun} ${number}`)}.`);
    };
    const strangers = relaysOf([path], [...members, ...helpers]);
    const twice = path.filter((number, i) => path.indexOf(number) < i);
    refuse("passes through #, which is neither a member nor a helper", strangers[0]);
    refuse("passes through # twice", twice[0]);
    refuse("leaves out #, which is a member", relaysOf([members], path)[0]);
    refuse("ends at #, which is not a member", relaysOf([[path[0]!, path.at(-1)!]], members)[0]);
  }
  return { paths, shares };
}

/** An all-reduce turns round in the middle of each path. The other collectives start from their roots. */
export function treesAlong(
  collective: Collective,
  { members, root }: Group,
  { paths, shares }: PickedPaths,
): PlanTree[] {
  const total = shares.reduce((a, b) => a + b) * (isPerMember(collective) ? members.length : 1);
  return paths.flatMap((path, p) => {
    const middle = path[(path.length - 1) >> 1]!;
    const roots = isPerMember(collective) ? members : [collective === "all_reduce" ? middle : (root ?? members[0]!)];
    return roots.map((from): PlanTree => {
      const at = path.indexOf(from);
      const arms = [path.slice(at), path.slice(0, at + 1).reverse()].map((arm) => arm.map(gpuId));
      const edges = arms.flatMap((arm) => arm.slice(1).map((to, i) => [arm[i]!, to] as const));
      return { share: shares[p]! / total, root: gpuId(from), edges };
    });
  });
}
