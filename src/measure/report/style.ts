// The page's style sheet.
import { lineName } from "./curves";
import { Markup } from "./html";
import { AMBER, GREY, RED } from "./vega";

const SHEET = `
* { box-sizing: border-box }
body { margin: 0; background: #f3f4f6; color: #1f2937; font: 14px/1.5 system-ui, Helvetica, Arial, sans-serif }
header, main { max-width: 1240px; margin: 0 auto; padding: 0 20px }
h1 { margin: 28px 0 0; font-size: 26px }
h2 { margin: 0; font-size: 19px }
h3 { margin: 16px 0 4px; font-size: 14px }
h1, h2, h3, p, li, dd, summary { overflow-wrap: anywhere }
p { margin: 4px 0 10px }
a { color: #1d4ed8; text-decoration: none }
a:hover { text-decoration: underline }
nav { display: flex; flex-wrap: wrap; gap: 4px 18px; margin-bottom: 16px }
section { margin-bottom: 18px; padding: 18px 22px; background: white; border: 1px solid #e2e5ea; border-radius: 8px }
section.failed { border-left: 5px solid ${RED} }
section.passed { border-left: 5px solid #059669 }
section > ul { margin: 0; padding: 0; list-style: none }
section > ul > li { margin: 4px 0 }
.aside { color: ${GREY} }
.figures { display: flex; flex-wrap: wrap; gap: 12px 24px; margin: 10px 0 }
figure { flex: 1 1 420px; min-width: 0; margin: 0 }
figure > svg { max-width: 100%; height: auto }
.table { max-height: 385px; overflow: auto }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: white; color: ${GREY}; font-weight: 600; box-shadow: inset 0 -1px #d1d5db; vertical-align: bottom }
th, td { padding: 4px 9px; text-align: left }
td { border-bottom: 1px solid #eef0f3 }
td.n { white-space: nowrap }
.n { text-align: right }
tbody tr:hover { background: #eff6ff }
tr.bad { background: #fef2f2 }
.worse { color: ${RED}; font-weight: 600 }
.key { margin-right: 8px; vertical-align: middle }
.mark { margin-left: 6px; padding: 1px 8px; border: 1px solid ${AMBER}; border-radius: 10px; background: #fffbeb; color: #78350f; font-size: 12px; font-weight: 600; white-space: nowrap }
.mark.bad { border-color: ${RED}; background: #fef2f2; color: ${RED} }
li > .mark:first-child { margin: 0 6px 0 0 }
details { border-top: 1px solid #eef0f3 }
details .table, #check .table { max-height: none }
details[open] { padding-bottom: 16px }
summary { padding: 7px 0; cursor: pointer }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 18px; margin: 4px 0 }
dt { color: ${GREY} }
dd { margin: 0 }
@media print { body { background: white } .table { max-height: none } figure { break-inside: avoid } }
`;

/** Pointing at a row of a chart's table fades the other lines. That takes a rule for each, as there is no script. */
export function styleSheet(lines: number): Markup {
  const rules = Array.from(
    { length: lines },
    (_, line) =>
      `section:has(.line${line}:hover) path[aria-label^="Line "]:not([aria-label="${lineName(line)}"]) { opacity: 0.1 }\n`,
  );
  return new Markup(SHEET + rules.join(""));
}
