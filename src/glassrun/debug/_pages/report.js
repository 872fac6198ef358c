"use strict";
(async () => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const count = data.steps;
  if (!count) return;

  const text = atob(data.packed), packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const [losses, norms, rates] = [0, 1, 2].map((series) => {
    const bytes = new Uint8Array(4 * count);
    for (let plane = 0; plane < 4; plane++) {
      const start = (4 * series + plane) * count;
      for (let i = 0; i < count; i++) bytes[4 * i + plane] = planes[start + i];
    }
    return new Float32Array(bytes.buffer);
  });
  const statuses = planes.subarray(12 * count);
  const steps = new Float64Array(count);
  for (let i = 0; i < count; i++) steps[i] = i + 1;

  const smoothed = new Float32Array(count), memory = Math.min(2000, Math.max(3, count / 80));
  for (let i = 0, mean = 0, seen = 0; i < count; i++) {
    if (statuses[i] === 2 && Number.isFinite(losses[i]))
      mean += (losses[i] - mean) / Math.min(1 + seen++ / 8, memory);
    smoothed[i] = seen ? mean : NaN;
  }

  const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
  const short = (value) =>
    value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e5)
      ? (+value.toPrecision(2)).toExponential() : String(+value.toPrecision(3));
  const boxes = [...document.querySelectorAll("#charts figure > div")];
  const whole = { min: 1, max: Math.max(2, count) };
  let charts = [], view = whole, logarithmic = false;
  let chosen = data.spikes.length ? data.spikes[0][0] : count;

  // uPlot leaves a gap for null. A typed array cannot hold that, but is far quicker.
  function drawable(values, isLog) {
    const fits = (value) => Number.isFinite(value) && (!isLog || value > 0);
    for (let i = 0; i < count; i++)
      if (!fits(values[i])) return Array.from(values, (value) => (fits(value) ? value : null));
    return values;
  }

  function drawMarks(chart, isLoss) {
    const { ctx, bbox } = chart, dot = devicePixelRatio;
    const x = (step) => chart.valToPos(step, "x", true);
    const upright = (step, name, dashes) => {
      ctx.strokeStyle = colour(name);
      ctx.setLineDash(dashes.map((length) => length * dot));
      ctx.beginPath();
      ctx.moveTo(x(step), bbox.top);
      ctx.lineTo(x(step), bbox.top + bbox.height);
      ctx.stroke();
    };
    const point = (step, value, name, radius) => {
      ctx.fillStyle = colour(name);
      ctx.beginPath();
      ctx.arc(x(step), chart.valToPos(value, "y", true), radius * dot, 0, 2 * Math.PI);
      ctx.fill();
    };
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left - 4 * dot, bbox.top, bbox.width + 8 * dot, bbox.height);
    ctx.clip();
    ctx.lineWidth = dot;
    ctx.fillStyle = colour("red");
    for (const [first, last] of data.spikes) {
      const left = x(first - 0.5) - dot, width = x(last + 0.5) + dot - left;
      ctx.globalAlpha = 0.16;
      ctx.fillRect(left, bbox.top, width, bbox.height);
      ctx.globalAlpha = 1;
      ctx.fillRect(left, bbox.top, width, 4 * dot);
    }
    for (const [step, kind] of data.events)
      upright(step + 0.5, kind === "fork" ? "violet" : "amber", [5, 3]);
    upright(chosen, "faint", [2, 3]);
    if (isLoss) for (const [step, loss] of data.evaluations) point(step, loss, "green", 3);
    point(chosen, chart.data[1][chosen - 1] ?? NaN, "text", 3.5);
    ctx.restore();
  }

  const withHeldOut = (isLog) => (chart, low, high) => {
    const inView = data.evaluations.filter(([step, loss]) => step >= view.min && step <= view.max && (!isLog || loss > 0));
    const values = [low, high, ...inView.map(([, loss]) => loss)].filter((value) => value != null);
    if (!values.length) return [null, null];
    [low, high] = [Math.min(...values), Math.max(...values)];
    const range = isLog ? uPlot.rangeLog(low, high * 1.1, 10, false) : uPlot.rangeNum(low, high, 0.1, true);
    Object.assign(byId("charts").dataset, { low: range[0], high: range[1] });
    return range;
  };

  // uPlot itself follows only a mouse.
  function zoomByTouch(chart) {
    let start = null;
    const span = (event) => {
      const [a, b] = [start, event.clientX].map((x) => x - chart.over.getBoundingClientRect().left);
      return { left: Math.min(a, b), width: Math.abs(a - b), top: 0, height: chart.over.clientHeight };
    };
    const on = (name, action) => chart.over.addEventListener(name, (event) => event.pointerType === "mouse" || action(event));
    on("pointerdown", (event) => (start = event.clientX));
    on("pointermove", (event) => start === null || chart.setSelect(span(event), false));
    on("pointercancel", () => { start = null; chart.setSelect({ width: 0, height: 0 }, false); });
    on("pointerup", (event) => {
      const chosen = start !== null && span(event);
      start = null;
      chart.setSelect(chosen.width > 8 ? chosen : { width: 0, height: 0 });
    });
  }

  function build() {
    charts.forEach((chart) => chart.destroy());
    charts = [[losses, smoothed], [norms], [rates]].map((series, place) => {
      const isLog = logarithmic && place < 2 && series[0].some((value) => value > 0);
      const axis = { stroke: colour("faint"), font: "11px system-ui, sans-serif", ticks: { show: false }, grid: { stroke: colour("grid"), width: 1 } };
      const line = (index) => ({
        stroke: colour(series.length > 1 && !index ? "mist" : "blue"),
        width: index || place === 2 ? 1.75 : 1,
        points: { show: false },
      });
      const chart = new uPlot({
        width: boxes[place].clientWidth,
        height: place ? 130 : 260,
        legend: { show: false },
        cursor: { y: false, points: { show: false }, drag: { x: true, y: false, dist: 4, setScale: false } },
        scales: { x: { time: false, range: () => [view.min, view.max] }, y: { distr: isLog ? 3 : 1, ...(place ? {} : { range: withHeldOut(isLog) }) } },
        series: [{}, ...series.map((_, index) => line(index))],
        axes: [
          { ...axis, size: 26, space: 70, values: (_, ticks) => ticks.map((t) => (t % 1 ? "" : t.toLocaleString("en"))) },
          { ...axis, size: 50, space: 24, values: (_, ticks) => ticks.map((t) => (t == null ? "" : short(t))) },
        ],
        hooks: {
          draw: [(chart) => drawMarks(chart, !place)],
          setSelect: [(chart) => {
            const { left, width } = chart.select;
            if (width > 0) show(chart.posToVal(left, "x"), chart.posToVal(left + width, "x"));
            chart.setSelect({ width: 0, height: 0 }, false);
          }],
        },
      }, [steps, ...series.map((values) => drawable(values, isLog))], boxes[place]);
      zoomByTouch(chart);
      chart.over.addEventListener("dblclick", () => show(whole.min, whole.max));
      chart.over.addEventListener("click", (event) => {
        // Where many steps share a pixel, the one that can be seen is the highest.
        const pixel = event.clientX - chart.over.getBoundingClientRect().left;
        const at = (offset) => within(chart.posToVal(pixel + offset, "x"));
        let best = at(0);
        for (let step = at(-2); step <= at(2); step++)
          if (series[0][step - 1] > series[0][best - 1]) best = step;
        choose(best);
      });
      return chart;
    });
  }

  const within = (step) => Math.min(count, Math.max(1, Math.round(step)));

  function show(min, max) {
    const width = Math.min(whole.max - 1, Math.max(10, max - min));
    min = Math.max(1, Math.min((min + max - width) / 2, whole.max - width));
    view = { min, max: min + width };
    Object.assign(byId("charts").dataset, view);
    charts.forEach((chart) => chart.setScale("x", view));
  }

  const showAround = (width) => show(chosen - width / 2, chosen + width / 2);
  const zoom = (factor) => showAround((view.max - view.min) * factor);

  function choose(step) {
    chosen = within(step);
    const status = statuses[chosen - 1];
    const figure = (values) => (status ? values[chosen - 1].toPrecision(Math.min(6, data.digits)) : "unknown");
    byId("step").value = chosen;
    byId("loss").textContent = figure(losses);
    byId("norm").textContent = figure(norms);
    byId("rate").textContent = figure(rates);
    byId("status").textContent = ["not recorded", "skipped", "applied"][status];
    byId("rewind").textContent = data.command.join(chosen);
    if (chosen < view.min || chosen > view.max) zoom(1);
    else charts.forEach((chart) => chart.redraw(false));
  }

  byId("zoom-in").onclick = () => zoom(1 / 3);
  byId("zoom-out").onclick = () => zoom(3);
  byId("zoom-all").onclick = () => show(whole.min, whole.max);
  byId("log").onclick = () => {
    byId("log").setAttribute("aria-pressed", (logarithmic = !logarithmic));
    build();
  };
  byId("step").onchange = () => choose(byId("step").valueAsNumber || chosen);
  byId("charts").onkeydown = (event) => {
    const stride = event.shiftKey ? Math.ceil((view.max - view.min) / 20) : 1;
    const action = {
      ArrowLeft: () => choose(chosen - stride), ArrowRight: () => choose(chosen + stride),
      Home: () => choose(1), End: () => choose(count),
      "+": () => zoom(1 / 3), "=": () => zoom(1 / 3), "-": () => zoom(3),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  for (const button of document.querySelectorAll("[data-step]"))
    button.onclick = () => {
      choose(+button.dataset.step);
      showAround(80);
      byId("curves").scrollIntoView();
      byId("charts").focus({ preventScroll: true });
    };
  matchMedia("(prefers-color-scheme: dark)").onchange = build;
  addEventListener("resize", () =>
    charts.forEach((chart, place) => chart.setSize({ width: boxes[place].clientWidth, height: chart.height })));

  choose(chosen);
  build();
  requestAnimationFrame(() => (document.body.dataset.drawn = Math.round(performance.now())));
})();
