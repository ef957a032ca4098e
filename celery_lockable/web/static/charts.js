// Draws each small chart from the values that it has had since the page was opened.
const WIDTH = 100;
const HEIGHT = 30;
const MOST_POINTS = 300;
const MOST_CHARTS = 500;

const opened = performance.now();
const histories = new Map(); // by a chart's name, its points as [ms since the page was opened, value]

function remember(name, point) {
  let points = [...(histories.get(name) ?? []), point];
  if (points.length > MOST_POINTS) points = thinned(points);
  histories.delete(name); // a Map keeps its order, so the chart that was seen longest ago goes first
  histories.set(name, points);
  if (histories.size > MOST_CHARTS) histories.delete(histories.keys().next().value);
  return points;
}

// Keep the highest point of each short stretch of time, so that a peak is never lost.
function thinned(points) {
  const stretch = points.at(-1)[0] / (MOST_POINTS / 2);
  const highest = new Map();
  for (const point of points.slice(0, -1)) {
    const index = Math.floor(point[0] / stretch);
    if (!highest.has(index) || point[1] > highest.get(index)[1]) highest.set(index, point);
  }
  return [...highest.values(), points.at(-1)];
}

export function drawCharts(root) {
  const now = performance.now() - opened;
  for (const chart of root.querySelectorAll(".chart")) {
    const points = remember(chart.dataset.name, [now, Number(chart.dataset.value)]);
    const values = points.map(([, value]) => value);
    const top = Math.max(...values, 1);
    const y = (value) => (HEIGHT - 1 - (value / top) * (HEIGHT - 2)).toFixed(1);
    const left = points[0][0] < 1000 ? 0 : Math.min((points[0][0] / now) * WIDTH, WIDTH - 2);
    const steps = points.slice(1).map(([at, value]) => `L${((at / now) * WIDTH).toFixed(1)} ${y(value)}`);
    const line = `M${left.toFixed(1)} ${y(values[0])} ${steps.join(" ")} H${WIDTH}`;
    chart.querySelector(".line").setAttribute("d", line);
    chart.querySelector(".area").setAttribute("d", `${line} V${HEIGHT} H${left.toFixed(1)} Z`);
    const [least, most] = [Math.min(...values), Math.max(...values)].map(Math.round);
    chart.setAttribute("aria-label", `Between ${least} and ${most} since this page was opened`);
  }
}
