import { MiB } from "../../core/size";
import { parseJson, readStored } from "../../topology/stored";
import type { Schedule } from "./format";
import { verify } from "./verify";

const MAX_FILE_BYTES = 256 * MiB;

/** A schedule as JSON, with a line for each slot and step, so that it can be read and compared. */
export function formatSchedule({ phases, ...head }: Schedule): string {
  const list = (items: readonly object[]): string => `[${items.map((item) => `\n${JSON.stringify(item)}`).join()}]`;
  const body = phases.map(({ slots, steps }) => `\n{"slots":${list(slots)},\n"steps":${list(steps)}}`);
  return `${JSON.stringify(head).slice(0, -1)},\n"phases":[${body.join()}]}\n`;
}

/** Reads a schedule from JSON, and verifies it. */
export async function parseSchedule(text: string): Promise<Schedule> {
  const schedule = (await import("./schema")).checkSchedule(parseJson(text));
  verify(schedule);
  return schedule;
}

/** Reads a schedule from a file, and verifies it. */
export function loadSchedule(path: string): Promise<Schedule> {
  return readStored(path, MAX_FILE_BYTES, parseSchedule);
}
