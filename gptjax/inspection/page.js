"use strict";
// Text from the model reaches the page only through `append`, never as markup.
const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { labels, names, lens, layers, heads } = data, count = labels.length;
const ORANGE = [232, 89, 12], BLUE = [34, 87, 197], GREEN = [22, 163, 74];
const DARKEST_LOSS = 12, THUMBNAIL = 34;

const range = length => [...Array(length).keys()];
const percent = (p, digits = 1) => p > 0 && 100 * p < 0.5 / 10 ** digits ? `<${1 / 10 ** digits}%` : `${(100 * p).toFixed(digits)}%`;
const tint = (node, colour, amount) => { node.style.background = `rgb(${colour.join(" ")} / ${0.75 * Math.min(1, amount)})`; };
const named = label => make("b", "", label);

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function bytesOf(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

function strip(id, onPoint) {
  const tokens = labels.map((label, i) => Object.assign(make("span", "token", label), { onpointerenter: () => onPoint?.(i) }));
  $(id).append(...tokens);
  return tokens;
}

function guesses(depth, position) {
  const chances = lens.topLogP[depth][position].map(Math.exp);
  return lens.topIds[depth][position].flatMap((id, i) => [named(names[id]), ` ${percent(chances[i])} `]);
}

function verdict(depth, position) {
  const chance = Math.exp(lens.logP[depth][position]);
  return `${percent(chance, 2)}, rank ${lens.rank[depth][position].toLocaleString("en")}`;
}

function drawTokens() {
  const losses = lens.logP[layers].slice(0, -1).map(logP => -logP);
  const mean = losses.reduce((sum, loss) => sum + loss, 0) / losses.length;
  document.title = `Inside ${data.model}`;
  $("model").append(data.model);
  $("summary").append(`Tokens: ${count}. Layers: ${layers}. Heads in each: ${heads}. `);
  if (count > 1) $("summary").append(`Mean loss: ${mean.toFixed(3)} nats, a perplexity of ${Math.exp(mean).toFixed(1)}.`);
  strip("tokens").forEach((token, i) => token.append(make("small", "", data.ids[i])));

  const explain = i => $("loss-detail").replaceChildren(named(labels[i]), ...(
    i ? [` has loss ${losses[i - 1].toFixed(2)} (${verdict(layers, i - 1)}). Expected: `, ...guesses(layers, i - 1)]
      : [" comes first, so nothing predicts it."]));
  strip("losses", explain).slice(1).forEach((token, i) => tint(token, ORANGE, losses[i] / DARKEST_LOSS));
}

function drawAttention() {
  const stored = bytesOf(data.attention), triangle = n => n * (n + 1) / 2;
  // Each head is a lower triangle, row by row. A byte is 255 times the square root of a weight.
  const rowOf = (head, query) => stored.subarray(head * triangle(count) + triangle(query)).subarray(0, query + 1);
  let chosen = 0, looking = count - 1;

  // In a small picture each pixel takes the largest weight that it covers, so thin lines survive.
  function paint(canvas, head, size) {
    const image = new ImageData(size, size), pixels = image.data, cell = range(count).map(i => Math.floor(i * size / count));
    for (let at = 0; at < pixels.length; at += 4) pixels.set(BLUE, at);
    for (let query = 0; query < count; query++) {
      rowOf(head, query).forEach((byte, key) => {
        const alpha = 4 * (cell[query] * size + cell[key]) + 3;
        pixels[alpha] = Math.max(pixels[alpha], byte * byte / 255);
      });
    }
    Object.assign(canvas, { width: size, height: size }).getContext("2d").putImageData(image, 0, 0);
  }

  function look(query) {
    const weights = Array.from(rowOf(chosen, looking = query), byte => (byte / 255) ** 2);
    tokens.forEach((token, key) => {
      tint(token, BLUE, weights[key] ?? 0);
      token.classList.toggle("later", key > query);
      token.classList.toggle("chosen", key === query);
    });
    const most = range(query + 1).sort((a, b) => weights[b] - weights[a]).slice(0, 4);
    $("head-detail").replaceChildren(named(labels[query]), " looks at ",
      ...most.flatMap(key => [named(labels[key]), ` ${percent(weights[key], 0)} `]));
  }

  function choose(head) {
    buttons[chosen].classList.remove("chosen");
    buttons[chosen = head].classList.add("chosen");
    $("head-name").textContent = buttons[head].title;
    paint($("matrix"), head, count);
    look(looking);
  }

  const tokens = strip("looks", look);
  const buttons = range(layers * heads).map(head => {
    const canvas = make("canvas", ""), title = `Layer ${Math.floor(head / heads)}, head ${head % heads}`;
    paint(canvas, head, Math.min(count, THUMBNAIL));
    return Object.assign(make("button", "", canvas), { title, onclick: () => choose(head) });
  });
  $("heads").style.gridTemplateColumns = `repeat(${heads + 1}, max-content)`;
  $("heads").append(make("span", "", "head"), ...range(heads).map(head => make("span", "", head)),
    ...range(layers).flatMap(layer => [make("span", "", `layer ${layer}`), ...buttons.slice(layer * heads, (layer + 1) * heads)]));
  $("matrix").onpointermove = ({ offsetY, target }) => look(Math.max(0, Math.min(count - 1, Math.floor(offsetY / target.clientHeight * count))));
  choose(0);
}

function drawLens() {
  const depthName = depth => depth ? `layer ${depth - 1}` : "embedding";
  const rows = range(layers + 1).map(depth => make("tr", "", make("th", "", depthName(depth)), ...range(count).map(position => {
    const best = lens.topIds[depth][position][0], cell = make("td", best === data.ids[position + 1] ? "right" : "", names[best]);
    tint(cell, GREEN, Math.exp(lens.topLogP[depth][position][0]));
    cell.onpointerenter = () => $("lens-detail").replaceChildren(
      "After ", named(labels[position]), `, ${depthName(depth)}: `, ...guesses(depth, position),
      position + 1 < count ? "· The text has " : "· The last layer prefers ",
      named(labels[position + 1] ?? names[data.next.ids[0]]), ` (${verdict(depth, position)})`);
    return cell;
  })));
  const heading = make("tr", "", make("th", "", "after"), ...labels.map(label => make("td", "", label)));
  $("lens").style.width = `${84 * (count + 1)}px`;
  $("lens").append(make("thead", "", heading), make("tbody", "", ...rows));
  $("lens-box").scrollLeft = $("lens-box").scrollWidth;
}

// As in gptjax/generation/sampling.py: the likeliest always survives, and ties stay together.
function probabilities(sorted, temperature, topP) {
  const p = Float64Array.from(sorted, (logit, i) => temperature ? Math.exp((logit - sorted[0]) / temperature) : +(i === 0));
  const target = topP * p.reduce((sum, x) => sum + x);
  let kept = 0, total = 0;
  do total += p[kept++];
  while (p[kept] > 0 && (topP === 1 || total < target || p[kept] === p[kept - 1]));
  return p.subarray(0, kept).map(x => x / total);
}

function drawNext() {
  const logits = new Float32Array(bytesOf(data.next.logits).buffer);

  function update() {
    const settings = ["temperature", "top-p"].map(id => Number($(`${id}-value`).value = $(id).value));
    const p = probabilities(logits, ...settings), unlisted = p.subarray(data.next.ids.length);
    $("next").replaceChildren(...data.next.ids.map((id, i) => {
      const bar = make("i", "");
      bar.style.width = `${100 * (p[i] ?? 0)}%`;
      return make("div", i < p.length ? "bar" : "bar dropped", named(names[id]), make("span", "", percent(p[i] ?? 0)), bar);
    }));
    $("next-detail").textContent = `${p.length.toLocaleString("en")} of ${logits.length.toLocaleString("en")} tokens can be drawn. ` +
      (unlisted.length ? `Those not listed have ${percent(unlisted.reduce((sum, x) => sum + x))} together.` : "");
  }

  $("temperature").oninput = $("top-p").oninput = update;
  update();
}

drawTokens();
drawAttention();
drawLens();
drawNext();
