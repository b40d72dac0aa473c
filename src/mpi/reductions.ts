import type { MpiConstants } from "../../ffi/mpi";
import { type DType, ELEMENT_TYPES } from "../core/element";
import { OPERATORS, type OpName, takesType } from "../core/operator";

type Name = keyof MpiConstants;

/** MPI has no narrow floats. They travel as their bits. */
const DATATYPES: Record<DType, Name> = {
  int8: "MPI_INT8_T",
  uint8: "MPI_UINT8_T",
  int16: "MPI_INT16_T",
  uint16: "MPI_UINT16_T",
  int32: "MPI_INT32_T",
  uint32: "MPI_UINT32_T",
  int64: "MPI_INT64_T",
  uint64: "MPI_UINT64_T",
  float16: "MPI_UINT16_T",
  bfloat16: "MPI_UINT16_T",
  float32: "MPI_FLOAT",
  float64: "MPI_DOUBLE",
  float8e4m3: "MPI_UINT8_T",
  float8e5m2: "MPI_UINT8_T",
};

const NATIVE_OPS: Record<OpName, Name | undefined> = {
  sum: "MPI_SUM",
  prod: "MPI_PROD",
  min: "MPI_MIN",
  max: "MPI_MAX",
  avg: undefined,
  and: "MPI_BAND",
  or: "MPI_BOR",
  xor: "MPI_BXOR",
};

export interface NativeReduction {
  readonly datatype: number;
  readonly op: number;
}

/** MPI's datatype for each element type. */
export function datatypes(constants: MpiConstants): number[] {
  return ELEMENT_TYPES.map(({ name }) => constants[DATATYPES[name]]);
}

/** By element type and then operator, the handles of every reduction that MPI has. */
export function allReductions(constants: MpiConstants): (NativeReduction | undefined)[][] {
  return ELEMENT_TYPES.map((type) =>
    OPERATORS.map((name, op) => {
      const native = type.accumulator === type && takesType(op, type) ? NATIVE_OPS[name] : undefined;
      return native && { datatype: constants[DATATYPES[type.name]], op: constants[native] };
    }),
  );
}

const WRAPPING: readonly OpName[] = ["sum", "prod"];

/**
 * Of those, the ones that every MPI does as a `Communicator` promises. Open MPI saturates narrow integers, MPICH
 * compares unsigned ones as signed, and a NaN makes min and max differ from rank to rank.
 */
export function exactReductions(constants: MpiConstants): (NativeReduction | undefined)[][] {
  return allReductions(constants).map((byOperator, id) => {
    const { kind, bytes } = ELEMENT_TYPES[id]!;
    return byOperator.map((native, op) =>
      bytes >= 4 && (kind === "signed" || WRAPPING.includes(OPERATORS[op]!)) ? native : undefined,
    );
  });
}
