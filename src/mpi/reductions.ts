import type { MpiConstants } from "../../ffi/mpi";
import { type DType, ELEMENT_TYPES } from "../core/element";
import { OPERATORS, type Op } from "../core/operator";

type Name = keyof MpiConstants;

const WRAPPING: readonly Op[] = ["sum", "prod"];

/**
 * The reductions that every MPI does as bunccl promises. Of the rest, MPI lacks some, Open MPI saturates narrow
 * integers, MPICH compares unsigned ones as signed, and a NaN makes min and max differ from rank to rank.
 */
const NATIVE: Partial<Record<DType, readonly [Name, readonly Op[]]>> = {
  int32: ["MPI_INT32_T", [...WRAPPING, "min", "max"]],
  int64: ["MPI_INT64_T", [...WRAPPING, "min", "max"]],
  uint32: ["MPI_INT32_T", WRAPPING],
  uint64: ["MPI_INT64_T", WRAPPING],
  float32: ["MPI_FLOAT", WRAPPING],
  float64: ["MPI_DOUBLE", WRAPPING],
};

export interface NativeReduction {
  readonly datatype: number;
  readonly op: number;
}

/** By element type and then operator, MPI's handles for the reductions that can be left to it. */
export function nativeReductions(constants: MpiConstants): (NativeReduction | undefined)[][] {
  return ELEMENT_TYPES.map(({ name }) => {
    const [datatype, ops] = NATIVE[name] ?? [];
    return OPERATORS.map((op) =>
      datatype && ops?.includes(op)
        ? { datatype: constants[datatype], op: constants[`MPI_${op.toUpperCase()}` as Name] }
        : undefined,
    );
  });
}
