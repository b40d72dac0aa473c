// Import this on demand: it loads zod.
import * as z from "zod/mini";
import { oneOf, parse, wholeNumber } from "../../core/settings";
import { TRANSPORTS } from "../../core/transports";
import { MAX_PIPELINE } from "./draft";
import type { ComposedPlanOptions } from "./plan";

export const shapeSchema = z.strictObject({
  hierarchy: z.optional(
    z
      .array(wholeNumber(1), "must be an array of factors")
      .check(z.minLength(1, "must have a level"), z.maxLength(16, "may have 16 levels")),
  ),
  transports: z.optional(z.array(oneOf(TRANSPORTS), "must be an array with one transport for each level")),
  stripes: z.optional(wholeNumber(1)),
  ring: z.optional(wholeNumber(1)),
  pipeline: z.optional(wholeNumber(1, MAX_PIPELINE)),
});

const planSchema = z.extend(shapeSchema, {
  gpus: z.optional(z.array(wholeNumber(0), "must be an array of GPU numbers")),
  elementBytes: z.optional(wholeNumber(1, 16)),
});

export const parsePlanOptions = (options: unknown): ComposedPlanOptions => parse(planSchema, options, "planComposed()");
