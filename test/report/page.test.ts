import { expect, setDefaultTimeout, test } from "bun:test";
import { pathToFileURL } from "node:url";
import { loadTopology } from "bunccl/plan";
import { compareResults, drawCharts, renderReport } from "../../src/measure/report";
import { needs } from "../support/needs";
import { expectSuccess, newFolder, run, writeFile } from "../support/processes";
import { FAILED, HOSTILE, logOf, matrixOf, resultsOf, runOf, SLOW } from "./fixtures";

setDefaultTimeout(120_000);

const topology = await loadTopology("dgx1-v100");
const boundIn = async (pattern, bunccl, ranks = 8) => {
  const members = [...Array(ranks).keys()];
  const page = await renderReport([
    await runOf(resultsOf({ pattern, ranks, bunccl: { topology, members, ...bunccl } })),
  ]);
  return />bound, ([\d.]+) GB/.exec(page)?.[1];
};

test("the bound is in bus bandwidth, where the run used the topology's links", async () => {
  // A GPU of the DGX-1 has six links of 25 GB/s, and GPUs 0 and 1 share one.
  expect(await boundIn("broadcast")).toBe("150");
  expect(await boundIn("all_gather")).toBe("150");
  expect(await boundIn("broadcast", {}, 2)).toBe("25");
  expect(await boundIn("broadcast", { helpers: [2, 3] }, 2)).toBe("100");
  expect(await boundIn("broadcast", { memory: "host", scale: 1000 })).toBe("0.15");
  expect(await boundIn("broadcast", { sharedGpu: true })).toBeUndefined();
  expect(await boundIn("alltoall")).toBeUndefined();
});

test("a bound that cannot be planned is explained", async () => {
  const page = await renderReport([await runOf(resultsOf({ bunccl: { topology, members: [0, 1, 2, 99] } }))]);
  expect(page).toContain("No bound: There is no GPU 99");
});

test.each(
  Object.entries({
    "no rows": resultsOf({ sizes: [], file: { end_time: null } }),
    "empty messages alone": resultsOf({ sizes: [0] }),
    "one size": resultsOf({ sizes: [1000] }),
    "no times": logOf({ time: "cputime" }),
    "only failed pairs": matrixOf(["a", "b"], { "0,1": FAILED, "1,0": FAILED }),
  }),
)("a run with %s gets a page", async (_, source) => {
  const page = await renderReport([await runOf(source)]);
  expect(page).toContain("Example GPU 80GB");
  expect(page).not.toMatch(/NaN|undefined|Infinity/);
});

test("a chart that stands alone has its own legend and marks, and a harmless name", async () => {
  const source = resultsOf({ speeds: { constructor: 9, [HOSTILE]: 5 }, bunccl: { pattern: "../up", sharedGpu: true } });
  const pictures = await drawCharts([await runOf(source)]);
  expect(pictures.map(({ name }) => name)).toEqual(["up-bandwidth.svg", "up-latency.svg"]);
  for (const { svg } of pictures) {
    expect(Bun.XML.parse(svg)).toHaveProperty("svg");
    expect(svg).toContain(">constructor [shared GPU]<");
    expect(svg).toContain(">&lt;b&gt;=1+1 [shared GPU]<");
  }
});

/** Runs in the browser, on the report's document. */
function inspect(page) {
  const all = (selector) => [...page.querySelectorAll(selector)];
  return {
    headings: all("h2").map((heading) => heading.textContent),
    foreign: all("b, script, img, link, [src], [onerror], [href]:not([href^='#'])").length,
    brokenLinks: all("a").filter((link) => !page.querySelector(link.getAttribute("href"))).length,
    drawn: all("figure > svg").map((svg) => svg.getBoundingClientRect().width > 300 && svg.getBBox().height > 100),
    lines: all("#part1 figure:first-child .mark-line path").map(
      (line) => page.defaultView.getComputedStyle(line).opacity,
    ),
    rings: all("#part1 figure:first-child path[stroke='#c81e1e']").length,
    pairs: ["slow", "failed"].map((state) => all(`path[aria-label='${state} pair']`).length),
    marks: all("#cautions .mark").map((mark) => mark.textContent),
    cells: all("td, svg text").filter(({ textContent }) => textContent === "<b>=1+1").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  };
}

needs("chromium", "in Chromium", () => {
  test("the page draws everything, and users' text stays text", async () => {
    const nodes = topology.nodes.map((node) => ({ ...node, name: HOSTILE }));
    const versions = { [HOSTILE]: "</style><script>1</script>" };
    const faults = { "0,1": SLOW, "2,0": { ...FAILED, error: HOSTILE } };
    const runs = await Promise.all([
      runOf(resultsOf({ host: HOSTILE, speeds: { nccl: 80, [HOSTILE]: 50 }, bunccl: { versions } }), HOSTILE),
      runOf(resultsOf({ wrong: 1, bunccl: { sharedGpu: true } }), '"><img src=x onerror=1>'),
      runOf(resultsOf({ bunccl: { pattern: HOSTILE, scale: 100 }, file: { end_time: null, errors: [HOSTILE] } })),
      runOf(matrixOf([HOSTILE, "__proto__", "GPU 2"], faults, { topology: { ...topology, nodes } })),
    ]);
    const report = await renderReport(runs, { comparison: compareResults(runs, [await runOf(resultsOf(), HOSTILE)]) });
    // The report allows no script, so one outside its frame looks in. No pointer is here, so a row counts as pointed at.
    const frame = `<iframe width="1200" srcdoc="${Bun.escapeHTML(report.replace(".line1:hover", ".line1"))}"></iframe>`;
    const script = `onload = () => { document.body.textContent = encodeURIComponent(JSON.stringify((${inspect})(frames[0].document))); }`;
    const file = writeFile("frame.html", `<!doctype html><meta charset="utf-8"><script>${script}</script>${frame}`);
    const flags =
      "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync";
    const sandbox = process.getuid() === 0 ? ["--no-sandbox"] : [];
    const browser = ["chromium", ...flags.split(" ").map((flag) => `--${flag}`), ...sandbox];
    const dom = expectSuccess(
      await run([...browser, `--user-data-dir=${newFolder()}`, "--dump-dom", pathToFileURL(file).href]),
    );
    expect(JSON.parse(decodeURIComponent(/<body>(.*)<\/body>/s.exec(dom)[1]))).toEqual({
      headings: [
        "Failed against the baseline",
        "all_reduce",
        `${HOSTILE} on a scale model`,
        "Pairs",
        "Topology",
        "Runs",
      ],
      foreign: 0,
      brokenLinks: 0,
      drawn: Array(7).fill(true),
      lines: ["0.1", "1", "0.1"],
      rings: 1,
      pairs: [2, 2],
      marks: ["wrong data", "interrupted", "shared GPU", "scale model"],
      // Four devices, three rows, a line, two regressions, a failure's cause, and both axes of two maps.
      cells: 15,
      overflows: false,
    });
  });
});
