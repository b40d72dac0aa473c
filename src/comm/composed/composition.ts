import { COLLECTIVE } from "../../core/call";
import type { DType } from "../../core/element";
import { elementTypeOf } from "../../core/element";
import { Procedure, type Steps } from "../../core/operation";
import type { TransportChoice } from "../../core/transports";
import { DeviceArray } from "../../cuda/internal";
import type { ShapeOptions } from "../../plan/compose/choose";
import { Draft } from "../../plan/compose/draft";
import type { Engine } from "../rank/engine";
import type { AnyBuffer } from "../types";
import type { Program } from "./program";

/** Whatever is left out is chosen from the topology. */
export interface CompileOptions extends ShapeOptions {
  /** One for each level of the hierarchy, outermost first. The default is the communicator's. */
  readonly transports?: readonly TransportChoice[];
  /** The buffers that `run(input, output)` stands in for. They may be the same. */
  readonly input?: AnyBuffer;
  readonly output?: AnyBuffer;
  /** `"bfloat16"` marks Uint16Arrays as holding that type. */
  readonly dtype?: DType;
}

/**
 * A collective in the making. Get one from `comm.compose()`. Every rank adds the same, each with views of its own
 * buffers. What lies between two fences reads before it writes, and must not write any element twice.
 */
export class Composition extends Draft<AnyBuffer> {
  readonly #engine: Engine;
  #sample: AnyBuffer | undefined;

  /** @internal */
  constructor(engine: Engine) {
    super(engine.context.control.members.size);
    this.#engine = engine;
  }

  /** Every rank calls it. Anything that does not fit is refused on all of them, and the communicator still works. */
  async compile(options?: CompileOptions): Promise<Program> {
    const compiling = new Procedure(this.#steps(options));
    await this.#engine.start(this.#engine.newRequest(COLLECTIVE.compile, compiling));
    return compiling.result;
  }

  /** @internal The same, blocking. */
  compileNow(options?: CompileOptions): Program {
    return this.#engine.meet(this.#engine.newRequest(COLLECTIVE.compile), this.#steps(options));
  }

  protected override check(view: AnyBuffer): void {
    if (!(view instanceof DeviceArray)) elementTypeOf(view);
    this.#sample ??= view;
  }

  #steps(options: unknown): Steps<Program> {
    const { compile } = require("./compile") as typeof import("./compile");
    return compile(this.#engine, { primitives: [...this.primitives], sample: this.#sample }, options);
  }
}
