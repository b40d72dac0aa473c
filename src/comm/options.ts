import * as z from "zod/mini";
import { resolveTimeout } from "../core/environment";
import { oneOf, parse, timeoutSchema, wholeNumber } from "../core/settings";
import { ACCUMULATIONS, ALGORITHMS, STREAM_TRANSPORTS } from "../core/transports";
import { shapeSchema } from "../plan/compose/options";
import type { Topology } from "../topology/topology";
import type { CompileOptions } from "./composed/composition";
import type { GroupSettings } from "./group/dispatch";
import type { GroupPathOptions } from "./group/layout";
import type { SubsetOptions } from "./rank/subset";

const algorithm = z.optional(oneOf(ALGORITHMS));
const common = {
  algorithm,
  timeout: z.optional(timeoutSchema),
  topology: z.optional(
    z.custom<string | Topology>(
      (value) => typeof value === "string" || (typeof value === "object" && value !== null),
      "must be a preset's name, a file or a topology",
    ),
  ),
};
const numbers = (what: string): z.ZodMiniType<number[]> => z.array(wholeNumber(0), `must be an array of ${what}`);
const paths = {
  paths: z.optional(
    z.union([z.string(), z.array(numbers("numbers"))], 'must be like "0-1,0-2-1" or [[0, 1], [0, 2, 1]]'),
  ),
  shares: z.optional(
    z.array(
      z.number("must be a number").check(z.positive("must be above 0"), z.lte(1e15, "must be 1e15 at most")),
      "must be an array of numbers",
    ),
  ),
};

const groupSchema = z.strictObject({
  ...common,
  ...paths,
  transport: z.optional(oneOf(["auto", ...STREAM_TRANSPORTS])),
  accumulate: z.optional(oneOf(ACCUMULATIONS)),
  helpers: z.optional(
    z.union([numbers("GPU numbers"), oneOf(["idle", "rest"])], 'must be an array of GPU numbers, "idle" or "rest"'),
  ),
  rehearse: z.optional(z.boolean()),
});
const subsetSchema = z.strictObject({
  algorithm,
  timeout: common.timeout,
  ...paths,
  helpers: z.optional(z.union([numbers("ranks"), z.literal("rest")], 'must be an array of ranks, or "rest"')),
});
const someOf = (what: string): z.ZodMiniType<number[]> =>
  z.array(wholeNumber(0), `must be an array of ${what}s`).check(z.minLength(1, `must name at least one ${what}`));

/** `pathOptions` is undefined if there is nothing to plan or to check. */
export function parseGroupOptions(
  members: unknown,
  options: unknown = {},
): GroupSettings & { numbers: number[]; pathOptions: GroupPathOptions | undefined } {
  const numbers = parse(someOf("GPU number"), members, "DeviceGroup.open()'s list of members");
  const {
    transport = "auto",
    accumulate = "float32",
    timeout,
    ...rest
  } = parse(groupSchema, options, "DeviceGroup.open()");
  const { helpers, topology, paths, shares, rehearse, algorithm } = rest;
  const plans =
    helpers?.length || topology !== undefined || paths !== undefined || shares || rehearse || algorithm === "planned";
  return { numbers, transport, accumulate, timeout: resolveTimeout(timeout), pathOptions: plans ? rest : undefined };
}

export function parseSubset(members: unknown, options: unknown = {}): SubsetOptions & { members: number[] } {
  return {
    members: parse(someOf("rank"), members, "subset()'s list of members"),
    ...parse(subsetSchema, options, "subset()"),
  };
}

const compileSchema = z.extend(shapeSchema, {
  input: z.optional(z.unknown()),
  output: z.optional(z.unknown()),
  dtype: z.optional(z.unknown()),
});

export function parseCompileOptions(options: unknown = {}): CompileOptions {
  return parse(compileSchema, options, "compile()") as CompileOptions;
}
