// HTML in which everything is text unless it is marked as markup.
import { printable } from "../../topology/describe";

export class Markup {
  readonly source: string;

  constructor(source: string) {
    this.source = source;
  }
}

export type Content = Markup | string | number | false | undefined | readonly Content[];

function sourceOf(content: Content): string {
  if (content instanceof Markup) return content.source;
  if (typeof content === "object") return content.map(sourceOf).join("");
  return content === false || content === undefined ? "" : Bun.escapeHTML(printable(String(content)));
}

export function html(parts: TemplateStringsArray, ...contents: readonly Content[]): Markup {
  return new Markup(parts.map((part, i) => part + sourceOf(contents[i])).join(""));
}

export interface Column<T> {
  readonly title: string;
  readonly cell: (item: T, index: number) => Content;
  readonly numeric?: boolean;
}

/** Browsers crawl beyond this. */
export const MAX_TABLE_ROWS = 2000;

/** A table without the columns that would be empty. */
export function table<T>(
  items: readonly T[],
  columns: readonly Column<T>[],
  classOf: (item: T, index: number) => string = () => "",
): Markup {
  const shown = items.slice(0, MAX_TABLE_ROWS);
  const filled = columns
    .map((column) => ({ ...column, cells: shown.map((item, i) => sourceOf(column.cell(item, i))) }))
    .filter(({ cells }) => cells.some(Boolean));
  const align = (numeric: boolean | undefined): Content => numeric && html` class="n"`;
  const rows = shown.map((item, i) => {
    const cells = filled.map(({ cells, numeric }) => html`<td${align(numeric)}>${new Markup(cells[i]!)}</td>`);
    return html`<tr${classOf(item, i) && html` class="${classOf(item, i)}"`}>${cells}</tr>\n`;
  });
  const head = filled.map(({ title, numeric }) => html`<th${align(numeric)}>${title}</th>`);
  const rest =
    items.length > shown.length && html`<p class="aside">These are the first ${shown.length} of ${items.length}.</p>`;
  return html`${items.length > 0 && html`<div class="table"><table><thead><tr>${head}</tr></thead><tbody>\n${rows}</tbody></table></div>`}${rest}`;
}

export const figures = (svgs: readonly (string | undefined)[]): Markup =>
  html`<div class="figures">${svgs.map((svg) => svg && html`<figure>${new Markup(svg)}</figure>`)}</div>`;
