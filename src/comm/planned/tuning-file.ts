// Measured choices on disk, so that later runs give the same bits. Import this on demand: it loads zod.
import { existsSync, readFileSync, statSync } from "node:fs";
import * as z from "zod/mini";
import { version } from "../../../package.json";
import { note, usageError } from "../../core/error";
import { parse, wholeNumber } from "../../core/settings";
import { formatBytes, MiB } from "../../core/size";
import { saveWhole, storePath } from "../../core/store";
import { COLLECTIVES } from "../../plan/schedule/format";
import { checkVersion, parseJson } from "../../topology/stored";
import type { Menu } from "./menu";
import type { Tuning } from "./tuning";

const TUNING_VERSION = 1;
const MAX_FILE_BYTES = MiB;

const time = z.number().check(z.positive("must be above 0"));
const range = z.strictObject({
  bytes: wholeNumber(1),
  direct: time,
  planned: z.optional(z.strictObject({ trees: wholeNumber(1), depth: wholeNumber(1), microseconds: time })),
});
const schema = z.strictObject({
  version: z.literal(TUNING_VERSION),
  key: z.unknown(),
  collectives: z.strictObject(Object.fromEntries(COLLECTIVES.map((name) => [name, z.optional(z.array(range))]))),
});

/** What the times depend on, besides the plans. */
export interface Circumstances {
  /** The members' GPUs, by something that names them in every process. */
  readonly gpus: readonly (string | number)[];
  /** The direct path and the plans' transport, with NCCL's version if that is one of them. */
  readonly transports: readonly string[];
}

/** The one file for a set of plans in these circumstances. */
export class TuningFile {
  readonly #key: object;
  readonly #path: string;
  #isDamaged = false;

  constructor({ options: { members, helpers, planner } }: Menu, circumstances: Circumstances) {
    const topology = Bun.SHA256.hash(JSON.stringify(planner!.topology.links), "hex").slice(0, 16);
    this.#key = { bunccl: version, ...circumstances, members, helpers, topology };
    this.#path = storePath("tuning", `${Bun.SHA256.hash(JSON.stringify(this.#key), "hex").slice(0, 32)}.json`);
  }

  load(): Tuning | undefined {
    if (!existsSync(this.#path)) return undefined;
    try {
      if (statSync(this.#path).size > MAX_FILE_BYTES)
        throw usageError(`It is over the limit of ${formatBytes(MAX_FILE_BYTES)}.`);
      const data = parseJson(readFileSync(this.#path, "utf8"));
      checkVersion(data, "tuning file", TUNING_VERSION);
      return parse(schema, data, "The tuning file").collectives;
    } catch (error) {
      this.#isDamaged = true;
      note(`${this.#path} is ignored, and the paths are timed again. ${(error as Error).message}`);
      return undefined;
    }
  }

  /** Returns what later runs will find, which is another process's measurement if that was stored first. */
  store(collectives: Tuning): Tuning {
    const text = `${JSON.stringify({ version: TUNING_VERSION, key: this.#key, collectives }, null, 2)}\n`;
    if (saveWhole(this.#path, text, this.#isDamaged)) return collectives;
    const other = this.#isDamaged ? undefined : this.load();
    if (!other)
      note(
        `${this.#path} cannot be written, so the next run may choose other paths. Set BUNCCL_CACHE to a folder that can.`,
      );
    return other ?? collectives;
  }
}
