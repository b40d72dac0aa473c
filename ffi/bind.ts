import { CFunction, type FFITypeOrString, type Pointer } from "bun:ffi";
import { BuncclError, usageError } from "../src/core/error";
import { BY_VALUE, type CType, type Functions, ffiTypeOf, type Signature } from "./signature";

type NativeFunction = (...args: unknown[]) => unknown;

const INTEGER_REGISTERS = 6;

const addresses = new WeakMap<object, number>();

/** Where the code of a function from `bind` is, or 0 for any other. */
export const addressOfBound = (bound: object): number => addresses.get(bound) ?? 0;

/** Makes the C function at `address` callable. */
export function bind<S extends Signature>(address: number, signature: S): Functions<{ f: S }>["f"] {
  const bound = signature.args.some(isByValue)
    ? bindByValue(address, signature)
    : callable(address, signature.args.map(ffiTypeOf), signature.discards ? "void" : signature.returns);
  addresses.set(bound, address);
  return bound as Functions<{ f: S }>["f"];
}

function callable(address: number, args: FFITypeOrString[], returns: CType): NativeFunction {
  return CFunction({ ptr: address as Pointer, args, returns: ffiTypeOf(returns) }) as unknown as NativeFunction;
}

function isByValue(type: CType): type is keyof typeof BY_VALUE {
  return type in BY_VALUE;
}

function bindByValue(address: number, signature: Signature): NativeFunction {
  const { types, lower } = lowerByValue(signature);
  const native = callable(address, types, signature.returns);
  return (...values) => native(...lower(values));
}

/**
 * bun:ffi cannot pass a struct by value, so this spells out what the ABI does with one of over 16 bytes.
 * arm64 passes a pointer to a copy. x86-64 puts its words on the stack, where arguments go once the six
 * integer registers are full.
 */
export function lowerByValue({ args }: Signature): { types: FFITypeOrString[]; lower(values: unknown[]): unknown[] } {
  const position = args.findIndex(isByValue);
  const struct = args[position] as keyof typeof BY_VALUE;
  const copyOf = (value: unknown): BigUint64Array => {
    if (value instanceof Uint8Array && value.length === BY_VALUE[struct]) {
      return new BigUint64Array(Uint8Array.from(value).buffer);
    }
    throw usageError(`A ${struct} must be a Uint8Array of ${BY_VALUE[struct]} bytes.`);
  };

  if (process.arch === "arm64")
    return { types: args.map(ffiTypeOf), lower: (values) => values.with(position, copyOf(values[position])) };
  if (process.arch !== "x64") {
    throw new BuncclError("unavailable", `A ${struct} can be passed on x86-64 and arm64, but not on ${process.arch}.`);
  }
  const scalars = args.toSpliced(position, 1).map(ffiTypeOf);
  const padding = Array<number>(INTEGER_REGISTERS - scalars.length).fill(0);
  const words = Array<"u64">(BY_VALUE[struct] / 8).fill("u64");
  return {
    types: [...scalars, ...padding.map(() => "i32" as const), ...words],
    lower: (values) => [...values.toSpliced(position, 1), ...padding, ...copyOf(values[position])],
  };
}
