// Takes the place of the theme's search worker. A page that is opened from disk may not start one,
// and that worker reads the dashes of `--patience` as "without". This one looks for words as typed.
window.Worker = class extends EventTarget {
  postMessage({ type, data }) {
    const [SETUP, READY, RESULT] = [0, 1, 3];
    if (type === SETUP) this.sections = data.docs.map(plainSection);
    const answer =
      type === SETUP ? { type: READY } : { type: RESULT, data: { items: search(this.sections, data) } };
    setTimeout(() => this.dispatchEvent(new MessageEvent("message", { data: answer })));
  }
};

function plainSection({ location, title, text }) {
  const plain = (html) =>
    new DOMParser().parseFromString(html, "text/html").body.textContent.replace(/\s+/g, " ");
  return { location, title: plain(title), text: plain(text) };
}

// Gives a list for each page: its sections that hold every word, the best first, and the page itself.
function search(sections, query) {
  const words = (query.match(/[^\s"`]+/g) ?? []).map((word) =>
    word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/[-_]/g, "[-_]"),
  );
  if (!words.length) return [];
  const each = words.map((word) => new RegExp(word, "gi"));
  const any = new RegExp(`(${words.join("|")})`, "i");
  const count = (text, word) => text.match(word)?.length ?? 0;
  const scoreOf = ({ title, text }) =>
    each.reduce((score, word) => score * Math.log1p(20 * count(title, word) + count(text, word)), 1);
  const marked = (text) =>
    text.split(any).map((part, at) => {
      const html = new Option(part).innerHTML;
      return at % 2 ? `<mark>${html}</mark>` : html;
    }).join("");
  const shown = ({ location, title, text, score }) => {
    const start = text.lastIndexOf(" ", text.search(any) - 80) + 1;
    const excerpt = (start ? "… " : "") + text.slice(start).replace(/^(.{240}\S*) .*/, "$1 …");
    return { location, score, terms: {}, title: marked(title), text: score ? marked(excerpt) : "" };
  };
  const scored = sections.map((section) => ({ ...section, score: scoreOf(section) }));
  const pages = new Map();
  for (const section of scored.sort((a, b) => b.score - a.score)) {
    const page = section.location.split("#")[0];
    if (section.score || (section.location === page && pages.has(page)))
      pages.set(page, [...(pages.get(page) ?? []), shown(section)]);
  }
  return [...pages.values()];
}
