// Draws a square view of the sparse confusion matrix. A large view sums blocks of classes, so that cells stay visible.
{
  const CANVAS_SIZE = 960, MAX_BLOCK_COUNT = 100, MAX_LABELED_SPAN = 50, ZOOM_FACTOR = 5, MAX_LABEL_LENGTH = 24;
  const { names, rows, columns, counts } = JSON.parse(document.getElementById("matrix-data").textContent);
  const canvas = document.querySelector("canvas"), context = canvas.getContext("2d");
  const tooltip = document.getElementById("tooltip"), zoomOutButton = document.getElementById("zoom-out");
  const viewStack = [];

  function createView(firstRow, firstColumn, span) {
    const blockSize = Math.ceil(span / MAX_BLOCK_COUNT), blockCount = Math.ceil(span / blockSize);
    const isLabeled = span <= MAX_LABELED_SPAN, margin = isLabeled ? 170 : 56;
    const rowTotals = new Array(blockCount).fill(0), blocks = new Map();
    counts.forEach((count, index) => {
      const row = Math.floor((rows[index] - firstRow) / blockSize);
      const column = Math.floor((columns[index] - firstColumn) / blockSize);
      if (row < 0 || row >= blockCount) return;
      rowTotals[row] += count;
      if (column < 0 || column >= blockCount) return;
      const key = row * blockCount + column;
      if (!blocks.has(key)) blocks.set(key, { row, column, correct: 0, wrong: 0 });
      blocks.get(key)[rows[index] === columns[index] ? "correct" : "wrong"] += count;
    });
    const cellSize = (CANVAS_SIZE - margin - 1) / blockCount;
    return { firstRow, firstColumn, span, blockSize, blockCount, isLabeled, margin, cellSize, rowTotals, blocks };
  }

  function drawView() {
    const view = viewStack.at(-1), { margin, cellSize, blockSize, rowTotals } = view;
    canvas.width = canvas.height = 2 * CANVAS_SIZE; // sharp on high-density displays
    context.scale(2, 2);
    context.font = "12px system-ui, sans-serif";
    context.textBaseline = "middle";
    context.textAlign = "center";
    const blocks = [...view.blocks.values()];
    const maxWrongShare = Math.max(...blocks.map((block) => (block.correct ? 0 : block.wrong / rowTotals[block.row])));
    for (const { row, column, correct, wrong } of blocks) {
      const share = correct ? correct / rowTotals[row] : wrong / rowTotals[row] / maxWrongShare;
      const x = margin + column * cellSize, y = margin + row * cellSize;
      const opacity = 0.12 + (view.isLabeled ? 0.58 : 0.88) * share ** 0.7;
      context.fillStyle = `rgb(${correct ? "0 114 178" : "213 94 0"} / ${opacity})`;
      context.fillRect(x, y, cellSize, cellSize);
      context.fillStyle = "#1c2430";
      if (view.isLabeled) context.fillText(correct + wrong, x + cellSize / 2, y + cellSize / 2 + 1, cellSize - 2);
    }
    drawAxes(view);
    zoomOutButton.disabled = viewStack.length === 1;
    document.getElementById("matrix-scale").textContent =
      (blockSize > 1 ? `A cell sums ${blockSize} × ${blockSize} classes. ` : "") +
      (view.isLabeled ? "Hover for details." : "The axes show class ranks. Hover for details, and click to zoom in.");
  }

  function drawAxes({ firstRow, firstColumn, blockSize, blockCount, isLabeled, margin, cellSize }) {
    const formatTick = (rank) => {
      if (!isLabeled) return rank + 1;
      return names[rank].length > MAX_LABEL_LENGTH ? `${names[rank].slice(0, MAX_LABEL_LENGTH - 1)}…` : names[rank];
    };
    context.fillStyle = "#1c2430";
    for (let index = 0; index < blockCount; index += isLabeled ? 1 : 10) {
      const offset = margin + (index + 0.5) * cellSize;
      context.textAlign = "right";
      context.fillText(formatTick(firstRow + index * blockSize), margin - 6, offset, margin - 8);
      context.save();
      context.rotate(-Math.PI / 2);
      context.textAlign = "left";
      context.fillText(formatTick(firstColumn + index * blockSize), 6 - margin, offset, margin - 8);
      context.restore();
    }
    context.strokeStyle = "#c5cbd3";
    context.strokeRect(margin, margin, blockCount * cellSize, blockCount * cellSize);
  }

  // Returns the block under the pointer with the ranks of its first classes, or null outside the matrix.
  function findBlock(event) {
    const view = viewStack.at(-1), scale = CANVAS_SIZE / canvas.clientWidth;
    const [row, column] = [event.offsetY, event.offsetX].map((offset) => Math.floor((offset * scale - view.margin) / view.cellSize));
    if (Math.min(row, column) < 0 || Math.max(row, column) >= view.blockCount) return null;
    return {
      ...(view.blocks.get(row * view.blockCount + column) ?? { correct: 0, wrong: 0 }),
      rowTotal: view.rowTotals[row],
      rowRank: view.firstRow + row * view.blockSize,
      columnRank: view.firstColumn + column * view.blockSize,
    };
  }

  function formatClassRange(firstRank) {
    const classCount = Math.min(viewStack.at(-1).blockSize, names.length - firstRank);
    return names[firstRank] + (classCount > 1 ? ` and ${classCount - 1} more` : "");
  }

  canvas.addEventListener("mousemove", (event) => {
    const block = findBlock(event);
    tooltip.hidden = !block;
    if (!block) return;
    tooltip.textContent =
      `Label: ${formatClassRange(block.rowRank)}\nPrediction: ${formatClassRange(block.columnRank)}\n` +
      `${block.correct + block.wrong} of the row's ${block.rowTotal} images` +
      (block.correct && block.wrong ? `, ${block.correct} of them correct` : "");
    tooltip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - 380), 0)}px`;
    tooltip.style.top = `${event.clientY + 18}px`;
  });
  canvas.addEventListener("mouseleave", () => (tooltip.hidden = true));
  canvas.addEventListener("click", (event) => {
    const view = viewStack.at(-1), block = findBlock(event);
    if (!block || view.isLabeled) return;
    const span = Math.max(Math.ceil(view.span / ZOOM_FACTOR), 40);
    const getFirstRank = (rank) => Math.max(Math.min(rank + Math.floor((view.blockSize - span) / 2), names.length - span), 0);
    viewStack.push(createView(getFirstRank(block.rowRank), getFirstRank(block.columnRank), span));
    tooltip.hidden = true;
    drawView();
  });
  zoomOutButton.addEventListener("click", () => {
    viewStack.pop();
    drawView();
  });

  viewStack.push(createView(0, 0, names.length));
  drawView();
}
