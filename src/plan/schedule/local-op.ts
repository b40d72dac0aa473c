import { ELEMENT_TYPES, type ElementType } from "../../core/element";
import { operatorId } from "../../core/operator";
import { MAX_INPUTS } from "../../core/size";

const AVG = operatorId("avg");

/** One chunk of one step, as `LocalOp` in schedule.cu. With a single input it is a copy. */
export class LocalOp {
  type: ElementType = ELEMENT_TYPES[0]!;
  op = 0;
  count = 0;
  inputs = 0;
  divisor = 1;
  headroom = 0;
  /** The output, and then the inputs. */
  readonly places = new Float64Array(1 + MAX_INPUTS);
  readonly isWide = new Uint8Array(1 + MAX_INPUTS);
  readonly isPartial = new Uint8Array(1 + MAX_INPUTS);

  /** What the terms are multiplied by, unless they are partial results. */
  get scale(): number {
    return this.op === AVG && this.type.kind === "float" ? 2 ** -this.headroom : 1;
  }

  /** The bytes that it copies, if it is a copy. In place there are none. */
  get copiedBytes(): number {
    return this.places[0] === this.places[1]
      ? 0
      : this.count * (this.isWide[0] ? this.type.accumulator : this.type).bytes;
  }
}
