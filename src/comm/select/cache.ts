// Measured choices on disk, so that later runs give the same bits. Import this on demand: it loads zod.
import { existsSync, readdirSync, readFileSync, statSync } from "node:fs";
import { dirname } from "node:path";
import * as z from "zod/mini";
import { version } from "../../../package.json";
import { DATA_CALL_NAMES } from "../../core/call";
import { note, usageError } from "../../core/error";
import { oneOf, parse, wholeNumber } from "../../core/settings";
import { formatBytes, MiB } from "../../core/size";
import { saveWhole, storePath } from "../../core/store";
import { TRANSPORT_NAMES } from "../../core/transports";
import { COLLECTIVES } from "../../plan/schedule/format";
import { checkVersion, parseJson } from "../../topology/stored";
import type { Tuning } from "./autotune";
import type { PlanCatalog } from "./plan-catalog";
import type { Timings } from "./timings";

const TUNING_VERSION = 1;
const MAX_FILE_BYTES = MiB;

const time = z.number().check(z.positive("must be above 0"));
const each = <T>(names: readonly string[], schema: z.ZodMiniType<T>): z.ZodMiniType<Record<string, T | undefined>> =>
  z.strictObject(Object.fromEntries(names.map((name) => [name, z.optional(schema)])));
const planned = z.strictObject({ trees: wholeNumber(1), depth: wholeNumber(1), microseconds: time });
const pathRange = z.strictObject({ bytes: wholeNumber(1), direct: time, planned: z.optional(planned) });
const transportRange = z
  .strictObject({ bytes: wholeNumber(1), transport: oneOf(TRANSPORT_NAMES), microseconds: each(TRANSPORT_NAMES, time) })
  .check(z.refine(({ transport, microseconds }) => transport in microseconds, "must have its transport's time"));

/** What some times depend on. */
export interface TuningKey {
  /** The machine, and the ranks on it. */
  readonly hardware: object;
  /** By library. It is called only if there is a file, as it may have to load them. */
  versions(): object;
}

/** The one file for a key. Those of other versions stay beside it, for the programs that use them. */
export class TuningFile<T> {
  readonly #schema: z.ZodMiniType<T>;
  readonly #tuningKey: TuningKey;
  readonly #remedy: string;
  readonly #stem: string;
  #isDamaged = false;

  /** For the choice between the direct path and a set of plans. */
  static ofPaths(
    { options: { members, helpers, planner } }: PlanCatalog,
    { hardware, versions }: TuningKey,
  ): TuningFile<Tuning> {
    const topology = digest(planner!.topology.links);
    const tuningKey = { hardware: { ...hardware, members, helpers, topology }, versions };
    return new TuningFile(each(COLLECTIVES, z.array(pathRange)), tuningKey, "the paths are timed again");
  }

  /** For the choice between transports. */
  static ofTransports(tuningKey: TuningKey, isRetimed = false): TuningFile<Timings> {
    const schema = each(DATA_CALL_NAMES, z.array(transportRange));
    return new TuningFile(
      schema,
      tuningKey,
      isRetimed ? "the transports are timed again" : "the defaults hold until `bunccl tune` is run again",
    );
  }

  private constructor(schema: z.ZodMiniType<T>, tuningKey: TuningKey, remedy: string) {
    this.#schema = schema;
    this.#tuningKey = tuningKey;
    this.#remedy = remedy;
    this.#stem = storePath("tuning", `${digest(tuningKey.hardware)}-`);
  }

  get path(): string {
    return `${this.#stem}${digest(this.#key.versions)}.json`;
  }

  /** It gives nothing, and tells why, if the file is damaged or there is only one of other versions. */
  load(tell = note): T | undefined {
    let path = dirname(this.#stem);
    try {
      const all = (existsSync(path) ? readdirSync(path) : []).map((name) => storePath("tuning", name));
      const own = all.filter((each) => each.startsWith(this.#stem) && each.endsWith(".json"));
      if (own.length === 0) return undefined;
      path = own.includes(this.path) ? this.path : own[0]!;
      if (statSync(path).size > MAX_FILE_BYTES)
        throw usageError(`It is over the limit of ${formatBytes(MAX_FILE_BYTES)}.`);
      const data = parseJson(readFileSync(path, "utf8"));
      checkVersion(data, "tuning file", TUNING_VERSION);
      const schema = z.strictObject({ version: z.number(), key: z.unknown(), collectives: this.#schema });
      const { key, collectives } = parse(schema, data, "The tuning file") as { key: unknown; collectives: T };
      if (Bun.deepEquals(key, this.#key)) return collectives;
      throw usageError(`It is stale: it was not measured on this hardware with ${JSON.stringify(this.#key.versions)}.`);
    } catch (error) {
      this.#isDamaged = path === this.path;
      tell(`${path} is ignored, and ${this.#remedy}. ${(error as Error).message}`);
      return undefined;
    }
  }

  /** Returns what later runs will find, which is another process's measurement if that was stored first. */
  store(collectives: T): T {
    if (this.save(collectives, this.#isDamaged)) return collectives;
    const other = this.#isDamaged || !existsSync(this.path) ? undefined : this.load();
    if (!other) note(`${this.path} cannot be written, so the next run may choose another way. ${OTHER_CACHE}`);
    return other ?? collectives;
  }

  /** Returns whether it did. */
  save(collectives: T, replaces: boolean): boolean {
    const text = JSON.stringify({ version: TUNING_VERSION, key: this.#key, collectives }, null, 2);
    return saveWhole(this.path, `${text}\n`, replaces);
  }

  get #key(): { versions: object } {
    const { hardware, versions } = this.#tuningKey;
    return { ...hardware, versions: { bunccl: version, ...versions() } };
  }
}

export const OTHER_CACHE = "Set BUNCCL_CACHE to a folder that can.";

function digest(value: unknown): string {
  return Bun.SHA256.hash(JSON.stringify(value), "hex").slice(0, 16);
}
