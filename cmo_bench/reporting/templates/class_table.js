// Sorts and filters the table of classes.
{
  const body = document.querySelector("#classes tbody");
  const headings = [...document.querySelectorAll("#classes th")];
  const rows = [...body.rows];
  const collator = new Intl.Collator(undefined, { numeric: true });

  function sortRows(columnIndex) {
    const sign = headings[columnIndex].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    headings[columnIndex].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    // n/a sorts last in both directions.
    const compareNumbers = (first, second) => isNaN(first) - isNaN(second) || sign * (first - second) || 0;
    const compareNames = (first, second) => sign * collator.compare(first, second);
    const compareCells = columnIndex ? compareNumbers : compareNames;
    rows.sort((first, second) => compareCells(first.cells[columnIndex].textContent, second.cells[columnIndex].textContent));
    body.replaceChildren(); // removing all rows at once is much faster than moving each
    body.append(...rows);
  }

  headings.forEach((heading, columnIndex) => heading.addEventListener("click", () => sortRows(columnIndex)));
  document.querySelector("#classes input")?.addEventListener("input", (event) => {
    const query = event.target.value.toLowerCase();
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(query);
  });
}
