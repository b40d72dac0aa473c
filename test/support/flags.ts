import { InvalidArgumentError } from "commander";

/** Parses a flag of one of the tests' own commands. */
export function count(text) {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError("It must be a whole number from 1 up.");
  return Number(text);
}
