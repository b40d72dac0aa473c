// A sweep's TOML file, and the runs that it stands for.
import { existsSync } from "node:fs";
import * as z from "zod/mini";
import { reasonOf, show, usageError } from "../../core/error";
import { oneOf, parse, wholeNumber } from "../../core/settings";
import { MiB } from "../../core/size";
import { checkVersion, readStored } from "../../topology/stored";
import { BENCH_TRANSPORTS } from "../bench/options";
import { PATTERNS } from "../timing/patterns";
import blinkGpu from "./blink-gpu.toml" with { type: "text" };

const SWEEP_VERSION = 1;
const MAX_RUNS = 10_000;

/** A line break would end a job script's directive. */
const text = z.string("must be text").check(z.regex(/^[^\p{Cc}]*$/u, "must be one line"));
const some = <T extends z.ZodMiniType>(item: T): z.ZodMiniArray<T> =>
  z.array(item, "must be a list").check(z.minLength(1, "must not be empty"));
const transports = some(oneOf(BENCH_TRANSPORTS));
const words = z.pipe(
  z.union([text, z.array(z.union([text, z.number()]))], "must be text, or a list of words"),
  z.transform((given) => (typeof given === "string" ? given.split(/\s+/).filter(Boolean) : given.map(String))),
);
const slurm = z.strictObject({
  setup: z.optional(z.array(text, "must be a list of shell lines")),
  srun: z.optional(words),
  options: z.optional(
    z.record(
      z.string().check(z.regex(/^[a-z][a-z-]*$/, "must be a long option of sbatch")),
      z.union([text, z.number(), z.literal(true)]),
    ),
  ),
});
const layout = z.strictObject({
  nodes: z._default(wholeNumber(1, 65_536), 1),
  ranks: wholeNumber(1, 512),
  on: z.optional(oneOf(["host", "gpu"])),
  patterns: z.optional(some(oneOf(Object.keys(PATTERNS)))),
  profiles: z.optional(some(text)),
  flags: z.optional(words),
  launcher: z.optional(words),
});
const profile = z.strictObject({
  transports: z.optional(transports),
  env: z._default(
    z.record(
      z.string().check(z.regex(/^[A-Za-z_]\w*$/, "must be a variable's name")),
      z.union([text, z.number()], "must be text or a number"),
    ),
    {},
  ),
});
const schema = z.strictObject({
  version: z.optional(z.literal(SWEEP_VERSION)),
  patterns: some(oneOf(Object.keys(PATTERNS))),
  transports: z._default(transports, ["auto"]),
  flags: z.optional(words),
  layouts: z.record(text, layout, "must be tables such as [layouts.pair]"),
  profiles: z._default(z.record(text, profile), {}),
  slurm: z._default(slurm, {}),
});

/** Blink-GPU's. They change only NCCL, so every other transport runs once under them, as it is. */
const PROFILES: Readonly<Record<string, z.infer<typeof profile>>> = {
  default: { env: {} },
  "half-node": { transports: ["nccl"], env: { NCCL_P2P_LEVEL: "NVL" } },
  "whole-node": { transports: ["nccl"], env: { NCCL_P2P_DISABLE: "1" } },
};

/** One run of `bunccl bench`. */
export interface SweepRun {
  /** For people. */
  readonly title: string;
  /** For its files. It ends in a hash of all the rest, so that a run that has changed is not taken as done. */
  readonly name: string;
  readonly transport: string;
  readonly layout: z.infer<typeof layout>;
  readonly env: Readonly<Record<string, string>>;
  /** The arguments of `bench`, without those for its ranks and its file. */
  readonly args: readonly string[];
}

export interface Sweep {
  readonly text: string;
  readonly runs: readonly SweepRun[];
  readonly slurm: z.infer<typeof slurm>;
}

/** `source` is a file, `-`, or `blink-gpu` for the sweep of that name. */
export async function loadSweep(source: string): Promise<Sweep> {
  if (source === "blink-gpu" && !existsSync(source)) return parseSweep(blinkGpu);
  return await readStored(source, MiB, async (toml) => parseSweep(toml));
}

function parseSweep(toml: string): Sweep {
  let data: { version?: unknown };
  try {
    data = Bun.TOML.parse(toml);
  } catch (error) {
    throw usageError(`This is not valid TOML (${reasonOf(error)}).`);
  }
  if (data.version !== undefined) checkVersion(data, "sweep", SWEEP_VERSION);
  const file = parse(schema, data, "The sweep");
  const profiles = new Map(Object.entries({ ...PROFILES, ...file.profiles }));
  const own = Object.keys(file.profiles);
  const runs = new Map<string, SweepRun>();
  for (const [layoutName, layout] of Object.entries(file.layouts)) {
    const stray = layout.patterns?.find((pattern) => !file.patterns.includes(pattern));
    if (stray)
      throw usageError(`The layout ${show(layoutName)} names ${stray}, which is not among the sweep's patterns.`);
    for (const profileName of layout.profiles ?? (own.length > 0 ? own : ["default"])) {
      const chosen = profiles.get(profileName);
      if (!chosen)
        throw usageError(
          `The layout ${show(layoutName)} names the profile ${show(profileName)}. There are: ${[...profiles.keys()].join(", ")}.`,
        );
      for (const pattern of layout.patterns ?? file.patterns) {
        for (const transport of file.transports) {
          const applies = chosen.transports?.includes(transport) ?? true;
          const args = [
            pattern,
            "--transport",
            transport,
            ...(layout.on ? ["--on", layout.on] : []),
            ...(file.flags ?? []),
            ...(layout.flags ?? []),
          ];
          const env = Object.fromEntries(
            Object.entries(applies ? chosen.env : {}).map(([name, value]) => [name, String(value)]),
          );
          const parts = [pattern, transport, layoutName, applies ? profileName : "default"];
          const hash = Bun.hash
            .crc32(JSON.stringify([parts, args, env, layout.nodes, layout.ranks, layout.launcher]))
            .toString(16);
          const name = [...parts.map((part) => part.replace(/[^\w-]+/g, "_").slice(0, 40)), hash.padStart(8, "0")].join(
            ".",
          );
          runs.set(name, { title: parts.join(" "), name, transport, layout, env, args });
          if (runs.size > MAX_RUNS)
            throw usageError(`A sweep may have ${MAX_RUNS} runs. Split this one into several files.`);
        }
      }
    }
  }
  if (runs.size === 0) throw usageError("The sweep has no layout. Add one, such as [layouts.pair] with ranks = 2.");
  return { text: toml, runs: [...runs.values()], slurm: file.slurm };
}
