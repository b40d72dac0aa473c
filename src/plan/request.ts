// Checks what a caller asks to have planned. Import this on demand: zod takes milliseconds to load.
import * as z from "zod/mini";
import { usageError } from "../core/error";
import { oneOf, parse, wholeNumber } from "../core/settings";
import { GiB } from "../core/size";
import { gpusOf, showGpus, type Topology } from "../topology/topology";
import { isRooted } from "./lower";
import { COLLECTIVES, type Collective } from "./schedule/format";
import type { CostModel } from "./time/traffic";

const MAX_PLANNED_GPUS = 512;

const gpuList = z.array(wholeNumber(0), "must be an array of GPU numbers");
const microseconds = z.number().check(z.gte(0, "must be 0 or more"));
const fraction = z.number().check(z.gt(0, "must be above 0"), z.lte(1, "must be 1 at most"));

const optionsSchema = z.strictObject({
  members: z.optional(gpuList.check(z.minLength(1, "must name at least one GPU"))),
  helpers: z._default(
    z.union([gpuList, oneOf(["rest", "none"])], 'must be an array of GPU numbers, "rest" or "none"'),
    "none",
  ),
  root: z.optional(wholeNumber(0)),
  bytes: z._default(wholeNumber(0), GiB),
  links: z._default(oneOf(["fast", "all"]), "fast"),
});

const modelSchema = z.partial(
  z.strictObject({ startup: microseconds, message: microseconds, latency: microseconds, efficiency: fraction }),
);

export interface PlanRequest {
  readonly collective: Collective;
  readonly members: readonly number[];
  readonly helpers: readonly number[];
  readonly root: number | undefined;
  readonly bytes: number;
  readonly links: "fast" | "all";
}

export function parseModel(model: unknown): Partial<CostModel> {
  return parse(modelSchema, model, "The cost model");
}

export function parseRequest(topology: Topology, name: unknown, options: unknown): PlanRequest {
  const collective = parse(oneOf(COLLECTIVES), name, "The collective");
  const { bytes, links, ...given } = parse(optionsSchema, options, "plan()");
  const gpus = gpusOf(topology);
  const named = Array.isArray(given.helpers) ? given.helpers : [];
  const members = given.members ?? gpus.filter((gpu) => !named.includes(gpu));
  const helpers = given.helpers === "rest" ? gpus.filter((gpu) => !members.includes(gpu)) : named;
  if (members.length + helpers.length > MAX_PLANNED_GPUS) {
    throw usageError(
      `Trees are planned for ${MAX_PLANNED_GPUS} GPUs at most, but this has ${members.length + helpers.length} members and helpers. Name fewer.`,
    );
  }
  for (const [role, list] of Object.entries({ members, helpers, root: given.root === undefined ? [] : [given.root] })) {
    const unknown = list.find((gpu) => !gpus.includes(gpu));
    if (unknown !== undefined)
      throw usageError(`There is no GPU ${unknown} for the ${role}: this topology has ${showGpus(gpus)}.`);
    const twice = list.find((gpu, i) => list.indexOf(gpu) < i);
    if (twice !== undefined) throw usageError(`GPU ${twice} is listed twice among the ${role}. List it once.`);
  }
  const both = members.find((gpu) => helpers.includes(gpu));
  if (both !== undefined)
    throw usageError(`GPU ${both} is both a member and a helper. A helper holds no data of its own, so choose one.`);
  if (members.length < 2)
    throw usageError(`A collective needs two members to have anything to plan, but this has ${members.length}.`);
  if (given.root !== undefined && !members.includes(given.root)) {
    throw usageError(`The root, GPU ${given.root}, is not a member. The members are ${showGpus(members)}.`);
  }
  return {
    collective,
    members,
    helpers,
    root: isRooted(collective) ? (given.root ?? members[0]) : undefined,
    bytes,
    links,
  };
}
