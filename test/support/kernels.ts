import { DTYPES, OPS } from "./reference";

/** Every kernel of ours, with some template arguments. */
export const KERNEL_INSTANCES = [
  ...DTYPES.map((dtype, i) => ["direct.cu", "direct", [dtype, OPS[i % 5], 2 + i, 2 + i, 2 + i]]),
  ["direct.cu", "direct", ["uint32", "sum", 1, 32, 32]],
  ["direct.cu", "direct", ["uint8", "sum", 1, 1, 32]],
  ...["int8", "bfloat16", "float64", "float8e4m3"].flatMap((dtype) =>
    ["interpret", "combine"].map((kernel) => ["schedule.cu", kernel, [dtype, "avg"]]),
  ),
  ...["bfloat16", "float32", "float64"].map((dtype) => ["direct.cu", "direct", [dtype, "avg", 3, 3, 3]]),
  ...DTYPES.map((dtype, i) => ["push.cu", "push", [dtype, OPS[i % 5], 1, 2 + 2 * i]]),
  ["push.cu", "push", ["uint8", "sum", 0, 32]],
  ["transfer.cu", "transfer", [4]],
  ["trial.cu", "trial", [256]],
  ["local.cu", "from_wide", ["bfloat16", "float32", "avg"]],
  ["local.cu", "from_wide", ["float8e5m2", "float32", "avg"]],
  ["pack.cu", "pack", [16]],
  ["sparse.cu", "sparse", [11]],
  ["local.cu", "fetch_flag", ["uint32"]],
  ["local.cu", "fold", ["float16", "max"]],
  ["local.cu", "fold", ["bfloat16", "avg"]],
  ["local.cu", "fold", ["int8", "prod"]],
  ["local.cu", "fold", ["int64", "bit_xor"]],
  ["direct.cu", "direct", ["int8", "bit_and", 2, 2, 2]],
  ["push.cu", "push", ["uint32", "bit_or", 1, 3]],
  ...DTYPES.map((dtype, i) => ["local.cu", "scan", [dtype, OPS[i % 5]]]),
  ["local.cu", "to_wide", ["bfloat16", "float32", "avg"]],
  ["local.cu", "from_wide", ["int16", "int32", "avg"]],
];
