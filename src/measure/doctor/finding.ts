/** A `note` is about something that is missing but may not be needed. Only a `failure` means that something is broken. */
export type Level = "ok" | "note" | "warning" | "failure";

/** One line of `bunccl doctor`, about a `topic` such as "NCCL" or "GPU 0". */
export interface Finding {
  readonly topic: string;
  readonly level: Level;
  readonly text: string;
  /** What to do. Everything but an `ok` has it. */
  readonly advice?: string;
}

export const fine = (topic: string, text: string): Finding => ({ topic, level: "ok", text });

export function finding(level: Exclude<Level, "ok">, topic: string, text: string, advice: string): Finding {
  return { topic, level, text, advice };
}
