import { note } from "../../core/error";
import { lazy } from "../lazy";
import type { TuningKey } from "./cache";
import type { Timings } from "./choice";

export const NAMED = "The transport was named.";

/** Why `auto` takes a transport that no measurement has chosen. */
export function whyUsual(name: string, sharesGpus = false): string {
  const where =
    name === "nccl" ? "between distinct GPUs" : sharesGpus && name === "ipc" ? "where ranks share a GPU" : "here";
  return `${name} is the default ${where}, and \`bunccl tune\` has chosen nothing for this call.`;
}

/** Every split and every group looks for its file. */
const noted = new Set<string>();

function noteOnce(text: string): void {
  if (!noted.has(text)) note(text);
  noted.add(text);
}

/** What `bunccl tune` stored under this key. */
export function loadTimings(tuningKey: TuningKey): Timings | undefined {
  return lazy.tuningFile.TuningFile.ofTransports(tuningKey).load(noteOnce);
}
