import { join } from "node:path";

/** A Python script that runs another, with the double in place of PyTorch's NCCL. */
export const ON_DOUBLE = join(import.meta.dir, "on_double.py");
