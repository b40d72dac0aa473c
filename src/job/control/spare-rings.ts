import { StepRing } from "./step-ring";

/** Step rings on which the survivors of a failure meet. Each attempt needs a clean one. */
export const SPARE_RINGS = 3;
export const SPARE_PAYLOAD_BYTES = 256;
export const SPARE_BYTES = StepRing.partBytes(SPARE_PAYLOAD_BYTES);
