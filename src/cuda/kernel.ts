import { CUDA, libcuda } from "../../ffi/cuda";
import { readAddress } from "../../ffi/struct";
import { checkOptionNames } from "../core/arguments";
import { type DType, type ElementType, elementType } from "../core/element";
import { show, usageError } from "../core/error";
import { KiB } from "../core/size";
import { DeviceArray, type StreamOption } from "./array";
import { cachedCubin } from "./cubin-cache";
import type { Device } from "./device";
import { LaunchShape, Module, ParameterBlock } from "./module";
import { driver } from "./runtime";
import { streamOn } from "./stream";
import { vendor } from "./vendor";

/** A kernel's parameter: a scalar such as `"float32"`, a pointer such as `"float32*"`, or `"void*"` for any array. */
export type Parameter = DType | `${DType}*` | "void*";

/** A DeviceArray or `null` for a pointer, and a number for a scalar. An integer must fit, and may be a BigInt. */
export type KernelArgument = DeviceArray | number | bigint | null;

/** For `device.compile()`. A kernel that may include headers from your own folders is not cached on disk. */
export interface CompileOptions {
  /** The text of headers that the source includes, by name. */
  readonly headers?: Readonly<Record<string, string>>;
  /** NVRTC's or hipRTC's flags, such as `-DWIDTH=8`. */
  readonly flags?: readonly string[];
}

/** What `<<<...>>>` holds in CUDA C++. A block has 1 to 1,024 threads, and an empty grid does nothing. */
export interface LaunchOptions extends StreamOption {
  /** The number of blocks, in up to three dimensions. */
  readonly grid: number | readonly number[];
  /** The number of threads in a block, in up to three dimensions. */
  readonly block: number | readonly number[];
  /** Dynamic shared memory for each block. */
  readonly sharedBytes?: number;
}

interface Slot {
  readonly isPointer: boolean;
  /** Undefined for `void*`. */
  readonly type: ElementType | undefined;
  /** For a scalar, a view of its place in the parameter block. */
  readonly view: Record<number, number | bigint> | undefined;
}

const LAUNCH_OPTIONS = ["grid", "block", "sharedBytes", "stream"];
/** A kernel must ask for more dynamic shared memory than this, except of HIP. */
const DEFAULT_SHARED_BYTES = 48 * KiB;

/** A user's CUDA kernel. Get one from `device.compile()`. */
export class Kernel implements Disposable {
  /** Its owner, on whose streams it runs. Its arrays may also be on a peer that has been enabled. */
  readonly device: Device;
  /** As it was given to `compile`, not mangled. */
  readonly name: string;
  readonly #module: Module;
  readonly #slots: readonly Slot[];
  readonly #block: ParameterBlock;
  readonly #shape = new LaunchShape();
  #sharedLimit = DEFAULT_SHARED_BYTES;

