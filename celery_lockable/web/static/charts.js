// Draws each small chart from the values that it has had since the page was opened.
const WIDTH = 100;
const HEIGHT = 30;
const MOST_POINTS = 300;
const MOST_CHARTS = 500;
// The line has a gap wherever an update lacked the chart, or none came for this many ms.
const LONGEST_STEP = 10000;

const opened = Date.now();
const histories = new Map(); // by a chart's name, its points as [ms since the page was opened, value, follows a gap]
let last = { at: 0, names: new Set() }; // the last update, and the charts that it had

function remember(name, point) {
  let points = [...(histories.get(name) ?? []), point];
  if (points.length > MOST_POINTS) points = thinned(points);
  histories.delete(name); // a Map keeps its order, so the chart that was seen longest ago goes first
  histories.set(name, points);
  if (histories.size > MOST_CHARTS) histories.delete(histories.keys().next().value);
  return points;
}

// Keep the highest point of each short stretch of time, so that a peak is never lost. Gaps are kept too.
function thinned(points) {
  const stretch = points.at(-1)[0] / (MOST_POINTS / 2);
  const highest = new Map();
  for (const [at, value, followsGap] of points.slice(0, -1)) {
    const index = Math.floor(at / stretch);
    const [bestAt, best, hasGap] = highest.get(index) ?? [at, value, false];
    highest.set(index, [value > best ? at : bestAt, Math.max(value, best), hasGap || followsGap]);
  }
  return [...highest.values(), points.at(-1)];
}

// Split the points at their gaps.
function unbroken(points) {
  const runs = [];
  for (const point of points) {
    if (point[2] || !runs.length) runs.push([]);
    runs.at(-1).push(point);
  }
  return runs;
}

function draw(chart, points, now) {
  const values = points.map(([, value]) => value);
  const top = Math.max(...values, 1);
  const x = (at) => (at < 1000 ? 0 : (at / now) * WIDTH);
  const y = (value) => (HEIGHT - 1 - (value / top) * (HEIGHT - 2)).toFixed(1);
  const [lines, areas] = [[], []];
  for (const run of unbroken(points)) {
    const left = Math.min(x(run[0][0]), WIDTH - 2);
    const right = run.at(-1) === points.at(-1) ? WIDTH : Math.max(x(run.at(-1)[0]), left + 1);
    const steps = run.slice(1).map(([at, value]) => `L${x(at).toFixed(1)} ${y(value)}`);
    lines.push(`M${left.toFixed(1)} ${y(run[0][1])} ${steps.join(" ")} H${right.toFixed(1)}`);
    areas.push(`${lines.at(-1)} V${HEIGHT} H${left.toFixed(1)} Z`);
  }
  chart.querySelector(".line").setAttribute("d", lines.join(" "));
  chart.querySelector(".area").setAttribute("d", areas.join(" "));
  const [least, most] = [Math.min(...values), Math.max(...values)].map(Math.round);
  chart.setAttribute("aria-label", `Between ${least} and ${most} since this page was opened`);
}

export function drawCharts(root) {
  const now = Date.now() - opened;
  const names = new Set();
  for (const chart of root.querySelectorAll(".chart")) {
    const { name, value } = chart.dataset;
    const followsGap = !last.names.has(name) || now - last.at > LONGEST_STEP;
    draw(chart, remember(name, [now, Number(value), followsGap]), now);
    names.add(name);
  }
  last = { at: now, names };
}
