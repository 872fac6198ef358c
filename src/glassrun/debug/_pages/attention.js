const tip = document.getElementById("tip");
const cursor = Object.assign(document.createElement("div"), { id: "cursor" });
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const clamp = (value, most) => Math.max(0, Math.min(value, most));

function hide() {
  cursor.remove();
  tip.replaceChildren();
  for (const label of document.querySelectorAll(".marked")) label.classList.remove("marked");
}

function placeTip() {
  const cell = cursor.getBoundingClientRect();
  // Above the cell, where a finger does not cover it.
  tip.style.top = `${cell.top - tip.offsetHeight - 8}px`;
  tip.style.left = `${clamp(cell.right, document.documentElement.clientWidth - tip.offsetWidth)}px`;
}

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Int16Array(await new Response(stream).arrayBuffer());
}

async function drawLayer(section) {
  const thousandths = await unpack(section.dataset.weights);
  const [map, corner, cells] = [".map", ".corner", ".cells"].map((one) => section.querySelector(one));
  const [rows, columns, buttons] = [".queries li", ".columns li", "button"].map((one) => section.querySelectorAll(one));
  const area = rows.length * columns.length;
  let chosen = 0, row = 0, column = 0;

  function paint(canvas, head) {
    const style = getComputedStyle(canvas), picture = new ImageData(columns.length, rows.length), pixels = picture.data;
    const [blue, red] = ["--blue", "--red"].map((name) => style.getPropertyValue(name).match(/\w\w/g).map((hex) => parseInt(hex, 16)));
    thousandths.subarray(head * area, (head + 1) * area).forEach((value, at) => {
      pixels.set(value < 0 ? red : blue, 4 * at);
      pixels[4 * at + 3] = value < 0 ? 255 : 255 * Math.sqrt(value / 1000);
    });
    Object.assign(canvas, { width: columns.length, height: rows.length }).getContext("2d").putImageData(picture, 0, 0);
  }

  function choose(head) {
    paint(cells.firstChild, (chosen = head));
    buttons.forEach((button, number) => button.setAttribute("aria-pressed", number === head));
  }

  function paintAll() {
    buttons.forEach((button, head) => paint(button.firstChild, head));
    choose(chosen);
  }

  function show(down, across) {
    hide();
    [row, column] = [clamp(down, rows.length - 1), clamp(across, columns.length - 1)];
    const value = thousandths[chosen * area + row * columns.length + column];
    const figure = Object.assign(document.createElement("b"), { textContent: value < 0 ? "NaN" : (value / 1000).toFixed(3) });
    const [query, key] = [rows[row], columns[column]].map((label) => {
      label.classList.add("marked");
      return label.cloneNode(true).childNodes;
    });
    tip.append(...query, " → ", ...key, " ", figure);
    // The margins keep the cursor from scrolling in under the pinned labels.
    cursor.style.cssText = `top: calc(${row} * var(--cell)); left: calc(${column} * var(--cell));
      scroll-margin: ${corner.offsetHeight}px 0 0 ${corner.offsetWidth}px`;
    cells.append(cursor);
    placeTip();
  }

  buttons.forEach((button, head) => (button.onclick = () => choose(head)));
  cells.onpointermove = cells.onclick = (event) => {
    const box = cells.getBoundingClientRect(), size = box.height / rows.length;
    show(Math.floor((event.clientY - box.top) / size), Math.floor((event.clientX - box.left) / size));
  };
  cells.onpointerleave = cells.onblur = hide;
  cells.onkeydown = (event) => {
    if (event.key === "Escape") hide();
    if (!STEPS[event.key]) return;
    event.preventDefault();
    const [down, across] = cells.contains(cursor) ? STEPS[event.key] : [0, 0];
    show(row + down, column + across);
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  };
  // Very long labels scroll away, since pinned they would cover the cells.
  map.classList.toggle("pinned", corner.offsetWidth < section.offsetWidth / 2 && corner.offsetHeight < innerHeight / 3);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintAll);
  paintAll();
}

addEventListener("scroll", placeTip, true);
Promise.all([...document.querySelectorAll("section")].map(drawLayer)).then(() => (document.body.dataset.drawn = ""));
