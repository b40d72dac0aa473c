import { closeSync, ftruncateSync, writeSync } from "node:fs";
import { attempt, BuncclError, show } from "../../core/error";
import { createNew } from "../../core/new-file";
import { CSV_HEADER, csvLine } from "./csv";
import type { ResultsFoot, ResultsHead, RowRecord } from "./format";

/**
 * Writes a new results file row by row, as JSON or CSV. It is whole after every call, so a run that is killed keeps the
 * rows that it finished. An existing file stays, and this one's name gets a number.
 */
export class ResultsWriter implements Disposable {
  readonly path: string;
  readonly #fd: number;
  readonly #head: ResultsHead;
  readonly #isCsv: boolean;
  /** Where the next row goes, and what the file holds from there on. */
  #position = 0;
  #ending: Uint8Array = new Uint8Array();
  #rows = 0;

  constructor(path: string, format: "json" | "csv", head: ResultsHead, foot: ResultsFoot) {
    ({ fd: this.#fd, path: this.path } = createNew(path));
    this.#head = head;
    this.#isCsv = format === "csv";
    this.#write(this.#isCsv ? CSV_HEADER : `{\n${fields(head)},\n  "results": [`, foot);
  }

  /** `foot` is what the rows add up to, with this one. */
  add(row: RowRecord, foot: ResultsFoot): void {
    this.#write(
      this.#isCsv ? csvLine(this.#head, row) : `${this.#rows++ > 0 ? "," : ""}\n    ${JSON.stringify(row)}`,
      foot,
    );
  }

  finish(foot: ResultsFoot): void {
    this.#write("", foot);
  }

  [Symbol.dispose](): void {
    closeSync(this.#fd);
  }

  /** One write puts the text over the old ending, and a new ending after it. */
  #write(text: string, foot: ResultsFoot): void {
    const length = Buffer.byteLength(text);
    const fresh = Buffer.from(this.#isCsv ? text : `${text}\n  ],\n${fields(foot)}\n}\n`);
    const bytes = Buffer.concat([fresh, Buffer.alloc(Math.max(0, this.#ending.length - fresh.length), " ")]);
    try {
      this.#put(bytes);
    } catch (cause) {
      // The first failure is the one to report.
      attempt(() => this.#restore());
      throw new BuncclError("unavailable", `Cannot write ${show(this.path)}: ${(cause as Error).message}.`, { cause });
    }
    this.#ending = bytes.subarray(length);
    this.#position += length;
  }

  /** A full disk takes a part of a write, and still has room for what was there before. */
  #restore(): void {
    ftruncateSync(this.#fd, this.#position + this.#ending.length);
    this.#put(this.#ending);
  }

  #put(bytes: Uint8Array): void {
    for (let done = 0; done < bytes.length; )
      done += writeSync(this.#fd, bytes, done, bytes.length - done, this.#position + done);
  }
}

const fields = (data: object): string =>
  Object.entries(data)
    .map(([key, value]) => `  "${key}": ${JSON.stringify(value)}`)
    .join(",\n");
