// Everything that comes from a document or a query is set as textContent, so it stays text.

const REPORT_REFRESH_MS = 30_000;
const find = (selector, within = document) => within.querySelector(selector);
const copyOf = (id) => find(`#${id}`).content.firstElementChild.cloneNode(true);
const signed = (number) => `${number > 0 ? "+" : "−"}${Math.abs(number).toFixed(2)}`;

let token = "";
let latestSearch = 0;
let weighsItself = false;

async function call(name, body = {}) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const reply = await fetch(`api/${name}`, { method: "POST", headers, body: JSON.stringify(body) });
  find("#sign-in").hidden = reply.status !== 401;
  const content = await reply.json().catch(() => ({ message: "The request failed. The terminal has the cause." }));
  if (!reply.ok) throw new Error(content.message);
  return content;
}

function say(text, kind = "warning") {
  Object.assign(find("#message"), { textContent: text, className: kind, hidden: !text });
}

function showHit(hit, rank, topGrade) {
  const item = copyOf("hit");
  item.dataset.id = hit.id;
  item.title = `${hit.id}: ${hit.score.toFixed(4)}`;
  find(".rank", item).textContent = rank + 1;
  find(".name", item).textContent = hit.title;
  if (hit.move) {
    find(".move", item).textContent = `${hit.move > 0 ? "▲" : "▼"} ${Math.abs(hit.move)}`;
    find(".move", item).classList.add(hit.move > 0 ? "better" : "worse");
  }
  if (hit.grade !== null) {
    Object.assign(find(".grade", item), { textContent: +hit.grade.toFixed(2), hidden: false, title: "Grade" });
    find(".grade", item).style.setProperty("--strength", `${(55 * Math.max(hit.grade, 0)) / topGrade}%`);
  }
  for (const reason of hit.reasons) {
    const part = document.createElement("span");
    part.textContent = `${reason.name} ${signed(reason.effect)}`;
    part.title = `${reason.name} is ${reason.value === null ? "missing" : +reason.value.toPrecision(4)}`;
    part.className = reason.effect > 0 ? "quiet" : "worse";
    find(".reasons", item).append(part);
  }
  return item;
}

function showColumn(column, topGrade) {
  const section = copyOf("column");
  const weights = Object.entries(column.weights).filter(([, weight]) => weight);
  const about = [column.model, ...weights.map(([name, weight]) => `${name} ${+weight.toFixed(2)}`)];
  find("h2", section).textContent = column.name;
  find(".about", section).textContent = column.name === "first_stage" ? "The engine's own order" : about.join(" · ");
  find("ol", section).append(...column.hits.map((hit, rank) => showHit(hit, rank, topGrade)));
  return section;
}

async function search() {
  const query = find("#query").value;
  if (!query.trim()) return;
  const pairs = [...find("#context").value.matchAll(/([^=,]+)=([^,]*)/g)];
  const context = Object.fromEntries(pairs.map(([, key, value]) => [key.trim(), value.trim()]));
  const sliders = weighsItself ? [...document.querySelectorAll("#weights input")] : [];
  const weights = Object.fromEntries(sliders.map((slider) => [slider.name, +slider.value]));
  const number = ++latestSearch;
  try {
    const found = await call("search", { query, context, weights });
    if (number !== latestSearch) return;
    const topGrade = Math.max(1e-9, ...found.columns.flatMap((column) => column.hits.map((hit) => hit.grade ?? 0)));
    find("#columns").replaceChildren(...(found.n_candidates ? found.columns : []).map((each) => showColumn(each, topGrade)));
    say(found.n_candidates ? found.notes.join(" ") : "Nothing matches this query.", "note");
  } catch (error) {
    if (number !== latestSearch) return;
    find("#columns").replaceChildren();
    say(error.message);
  }
}

function addSlider([name, weight]) {
  const label = copyOf("slider");
  const slider = Object.assign(find("input", label), { name, value: weight });
  const showValue = () => (find("output", label).textContent = (+slider.value).toFixed(2));
  let pause;
  find(".name", label).textContent = name;
  showValue();
  slider.addEventListener("input", () => {
    showValue();
    clearTimeout(pause);
    pause = setTimeout(search, 60);
  });
  find("#weights").append(label);
}

async function refreshReport() {
  try {
    find("#report iframe").srcdoc = (await call("report")).html;
    if (!find("#report").open) find("#report").showModal();
  } catch (error) {
    find("#report").close();
    say(error.message);
  }
}

async function start() {
  try {
    const setup = await call("setup");
    find("#index").textContent = setup.index;
    find("#open-report").hidden = !setup.experiment;
    find("#query").value ||= setup.query;
    weighsItself = Object.keys(setup.weights).length > 1;
    find("#weights").hidden = !weighsItself;
    find("#weights").replaceChildren(find("legend"));
    Object.entries(setup.weights).forEach(addSlider);
    find("main").hidden = false;
    find("#query").focus();
    say("");
    await search();
  } catch (error) {
    say(token || find("#sign-in").hidden ? error.message : "");
  }
}

for (const [form, act] of Object.entries({ "#search": search, "#sign-in": start })) {
  find(form).addEventListener("submit", (event) => {
    event.preventDefault();
    token = find("#token").value.trim();
    act();
  });
}
find("#columns").addEventListener("pointerover", (event) => {
  const id = event.target.closest("li")?.dataset.id;
  for (const item of document.querySelectorAll("#columns li")) item.classList.toggle("same", item.dataset.id === id);
});
find("#open-report").addEventListener("click", refreshReport);
setInterval(() => find("#report").open && refreshReport(), REPORT_REFRESH_MS);
start();
