// A schedule from outside. Import this on demand: zod takes milliseconds to load.
import * as z from "zod/mini";
import { OPERATORS } from "../../core/operator";
import { oneOf, parse, wholeNumber } from "../../core/settings";
import { checkVersion } from "../../topology/stored";
import { COLLECTIVES, SCHEDULE_VERSION, type Schedule } from "./format";

const MAX_RANKS = 4096;
const MAX_STAGE = 65_535;

const index = wholeNumber(0);
const length = wholeNumber(1);
const op = z.optional(oneOf(OPERATORS));
const bufferPlace = z.strictObject({ rank: index, buffer: z.string(), offset: index });
const place = z.union([bufferPlace, z.strictObject({ slot: index })], "must be { rank, buffer, offset } or { slot }");
const common = { to: place, length, stage: wholeNumber(0, MAX_STAGE), after: z.array(index) };

const step = z.discriminatedUnion(
  "kind",
  [
    z.strictObject({
      kind: z.literal("copy"),
      from: place,
      ...common,
      via: z.optional(z.array(z.string())),
      transport: z.optional(z.string()),
    }),
    z.strictObject({ kind: z.literal("reduce"), from: z.array(place), ...common, op, completes: z.optional(length) }),
  ],
  'must be "copy" or "reduce"',
);

const transfer = z.strictObject({ from: z.array(bufferPlace), to: z.array(bufferPlace), length, op });

const schema = z.strictObject({
  version: z.literal(SCHEDULE_VERSION),
  goal: z.discriminatedUnion(
    "collective",
    [
      z.strictObject({ collective: oneOf(COLLECTIVES), root: z.optional(index) }),
      z.strictObject({ collective: z.literal("composed"), epochs: z.array(z.array(transfer)) }),
    ],
    `must be one of: ${COLLECTIVES.join(", ")}, composed`,
  ),
  members: wholeNumber(1, MAX_RANKS),
  gpus: z.array(index).check(z.maxLength(MAX_RANKS, `may list ${MAX_RANKS} ranks at most`)),
  units: length,
  buffers: z.array(z.strictObject({ name: z.string(), length: index, temporary: z.optional(z.boolean()) })),
  inPlace: z.boolean(),
  phases: z.array(
    z.strictObject({
      slots: z.array(z.strictObject({ rank: index, offset: index, length, depth: length })),
      steps: z.array(step),
    }),
  ),
});

export function checkSchedule(data: unknown): Schedule {
  checkVersion(data, "schedule", SCHEDULE_VERSION);
  return parse(schema, data, "The schedule");
}
