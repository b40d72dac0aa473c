// nccl-tests' environment variables.
import * as z from "zod/mini";
import { show, usageError } from "../../core/error";
import { numberFromEnvironment, wholeNumber } from "../../core/settings";

export interface TestsEnvironment {
  /** The first GPU of every process. */
  readonly device: number | undefined;
  readonly leastBandwidth: number | undefined;
  readonly spread: number | undefined;
  /** The group that a process belongs to, if the job is split. */
  readonly colorOf: ((rank: number) => number) | undefined;
}

const OPERATIONS: readonly (readonly [RegExp, (rank: number, value: number) => number])[] = [
  [/^(AND|&)/i, (rank, value) => rank & value],
  [/^(OR|\|)/i, (rank, value) => rank | value],
  [/^(MOD|%)/i, (rank, value) => rank % value],
  [/^(DIV|\/)/i, (rank, value) => Math.floor(rank / value)],
];

export function readTestsEnvironment(): TestsEnvironment {
  if (process.env.NCCL_TESTS_ALLTOALLV_MATRIX_FILE)
    throw usageError(
      "NCCL_TESTS_ALLTOALLV_MATRIX_FILE is not supported. Unset it, and use NCCL_TESTS_ALLTOALLV_SPREAD.",
    );
  const upTo = (most: number, text: string): z.ZodMiniNumber<number> =>
    z.number(text).check(z.gte(0, text), z.lte(most, text));
  return {
    device: numberFromEnvironment("NCCL_TESTS_DEVICE", wholeNumber(0)),
    leastBandwidth: numberFromEnvironment("NCCL_TESTS_MIN_BW", upTo(1e9, "must be a number of GB/s")),
    spread: numberFromEnvironment("NCCL_TESTS_ALLTOALLV_SPREAD", upTo(1, "must be a number from 0 to 1")),
    colorOf: readSplit(),
  };
}

function readSplit(): TestsEnvironment["colorOf"] {
  const [mask, split] = [process.env.NCCL_TESTS_SPLIT_MASK?.trim(), process.env.NCCL_TESTS_SPLIT?.trim()];
  if (mask) {
    if (/^(0x)?[\da-f]{1,8}$/i.test(mask)) return (rank) => rank & Number.parseInt(mask, 16);
    throw usageError(`NCCL_TESTS_SPLIT_MASK must be a hexadecimal number, but got ${show(mask)}.`);
  }
  if (!split) return undefined;
  const [name, operation] = OPERATIONS.find(([each]) => each.test(split)) ?? [];
  const value = name && /^\s*(\d{1,9}|0x[\da-f]{1,8}|0b[01]{1,32})$/i.exec(split.replace(name, ""))?.[1];
  if (value && Number.isFinite(operation!(1, Number(value)))) return (rank) => operation!(rank, Number(value));
  throw usageError(
    `NCCL_TESTS_SPLIT must be AND, OR, MOD or DIV and a number, such as "MOD 8", but got ${show(split)}.`,
  );
}
