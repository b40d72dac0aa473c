import { existsSync } from "node:fs";
import { show, usageError } from "../core/error";
import { MiB } from "../core/size";
import { cluster } from "./cluster";
import { readNcclXml } from "./nccl-xml";
import { PRESETS, preset } from "./presets";
import { holdsRocmTables, readRocmTables } from "./rocm-matrix";
import { holdsMatrix, readSmiMatrix, SOURCES } from "./smi-matrix";
import { parseJson, readStored } from "./stored";
import type { Topology } from "./topology";

const MAX_FILE_BYTES = 16 * MiB;

/**
 * A topology from a preset's name, a file, "-" for standard input, or an object in the form of our JSON.
 * `4xdgx-a100` and `4xnode.xml` are four such machines on one network.
 */
export async function loadTopology(source: string | Topology): Promise<Topology> {
  if (typeof source !== "string") return (await import("./schema")).checkTopology(source);
  const name = PRESETS.find((known) => known === source.toLowerCase());
  if (name) return preset(name);
  if (source === "-" || existsSync(source)) return await readStored(source, MAX_FILE_BYTES, parseTopology);
  const [, count, machine] = /^(\d+)[x×](.+)$/.exec(source) ?? [];
  if (machine) return cluster(await loadTopology(machine), Number(count));
  throw usageError(
    `${show(source)} is neither a file nor a preset. The presets are ${PRESETS.join(", ")}; 4xdgx-a100 is four of one.`,
  );
}

/** Reads NCCL's XML, the output of `nvidia-smi topo -m` or `rocm-smi --showtopo`, or our JSON, whichever the text holds. */
export async function parseTopology(text: string): Promise<Topology> {
  if (text.trim() === "") throw usageError(`It is empty. ${SOURCES}`);
  const format = formatOf(text);
  if (format === "json") {
    // A run's results hold the topology that it was on.
    const data = parseJson(text) as { bunccl?: { topology?: unknown } } | null;
    return (await import("./schema")).checkTopology(data?.bunccl?.topology ?? data);
  }
  if (format === "rocm") return readRocmTables(text);
  return format === "xml" ? readNcclXml(text) : readSmiMatrix(text);
}

/** Sure signs come first: the text around a matrix may have braces and tags, and a comment may quote a matrix. */
function formatOf(text: string): "json" | "xml" | "matrix" | "rocm" {
  if (/"nodes"\s*:\s*\[\s*\{/.test(text) && /"links"\s*:/.test(text)) return "json";
  if (/<system\b/.test(text) && /<pci\s/.test(text)) return "xml";
  if (holdsMatrix(text)) return "matrix";
  if (holdsRocmTables(text)) return "rocm";
  if (/^\s*\{/.test(text) || /"nodes"\s*:/.test(text)) return "json";
  return /<(system|graphs|cpu|pci|\?xml)[\s>]/.test(text) ? "xml" : "matrix";
}
