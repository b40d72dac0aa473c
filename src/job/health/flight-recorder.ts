// The flight recorder: each rank's last calls, in memory that outlives it.
import { describeCall, describeData } from "../../core/call";
import { struct } from "../../host/struct";

const KEPT = 16;
const [LABEL, NUMBER, CODE, SIGNATURE, FIELDS] = [0, 1, 2, 3, 4];
/** The records follow a line that says which is the oldest. */
const HEAD = 16;
export const RECORDER_BYTES = 8 * (HEAD + KEPT * FIELDS);

/** One rank's records. Only that rank writes them, and others read them only for a report, so nothing orders them. */
export class FlightRecorder extends struct({ next: "int" }) {
  private readonly numbers: Float64Array;

  constructor(numbers: Float64Array) {
    super();
    this.numbers = numbers;
  }

  /** `number` counts a communicator's collectives from 1, or comes from `transferNumber`. */
  record(label: number, number: number, code: number, signature: number): void {
    const numbers = this.numbers;
    const at = HEAD + this.next * FIELDS;
    numbers[at + LABEL] = label;
    numbers[at + NUMBER] = number;
    numbers[at + CODE] = code;
    numbers[at + SIGNATURE] = signature;
    this.next = (this.next + 1) & (KEPT - 1);
    numbers[0] = this.next;
  }

  /** The calls that it has started, with the latest last. */
  read(): string[] {
    return Array.from({ length: KEPT }, (_, i) => HEAD + ((this.numbers[0]! + i) % KEPT) * FIELDS).flatMap((at) => {
      const [label, number, code, signature] = this.numbers.subarray(at, at + FIELDS) as unknown as number[];
      const where = label! > 0 ? ` of communicator ${label}` : "";
      if (number! > 0) return `call ${number}${where}, ${describeCall(code!, signature!)}`;
      if (number === 0) return [];
      const [data, peer] = [describeData(code!, signature!), (-number! - 1) >> 1];
      return `${number! % 2 === 0 ? `send(${data}, to ${peer})` : `recv(${data}, from ${peer})`}${where}`;
    });
  }
}

/** `peer` is a rank of the job. */
export const transferNumber = (peer: number, sends: boolean): number => -1 - 2 * peer - (sends ? 1 : 0);