  /** @internal */
  constructor(
    device: Device,
    source: string,
    name: string,
    parameters: readonly Parameter[],
    options?: CompileOptions,
  ) {
    checkOptionNames(options, ["headers", "flags"]);
    const { headers = {}, flags = [] } = options ?? {};
    const isText = (value: unknown): boolean => typeof value === "string";
    if (
      ![parameters, flags].every(Array.isArray) ||
      ![source, name, ...parameters, ...flags, ...Object.values(headers)].every(isText)
    ) {
      throw usageError(
        'compile takes the source, the kernel\'s name and its parameters, such as ["float32*", "int32"].',
      );
    }
    this.device = device;
    this.name = name;
    this.#block = new ParameterBlock(parameters.map(() => 1));
    this.#slots = parameters.map((parameter, i) => {
      const isPointer = parameter.endsWith("*");
      const type = parameter === "void*" ? undefined : elementType(parameter.replace(/\*$/, "") as DType);
      return { isPointer, type, view: isPointer ? undefined : new type!.Array(this.#block.values.buffer, 8 * i, 1) };
    });
    const checked = vendor.id === "hip" ? source + assertionOf(name, this.#declaredBytes()) : source;
    this.#module = new Module(
      device,
      cachedCubin({ source: checked, name, headers, flags, architecture: device.target }),
    );
    try {
      this.#checkParameters();
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /**
   * Enqueues the kernel, after all earlier uses of the arrays among its arguments.
   *
   * @example scale.launch({ grid: Math.ceil(x.length / 256), block: 256 }, x, 0.5, x.length);
   */
  launch(options: LaunchOptions, ...args: KernelArgument[]): void {
    this.#module.checkOpen();
    checkOptionNames(options ?? null, LAUNCH_OPTIONS);
    if (args.length !== this.#slots.length) {
      throw usageError(`${this.name} takes ${this.#slots.length} arguments, but got ${args.length}.`);
    }
    const stream = streamOn(this.device, options.stream);
    for (let i = 0; i < args.length; i++) {
      if (this.#slots[i]!.isPointer) this.#block.set(i, this.#pointer(i, args[i]));
      else this.#setScalar(i, args[i]);
    }
    if (!this.#setShape(options)) return;
    for (const argument of args) if (argument instanceof DeviceArray) argument.order.useOn(stream);
    this.#module.launch(stream, this.#shape, this.#block);
  }

  /** Waits for its launches, and unloads it. */
  close(): void {
    this.#module.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  /** Returns false for an empty grid, which has nothing to do. */
  #setShape({ grid, block, sharedBytes = 0 }: LaunchOptions): boolean {
    const shape = this.#shape;
    shape.gridX = dimension("grid", grid, 0);
    shape.gridY = dimension("grid", grid, 1);
    shape.gridZ = dimension("grid", grid, 2);
    shape.blockX = dimension("block", block, 0);
    shape.blockY = dimension("block", block, 1);
    shape.blockZ = dimension("block", block, 2);
    shape.sharedBytes = dimension("sharedBytes", sharedBytes, 0);
    const threads = shape.blockX * shape.blockY * shape.blockZ;
    if (threads < 1 || threads > 1024) throw usageError(`A block has 1 to 1,024 threads, but this one has ${threads}.`);
    if (shape.sharedBytes > this.#sharedLimit && libcuda.has("cuFuncSetAttribute")) {
      this.device.activate();
      driver.cuFuncSetAttribute(this.#module.entry, CUDA.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, sharedBytes);
      this.#sharedLimit = sharedBytes;
    }
    return shape.gridX * shape.gridY * shape.gridZ > 0;
  }

  #pointer(i: number, argument: KernelArgument | undefined): number {
    if (argument === null) return 0;
    const { type } = this.#slots[i]!;
    if (!(argument instanceof DeviceArray)) throw this.#wrong(i, "a DeviceArray or null", show(argument));
    if (type && argument.type !== type) throw this.#wrong(i, `an array of ${type.name}`, `one of ${argument.dtype}`);
    if (!this.device.reaches(argument.device)) {
      throw this.#wrong(i, `on ${this.device} or an enabled peer`, `one on ${argument.device}`);
    }
    return argument.address;
  }

  #setScalar(i: number, argument: KernelArgument | undefined): void {
    const { type, view } = this.#slots[i] as Slot & { type: ElementType; view: object };
    if (type.kind === "float") {
      if (typeof argument !== "number") throw this.#wrong(i, "a number", show(argument));
      view[0] = type.bits?.from(argument) ?? argument;
      return;
    }
    if (typeof argument === "bigint" || (typeof argument === "number" && Number.isInteger(argument))) {
      const value = type.bytes === 8 ? BigInt(argument) : Number(argument);
      view[0] = value;
      if (view[0] === value) return;
    }
    throw this.#wrong(i, `a whole number that fits ${type.name}`, show(argument));
  }

  #wrong(i: number, wanted: string, got: string): Error {
    return usageError(`Argument ${i + 1} of ${this.name} must be ${wanted}, but got ${got}.`);
  }

  #declaredBytes(): number[] {
    return this.#slots.map(({ isPointer, type }) => (isPointer ? 8 : type!.bytes));
  }

  /** Holds the declared parameters against the compiled kernel's. Drivers before CUDA 12.4 cannot tell. */
  #checkParameters(): void {
    if (!libcuda.has("cuFuncGetParamInfo")) return;
    const compiled: number[] = [];
    const offset = new BigUint64Array(1);
    for (;;) {
      const bytes = readAddress((out) =>
        libcuda.raw.cuFuncGetParamInfo(this.#module.entry, compiled.length, offset, out),
      );
      if (bytes === 0) break;
      compiled.push(bytes);
    }
    const declared = this.#declaredBytes();
    if (Bun.deepEquals(compiled, declared)) return;
    throw usageError(
      `${this.name}'s parameters take [${compiled.join(", ")}] bytes, but [${declared.join(", ")}] were declared.`,
    );
  }
}

/** HIP cannot tell a loaded kernel's parameters, so the compiler holds them against those that were declared. */
function assertionOf(name: string, bytes: readonly number[]): string {
  return `
template <unsigned long...> struct bunccl_bytes { static constexpr bool are_declared = false; };
template <> struct bunccl_bytes<${bytes}> { static constexpr bool are_declared = true; };
template <class... P> bunccl_bytes<sizeof(P)...> bunccl_bytes_of(void (*)(P...));
static_assert(decltype(bunccl_bytes_of(&${name}))::are_declared, "Its parameters differ: [${bytes.join(", ")}] were declared, in bytes.");
`;
}

function dimension(role: string, sizes: number | readonly number[], axis: number): number {
  const size = Array.isArray(sizes) && sizes.length <= 3 ? (sizes[axis] ?? 1) : axis === 0 ? sizes : 1;
  if (Number.isInteger(size) && size >= 0 && size < 2 ** 31) return size;
  throw usageError(`${role} takes whole numbers below 2^31, in up to three dimensions, but got ${show(size)}.`);
}
