import { printable, showCount } from "../../topology/describe";
import type { MatrixRecord } from "../results/format";
import type { Finding, Level } from "./finding";

const MARKS: Readonly<Record<Level, string>> = { ok: "ok", note: "note", warning: "WARN", failure: "FAIL" };
/** A wider matrix would wrap. */
const MAX_SHOWN = 32;

/** The verdict, then what is wrong, then the rest. */
export function describeFindings(findings: readonly Finding[], hasGpu: boolean): string {
  const { failure = [], warning = [] } = Object.groupBy(findings, ({ level }) => level);
  const wrong = [...failure, ...warning];
  const counts = [failure, warning].flatMap((some) => (some[0] ? showCount(some.length, some[0].level) : []));
  const verdict =
    wrong.length > 0
      ? `Found ${counts.join(" and ")}.`
      : `Nothing is wrong.${hasGpu ? "" : " There is no GPU here, so calls take host arrays only."}`;
  const rest = findings.filter((each) => !wrong.includes(each));
  return [verdict, list(wrong), list(rest)].filter(Boolean).join("\n\n");
}

/** Without the paths at which a missing library was sought. Those of a failure are the user's own, and stay. */
export function abridged(found: Finding): Finding {
  return found.level === "failure" || !found.advice ? found : { ...found, advice: found.advice.split(" Tried:")[0]! };
}

function list(findings: readonly Finding[]): string {
  const lines = findings.flatMap(({ level, topic, text, advice }) => [
    `${MARKS[level].padEnd(6)}${topic.padEnd(14)}${text}`,
    ...(advice?.split("\n").map((line) => `${" ".repeat(20)}${line}`) ?? []),
  ]);
  return lines.map(printable).join("\n");
}

export function describeMatrix({ labels, pairs }: MatrixRecord): string {
  if (labels.length > MAX_SHOWN)
    return `The matrix of ${labels.length} is too wide to print. Use -J, and bunccl report.`;
  const table = (title: string, key: "bandwidth" | "latency"): string[] => {
    const cells = labels.map(() => labels.map(() => "- "));
    for (const pair of pairs) {
      const value = pair[key];
      cells[pair.from]![pair.to] =
        value === null ? "FAIL " : `${Number(value.toPrecision(3))}${pair.slow && key === "bandwidth" ? "*" : " "}`;
    }
    const rows = [["", ...labels.map((label) => `${label} `)], ...cells.map((row, from) => [labels[from]!, ...row])];
    const width = Math.max(...rows.flat().map(({ length }) => length)) + 1;
    return [
      title,
      ...rows.map((row) =>
        row
          .map((cell) => cell.padStart(width))
          .join("")
          .trimEnd(),
      ),
    ];
  };
  const legend = pairs.some(({ slow }) => slow) ? "; * is slow for its kind" : "";
  return [
    ...table(`GB/s, from each row to each column${legend}`, "bandwidth"),
    "",
    ...table("Latency in µs", "latency"),
  ].join("\n");
}
