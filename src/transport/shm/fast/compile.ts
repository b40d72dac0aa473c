import type { Struct } from "../../../host/struct";
import type { FastRun } from "../../transport";

/** Returns the machine code of one of a struct's methods. */
export type Compile = (owner: Struct, method: string) => FastRun;

/** What that returns where the method would have thrown. */
export const THROWN = 0;
