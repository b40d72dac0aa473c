import { usageError } from "../../core/error";
import { checkPaths, type PickedPaths, parsePaths, relaysOf } from "../../plan/paths";
import type { Algorithm } from "./policy";

/** How a collective may use more than the direct links between its members. */
export interface PathOptions {
  /** `auto` plans large messages where that pays, and `planned` plans all that it can, without timing anything. */
  readonly algorithm?: Algorithm;
  /** Paths picked by hand, such as `"0-1,0-2-1"` or `[[0, 1], [0, 2, 1]]`. They imply `planned`, and their helpers. */
  readonly paths?: string | readonly (readonly number[])[];
  /** The data is split among the paths in proportion to these. They are equal by default. */
  readonly shares?: readonly number[];
}

interface Roles {
  readonly helpers: readonly number[];
  readonly picked: PickedPaths | undefined;
}

/** Checks members, helpers and paths against each other. `noun` is what their numbers stand for. */
export function assignRoles(
  members: readonly number[],
  named: readonly number[] | undefined,
  { algorithm, paths: given, shares }: PathOptions,
  noun: string,
): Roles {
  if (shares && !given) throw usageError("shares says how to split the data among paths, so it needs paths.");
  if (given && algorithm === "direct") throw usageError('paths cannot go with algorithm: "direct". Leave one out.');
  const paths = typeof given === "string" ? parsePaths(given) : given;
  const helpers = named ?? relaysOf(paths ?? [], members);
  const all = [...members, ...helpers];
  const twice = all.find((number, i) => all.indexOf(number) < i);
  if (twice !== undefined) {
    throw usageError(
      members.includes(twice) && helpers.includes(twice)
        ? `${capital(noun)} ${twice} is both a member and a helper. A helper holds no data of its own, so choose one.`
        : `${capital(noun)} ${twice} is listed twice. List it once.`,
    );
  }
  return { helpers, picked: paths && checkPaths(paths, shares, { members, helpers }, noun) };
}

const capital = (word: string): string => word[0]!.toUpperCase() + word.slice(1);
