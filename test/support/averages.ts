import { toBfloat16 } from "../../src/index";
import { ARRAYS, assertSameBits } from "./reference";

const LENGTH = 1301;

/**
 * Checks `average(dtype, inputs)` on terms near the type's largest, among ordinary ones. Each element's terms lie evenly
 * about their average, and have so few bits that no order of adding rounds.
 */
export function assertAverages(size, dtypes = ["bfloat16", "float32", "float64"], average) {
  for (const dtype of dtypes) {
    const top = 2 ** (dtype === "float64" ? 1017 : 121);
    // The least bfloat16 is a whole unit here, so scaling must lose none of its bits.
    const least = dtype === "bfloat16" ? 2 ** -133 : 2 ** -100;
    const unitAt = (i) => (i < 300 ? 1 : [top, 1, -top, least, top][i % 5]);
    const arrayOf = (offset) =>
      ARRAYS[dtype].from({ length: LENGTH }, (_, i) => {
        const value = (100 + (i % 17) + offset) * unitAt(i);
        return dtype === "bfloat16" ? toBfloat16(value) : value;
      });
    const inputs = Array.from({ length: size }, (_, rank) => arrayOf(2 * rank + 1 - size));
    assertSameBits(average(dtype, inputs), arrayOf(0), `the average of ${dtype}`);
  }
}
